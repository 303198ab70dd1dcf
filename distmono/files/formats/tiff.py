"""TIFF images and stacks. A page is a sample, unless the file says that its pages are a volume."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from logging.handlers import BufferingHandler
from xml.etree import ElementTree

import numpy as np
import tifffile

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files.formats import Axis, Column, log, stem
from distmono.files.storage import name_of, open_input, shown

KIND = "a TIFF file"
_ROLES = {"T": "time", "C": "channels"}
# Every program writes a resolution, such as 72 dots an inch, that says nothing about the specimen.
_UNITS_OF_PICTURES = (tifffile.RESUNIT.NONE, tifffile.RESUNIT.INCH)


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    with _complaints_as_errors():
        source = stack.enter_context(open_input(path))
        file = stack.enter_context(tifffile.TiffFile(source, name=name_of(path), _multifile=False))
        # Pages that were appended one at a time are a series each.
        parts = [series for series in file.series if not series.keyframe.is_reduced]
    if len(shapes := {series.shape for series in parts}) != 1:
        raise InputError(f"{shown(path)} has images of different shapes: {sorted(shapes)[:4]}")
    _require_plain_grey(parts[0], path)
    shape, axes = parts[0].shape, parts[0].axes
    # tifffile saves any stack of three or four as planes of colour, and records its shape.
    coloured = axes.endswith("S") or ("S" in axes and parts[0].kind != "shaped")
    colours = axes.find("S")
    if coloured:
        shape, axes = shape[:colours] + shape[colours + 1 :], axes.replace("S", "")
    if len(parts) > 1 or axes in ("YX", "ZYX"):
        shape = (len(parts), *shape)
    _explain(path, shape, axes)

    @cache
    def whole() -> np.ndarray:
        size = sum(math.prod(series.shape) * series.dtype.itemsize for series in parts)
        memory.require(2 * size, f"{shown(path)}, which is read whole,")
        pixels = np.stack([_pixels(series, path) for series in parts])
        if coloured:
            pixels = _grey(np.moveaxis(pixels, 1 + colours, -1), path)
        return pixels.reshape(shape)

    spacings = _spacings(file)
    described = tuple(Axis(_ROLES.get(axis, ""), spacings.get(axis)) for axis in axes)
    return {stem(path): Column(shape, lambda start, stop: whole()[start:stop], axes=described)}


def _require_plain_grey(series: tifffile.TiffPageSeries, path: str) -> None:
    """Refuse an image whose stored numbers are not what a viewer shows, as either may be meant."""
    page = series.keyframe
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        is_plain = series.kind == "shaped" and series.dtype == bool  # as tifffile saves booleans
    elif page.photometric == tifffile.PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap, int)
        is_plain = bool((palette == palette[0]).all() and (np.diff(palette[0]) > 0).all())
    else:
        is_plain = True
    if not is_plain:
        raise InputError(
            f"{shown(path)} is shown inverted or through a palette, so 0 need not be black. Save "
            "it in plain grey; tifffile.imwrite(new, tifffile.imread(old), "
            "photometric='minisblack') keeps the stored numbers"
        )


def _grey(pixels: np.ndarray, path: str) -> np.ndarray:
    """Drop the last axis, of colours and perhaps opacity, from pixels that are all grey."""
    colours = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., :1]
    if (colours != colours[..., :1]).any():
        raise InputError(f"{shown(path)} is in colour; save it in grey, a value for each phase")
    return colours[..., 0]


def _spacings(file: tifffile.TiffFile) -> dict[str, float]:
    """Return the size of a voxel along "X", "Y" and "Z", as far as the file gives it.

    A size in another unit than that along X is left out.
    """
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
        given = {} if pixels is None else pixels.attrib
        sizes = {a: float(given.get(f"PhysicalSize{a}", 0)) for a in "XYZ"}
        units = {a: given.get(f"PhysicalSize{a}Unit", "µm") for a in "XYZ"}
    else:
        page, imagej = file.pages.first, file.imagej_metadata or {}
        resolutions = zip("XY", page.get_resolution(), strict=True)
        sizes = {axis: 1 / pixels if pixels else 0.0 for axis, pixels in resolutions}
        calibrated = imagej.get("unit", "pixel") not in ("pixel", "pixels") or "spacing" in imagej
        if calibrated:
            # ImageJ may leave out a spacing of 1.
            sizes["Z"] = abs(float(imagej.get("spacing", 1)))
        elif page.resolutionunit in _UNITS_OF_PICTURES and sizes["X"] == sizes["Y"]:
            return {}
        units = {a: imagej.get(f"{a.lower()}unit", imagej.get("unit", "")) for a in "XYZ"}
    return {a: size for a, size in sizes.items() if 0 < size < math.inf and units[a] == units["X"]}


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
