"""Whether inputs lie on the domain that a model was trained on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distmono import files
from distmono.core.errors import InputError
from distmono.files.coordinates import by, check_stride, coordinate_spacing
from distmono.mixture.encoding import Encoding

COORDINATES = ("x-coordinate", "y-coordinate", "z-coordinate")
_TOLERANCE = 0.005


def check_extent(
    encoding: Encoding,
    shape: Sequence[int],
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
) -> None:
    """Refuse a batch of this `shape` if coordinates stored beside it span another domain.

    `shapes` lists the arrays beside it, and `read` gives one of them.
    """
    own, points = encoding.grid, encoding.points_of(shape)
    if points is None or encoding.plain is not None:
        return  # Reading it will say if something is wrong.
    for axis, (line, count) in enumerate(zip(COORDINATES, points, strict=False)):
        if shapes.get(line) != (count,):
            continue
        # According to their placement, n points span n cells or n - 1.
        theirs = coordinate_spacing(line, read(line))[0] * np.array([count - 1, count])
        ours = own.spacing[axis] * np.array([own.shape[axis] - 1, own.shape[axis]])
        if np.abs(theirs[:, None] / ours - 1).min() > _TOLERANCE:
            raise InputError(
                f"{line} spans {theirs[0]:.4g}, but the model holds only on a domain of length "
                f"{own.extent[axis]:.4g}; fit a model to data with these coordinates or, if the "
                f"domain is the same in other units, convert {line} or leave it out"
            )


def remarks(source: files.Excerpt, arrays: Any, key: str, encoding: Encoding) -> Iterator[str]:
    """Yield a note for the user if the array `key` is resampled, and refuse a stride that is unfit.

    `arrays` are the open arrays of `source`.
    """
    own, points = encoding.grid, encoding.points_of(arrays.shapes[key])
    if points is None or encoding.plain is not None or points == own.shape:
        return
    if source.stride > 1:
        with files.open_arrays(replace(source, stride=1)) as whole:
            stored = encoding.points_of(whole.shapes[key]) or points
        check_stride(source.stride, own.with_shape(stored))
    yield f"{key} has {by(points)} points a sample, resampled to the model's {by(own.shape)}."
    if encoding.is_coarser(points):
        yield "Inputs on a coarser grid lack detail that the model needs, and count as unfamiliar."
