from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[str | None, typer.Option(help="One family, such as helmholtz-few.")] = None,
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Time solves with and without a model, on several families.

    \b
    Example:
      distmono bench payoff --case helmholtz-few --out runs/payoff
    """
    from distmono import files
    from distmono.bench.payoff import suite

    suite.chosen(case)
    options.check_output(out, overwrite)
    with options.connect(address, files.absolute(out)) as runner:
        rows = suite.run(case, out, runner)
    display.table(rows)
    display.say(f"\nReport: {files.storage.shown(files.join(out, 'report.html'))}")
