"""`distmono predict`: a model's answers for a file of inputs."""

from contextlib import nullcontext
from typing import Annotated

import typer

from distmono.cli import display, options
from distmono.errors import InputError


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")],
    data: Annotated[str, typer.Argument(metavar="INPUT", help="A file of inputs, samples first.")],
    out: Annotated[str, typer.Option(help="The file for y, leaf and unfamiliar.")],
    x: Annotated[str | None, typer.Option(help="The input's name in INPUT.")] = None,
    grid: Annotated[
        str | None, typer.Option(help="The output's points, as 64x64. Default: like the input's.")
    ] = None,
    memory_mb: Annotated[
        float | None, typer.Option(help="Most MiB of experts in memory. Default: no limit.")
    ] = None,
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict outputs, approximately and at once. With --address, blocks run as Ray tasks."""
    from distmono.pipeline import prediction
    from distmono.work import LocalRunner

    options.check_output(out, overwrite)
    sizes = grid.lower().split("x") if grid else []
    if not all(size.isdecimal() for size in sizes):
        raise InputError(f"--grid must look like 128 or 64x64, not {grid!r}")
    shape = tuple(map(int, sizes)) or None
    with options.connect(address) if address else nullcontext(LocalRunner()) as runner:
        total, unfamiliar = prediction.predict(model, data, out, runner, x, shape, memory_mb)
    display.say(f"Wrote {total:,} predictions to {out}; {unfamiliar:,} inputs are unfamiliar.")
