from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="tree, nonlinear, family, expert, path, ceiling or overheads; repeat for several."
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, help="Steps for a small expert. The large one takes a tenth.")
    ] = 11000,
    overwrite: options.Overwrite = False,
) -> None:
    """Time training on one worker and on two. Run it on an idle machine.

    \b
    Example:
      distmono bench scale --out runs/scale
    """
    from distmono.bench import scale
    from distmono.bench.cases import chosen

    cases = chosen(case, scale.CASES)
    options.check_report_folder(out, overwrite)
    with display.progress() as progress:
        rows = scale.run(out, steps, progress, cases)
    display.table(rows)
