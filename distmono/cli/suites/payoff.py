from contextlib import nullcontext
from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    out: options.ReportFolder,
    case: Annotated[
        str | None,
        typer.Option(
            help="One family, such as sweep or helmholtz-few; or studies, grids or hindsight."
        ),
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="For hindsight: the real media of bench speed.")
    ] = None,
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Time solves with and without a model, on several families.

    Break-even counts the training's CPU time. With --address the grids' models train on that
    cluster, and their wall time counts.

    \b
    Example:
      distmono bench payoff --case three-materials --out runs/payoff
    """
    from distmono import files
    from distmono.bench.payoff import suite
    from distmono.work.local_runner import LocalRunner

    suite.chosen(case)
    options.check_report_folder(out, overwrite)
    with (
        options.connect(address, files.absolute(out)) if address else nullcontext(LocalRunner())
    ) as runner:
        tables = suite.run(case, out, runner, data)
    for table in tables:
        display.table(table)
    display.say(f"\nReport: {files.storage.shown(files.join(out, 'report.html'))}")
