"""Whether a file's inputs lie on the domain that a model was trained on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distmono import files
from distmono.files.coordinates import by, check_stride, coordinate_spacing
from distmono.mixture import Encoding


def remarks(source: files.Excerpt, arrays: Any, key: str, encoding: Encoding) -> Iterator[str]:
    """Yield notes for the user if the array `key` is resampled or lies on another domain.

    `arrays` are the open arrays of `source`.
    """
    own, points = encoding.grid, encoding.points_of(arrays.shapes[key])
    if points is None or encoding.plain is not None:
        return  # Reading it will say if something is wrong.
    if points != own.shape:
        if source.stride > 1:
            with files.open_arrays(replace(source, stride=1)) as whole:
                stored = encoding.points_of(whole.shapes[key]) or points
            check_stride(source.stride, own.with_shape(stored))
        yield f"{key} has {by(points)} points a sample, resampled to the model's {by(own.shape)}."
    for name, count, spacing in zip("xyz", points, own.with_shape(points).spacing, strict=False):
        if arrays.shapes.get(line := f"{name}-coordinate") == (count,):
            found = coordinate_spacing(line, arrays.read(line))[0]
            # Another placement alone would change the spacing by one part in `count`.
            if abs(found / spacing - 1) > 1.5 / count:
                yield (
                    f"warning: {line} spans {found * (count - 1):.3g}, but the model's points "
                    f"would span {spacing * (count - 1):.3g}; answers hold only on its domain."
                )
