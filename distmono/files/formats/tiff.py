"""TIFF images and stacks. A page is a sample, unless the file says that its pages are a volume."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from logging.handlers import BufferingHandler

import numpy as np
import tifffile

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, log, stem
from distmono.files.storage import name_of, open_input, shown

KIND = "a TIFF file"
_SHOWN_OTHERWISE = (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.PALETTE)


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    with _complaints_as_errors():
        source = stack.enter_context(open_input(path))
        file = stack.enter_context(tifffile.TiffFile(source, name=name_of(path), _multifile=False))
        # Pages that were appended one at a time are a series each.
        parts = [series for series in file.series if not series.keyframe.is_reduced]
    if len(shapes := {series.shape for series in parts}) != 1:
        raise InputError(f"{shown(path)} has images of different shapes: {sorted(shapes)[:4]}")
    shape, axes = parts[0].shape, parts[0].axes
    coloured = axes.endswith("S")
    if coloured:
        shape, axes = shape[:-1], axes[:-1]
    if len(parts) > 1 or axes in ("YX", "ZYX"):
        shape = (len(parts), *shape)
    _explain(path, shape, axes)
    # tifffile saves any stack of three or four as planes of colour, and records its shape.
    if "S" in axes and parts[0].kind != "shaped":
        log.warning(f"{shown(path)}: its planes of colour are read as images; save it in grey")
    if parts[0].keyframe.photometric in _SHOWN_OTHERWISE:
        log.warning(
            f"{shown(path)} is shown inverted or through a palette; the stored numbers are read, "
            "so 0 need not be black"
        )

    @cache
    def whole() -> np.ndarray:
        size = sum(math.prod(series.shape) * series.dtype.itemsize for series in parts)
        memory.require(2 * size, f"{shown(path)}, which is read whole,")
        pixels = np.stack([_pixels(series, path) for series in parts])
        if coloured and (pixels[..., : 3 if pixels.shape[-1] > 2 else 1] != pixels[..., :1]).any():
            raise InputError(f"{shown(path)} is in colour; save it in grey, a value for each phase")
        return (pixels[..., 0] if coloured else pixels).reshape(shape)

    return {stem(path): Column(shape, lambda start, stop: whole()[start:stop])}


def _explain(path: str, shape: tuple[int, ...], axes: str) -> None:
    sample = "x".join(map(str, shape[1:]))
    if shape[0] == 1 and axes == "ZYX":
        slices = sample.partition("x")[2]
        log.info(f"{shown(path)}: one volume of {sample}; for its slices add --shape {slices}")
    elif len(shape) == 3 and shape[0] > 1:
        log.info(
            f"{shown(path)}: {shape[0]} images of {sample}; "
            f"if they are one volume, add --shape {shape[0]}x{sample}"
        )


def _pixels(series: tifffile.TiffPageSeries, path: str) -> np.ndarray:
    try:
        with _complaints_as_errors():
            return series.asarray()
    except (ValueError, ImportError) as error:
        if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
            raise
        method = tifffile.COMPRESSION(series.keyframe.compression).name
        raise InputError(
            f"{shown(path)} is compressed with {method}; "
            "run `pip install imagecodecs`, or save it again without compression"
        ) from error


@contextmanager
def _complaints_as_errors() -> Iterator[None]:
    """Raise `ValueError` after the block if tifffile has logged an error or missing data.

    tifffile only logs that pages are missing, and goes on with fewer of them or with zeros.
    """
    heard = BufferingHandler(capacity=2**31)
    tifffile.logger().addHandler(heard)
    try:
        yield
    finally:
        tifffile.logger().removeHandler(heard)
    for record in heard.buffer:
        message = record.getMessage()
        if (record.levelno >= logging.ERROR and "TiffTag" not in message) or "missing" in message:
            raise ValueError(message.rpartition("> ")[2])
