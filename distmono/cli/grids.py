"""The options that describe a grid."""

from typing import Annotated

import typer

from distmono.core.errors import InputError

Boundary = Annotated[
    str | None,
    typer.Option(
        help="dirichlet, neumann, robin, absorbing or periodic; by axis and side as in "
        "dirichlet:neumann,periodic. Default: dirichlet, where the problem allows it."
    ),
]
Extent = Annotated[
    str | None,
    typer.Option(help="The domain's size, as in 2 or 2x1. Default: 1, unless a file gives it."),
]


def shape(text: str) -> tuple[int, ...]:
    try:
        sizes = tuple(int(part) for part in text.lower().split("x"))
    except ValueError:
        sizes = (0,)
    if min(sizes) < 1:
        raise InputError(
            f"a grid is given by its points along each axis, as in 65x65, not {text!r}"
        )
    return sizes


def extent(text: str) -> float | list[float]:
    try:
        lengths = [float(part) for part in text.lower().split("x")]
    except ValueError:
        raise InputError(f"--extent takes lengths, as in 2 or 2x1, not {text!r}") from None
    return lengths if len(lengths) > 1 else lengths[0]


def boundary(text: str) -> str | list[str | list[str]]:
    if not {",", ":"} & set(text):
        return text
    return [axis.split(":") if ":" in axis else axis for axis in text.split(",")]
