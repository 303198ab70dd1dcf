from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[str | None, typer.Option(help="Cases, such as darcy-129,one-matrix.")] = None,
    data: Annotated[
        str | None, typer.Option(help="A folder with the real media/ and families/.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Time solve beside pyamg, SuperLU, CHOLMOD, PARDISO and PETSc. Run it on an idle machine.

    With --device cuda it times the GPU's cases instead, beside JAX if that is installed.

    \b
    Example:
      distmono bench speed --case darcy-129 --out runs/speed
    """
    from distmono import files
    from distmono.bench import speed

    options.check_report_folder(out, overwrite)
    with display.progress() as progress:
        tables = speed.run(case, out, progress, data)
    for rows in filter(None, tables):
        display.table(rows)
        display.say()
    display.say(f"Report: {files.storage.shown(files.join(out, 'report.html'))}")
    if any("failure" in row for row in tables[1]):
        raise typer.Exit(1)
