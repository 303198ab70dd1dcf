from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[
        str | None,
        typer.Option(help="One of poisson-1d, poisson-2d, screened-1d, screened-2d and ensemble."),
    ] = None,
    preset: Annotated[
        str, typer.Option(help="default, or paper for its Tables 3 and 4, which takes hours.")
    ] = "default",
    seed: options.Seed = 0,
    address: options.Address = None,
    workers: options.Workers = None,
    gpus: options.Gpus = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train and run the greedy router paper's experiments. Repeat the command to resume.

    \b
    Example:
      distmono bench paper --case poisson-1d --out runs/paper
    """
    from distmono import files
    from distmono.bench import paper
    from distmono.job import report
    from distmono.work.folders import clear_work

    paper.cells(case, preset)
    work, page = files.join(out, paper.WORK), files.join(out, report.PAGE)
    interrupted = files.exists(work) and not files.exists(page)
    options.check_report_folder(out, overwrite or interrupted)
    if overwrite:
        clear_work(work)
        report.remove(out)  # Its absence is what lets this run be resumed.
    with options.connect(address, work, gpus, workers) as runner:
        results = paper.run(case, preset, seed, out, runner)
    targets = results.targets()
    for table in filter(None, [results.headline(), targets]):
        display.table(table)
    met = sum(row["met"] == "yes" for row in targets)
    display.say(f"\n{met} of {len(targets)} targets met. Report: {files.storage.shown(page)}")
