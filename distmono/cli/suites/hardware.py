from typing import Annotated

import typer

from distmono.cli import display, options
from distmono.core.errors import InputError


def command(
    out: options.ReportFolder,
    minutes: Annotated[float, typer.Option(min=1, help="The time for all the parts.")] = 9.5,
    tests: Annotated[
        str, typer.Option(help="The folder tests/backends of a checkout.")
    ] = "tests/backends",
    overwrite: options.Overwrite = False,
) -> None:
    """Check a machine with a GPU: the tests, the speeds, one job and one served request.

    Each part is a process with a time limit, and the report is written as they end. The exit
    status is 1 unless all have passed.

    \b
    Example:
      distmono bench hardware --out runs/hardware
    """
    from distmono import files
    from distmono.bench import hardware
    from distmono.core import devices
    from distmono.job import report

    # Without a GPU the tests would pass on their stand-in.
    devices.resolve("cuda")
    if not files.is_local(out):
        raise InputError("the parts write their logs as they run, so --out must be a local folder")
    out = files.absolute(out)
    options.check_report_folder(out, overwrite)
    if not files.exists(files.join(out, report.PAGE)):
        report.check_absent(out, [hardware.PARTS])
    parts = hardware.checks(out, "cuda", tests), hardware.timings(out, "cuda")
    for obstacle in {part.obstacle for part in parts[0] if part.obstacle}:
        display.note(f"warning: {obstacle}. The other parts will run.")
    with display.progress() as progress:
        outcomes, figures = hardware.run(*parts, out, 60 * minutes, progress)
    for rows in filter(None, (outcomes, figures)):
        display.table(rows)
        display.say()
    display.say(f"Report: {files.join(out, report.PAGE)}")
    if any(row["outcome"] != "passed" for row in outcomes):
        raise typer.Exit(1)
