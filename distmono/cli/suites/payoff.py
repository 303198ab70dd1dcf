from contextlib import nullcontext
from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="A family, such as sweep or darcy; a measure, such as outputs; both, as in "
            "sweep/outputs; or targets, studies, time, nonlinear, grids or hindsight. May be "
            "repeated."
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="A folder with the real families/, and the media/ of bench speed."),
    ] = None,
    systems: Annotated[
        int | None, typer.Option(min=8, help="For nonlinear: the size of a batch; by default 1000.")
    ] = None,
    fineness: Annotated[
        float, typer.Option(min=0.1, max=4, help="For nonlinear: the meshes' scale along an axis.")
    ] = 1.0,
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Time solves with and without a model, and print each target beside its figure.

    Break-even counts the training's CPU time. With --address the grids' models train on that
    cluster, and their wall time counts.

    \b
    Example:
      distmono bench payoff --case three-materials --out runs/payoff
    """
    from distmono import files
    from distmono.bench.payoff import suite
    from distmono.work.local_runner import LocalRunner

    cases = suite.chosen(case)
    options.check_report_folder(out, overwrite)
    with (
        options.connect(address, files.absolute(out)) if address else nullcontext(LocalRunner())
    ) as runner:
        tables = suite.run(cases, out, runner, data, display.note, systems, fineness)
    for table in tables:
        display.table(table)
    display.say(f"\nReport: {files.storage.shown(files.join(out, 'report.html'))}")
