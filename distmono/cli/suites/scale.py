from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    steps: Annotated[int, typer.Option(min=1, help="The job's size: steps for an expert.")] = 11000,
    overwrite: options.Overwrite = False,
) -> None:
    """Time training on one worker and on two. Run it on an idle machine.

    \b
    Example:
      distmono bench scale --out runs/scale
    """
    from distmono.runtime.suites import scale

    options.check_output(out, overwrite)
    with display.progress() as progress:
        rows = scale.run(out, steps, progress)
    display.table(rows)
