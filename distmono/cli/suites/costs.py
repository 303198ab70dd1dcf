from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    sizes: Annotated[
        int, typer.Option(min=1, max=4, help="How many sizes of each case, from the smallest up.")
    ] = 3,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit the router's table of costs to timings on this machine. The table is not changed.

    \b
    Example:
      distmono bench costs --out runs/costs
    """
    from distmono.bench import costs

    options.check_report_folder(out, overwrite)
    with display.progress() as progress:
        rows = costs.run(out, progress, sizes)
    display.table(rows)
