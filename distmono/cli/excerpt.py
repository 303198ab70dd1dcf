"""The options that pick part of a file, for every command that reads arrays."""

from typing import TYPE_CHECKING, Annotated

import typer

from distmono.cli import grids
from distmono.core.errors import InputError

if TYPE_CHECKING:
    from distmono.files import Excerpt

Samples = Annotated[
    str | None, typer.Option(metavar="START:STOP", help="Read only these, as in 0:1000 or -100:.")
]
Stride = Annotated[int, typer.Option(min=1, help="Read every n-th point along each axis.")]
Time = Annotated[
    int | None,
    typer.Option(
        help="Read this index of time; -1 is the last. "
        "For a model, lone trajectories give their start as x and this time as y."
    ),
]
Shape = Annotated[
    str | None, typer.Option(help="The grid of flat rows, or of one lone field, as in 16x16.")
]


def of(
    path: str, samples: str | None, stride: int, time: int | None, shape: str | None
) -> "Excerpt":
    from distmono.files import Excerpt

    bounds = None
    if samples is not None:
        try:
            start, stop = (int(end) if end.strip() else None for end in samples.split(":"))
        except ValueError:
            raise InputError(f"--samples takes START:STOP, as in 0:1000, not {samples!r}") from None
        bounds = start, stop
    return Excerpt(path, bounds, stride, time, grids.shape(shape) if shape else None)
