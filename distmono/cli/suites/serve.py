from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="leaves-16, leaves-256, solves, crowded, proxy or start; repeat it for several."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long each load lasts.")] = 15,
    overwrite: options.Overwrite = False,
) -> None:
    """Load the HTTP service, on this machine. Run it when the machine is idle.

    \b
    Example:
      distmono bench serve --case leaves-16 --out runs/serve
    """
    from distmono.bench import serve
    from distmono.bench.cases import chosen

    cases = chosen(case, serve.CASES)
    options.check_report_folder(out, overwrite)
    with display.progress() as progress:
        rows = serve.run(out, seconds, progress, cases)
    display.table(rows)
