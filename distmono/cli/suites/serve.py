from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[str | None, typer.Option(help="One model: leaves-16 or leaves-256.")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long each load lasts.")] = 15,
    overwrite: options.Overwrite = False,
) -> None:
    """Load the HTTP service, on this machine. Run it when the machine is idle.

    \b
    Example:
      distmono bench serve --case leaves-16 --out runs/serve
    """
    from distmono.core.errors import InputError
    from distmono.runtime.suites import serve

    cases = {f"leaves-{leaves}": leaves for leaves in serve.LEAVES}
    if case and case not in cases:
        raise InputError(f"unknown case {case!r}; there are {', '.join(cases)}")
    options.check_output(out, overwrite)
    with display.progress() as progress:
        rows = serve.run(out, seconds, progress, [cases[case]] if case else serve.LEAVES)
    display.table(rows)
