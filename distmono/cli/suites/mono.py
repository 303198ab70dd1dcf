from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: Annotated[str, typer.Option(help="The folder for results.csv and report.html.")],
    case: Annotated[
        str | None,
        typer.Option(
            help="One of burgers, corrosion, darcy, darcy-long, real-darcy, unfamiliar, memory, "
            "scaling, stacking, throughput, trajectories, navier-stokes, shock-tubes, viscosity, "
            "snapshots, leaves-burgers and leaves-corrosion."
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            help="The folder of neuraloperator's darcy_*.pt for real-darcy, or of graetz.npz and "
            "airfoil.npz for snapshots."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds for each problem.")] = 3,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare mixtures with single networks. Repeat the command to resume, or to add a case.

    \b
    Example:
      distmono bench mono --case burgers --seeds 1 --out runs/mono
    """
    from distmono import files
    from distmono.bench import mono

    resumes = files.exists(files.join(out, mono.WORK))
    options.check_report_folder(out, overwrite or resumes)
    mono.check(case, data)
    if overwrite:
        mono.clear(out)
    with display.progress() as progress:
        display.table(mono.run(case, out, data, seeds, progress))
    display.say(f"\nReport: {files.storage.shown(files.join(out, 'report.html'))}")
