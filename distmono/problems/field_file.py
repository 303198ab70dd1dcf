"""Find a problem's fields, and their grid, in a user's file."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.files.coordinates import check_stride, coordinate_spacing
from distmono.files.storage import shown
from distmono.problems.elliptic import Elliptic
from distmono.problems.fields import SIDES
from distmono.problems.question import DATA, PARTS, defaults_of, whole_names

POINTS_IN_A_BLOCK = 2**22
_OTHER_NAMES = {"a": ("coeff", "nu", "x"), "f": ("forcing", "rhs", "x")}


class FieldFile(Sequence[tuple[int, Fields]]):
    """A problem's fields in an open file, as a sequence of (first sample, block of fields).

    Args:
        sources: Maps a field's flat name, such as `a_x`, to its key in the file or to a constant.
            The problem's other fields are found by name, as is any `optional` one.
    """

    def __init__(
        self,
        source: files.Excerpt,
        data: files.Arrays,
        kind: type[Elliptic],
        sources: Mapping[str, str],
        optional: Sequence[str] = DATA,
    ) -> None:
        self.path, self._data, self._source = shown(source.path), data, source
        self.constants: dict[str, float] = {}
        for name, text in sources.items():
            with suppress(ValueError):
                self.constants[name] = float(text)
        sources = dict(sources)
        for key in data.shapes:
            (name,) = whole_names([key.lower()])
            if not {name, key.lower()} & set(sources) and (
                name in optional or (name in kind.fields and key.lower() in PARTS)
            ):
                sources[key.lower()] = key
        if (
            {"v_y", "v_z"} & set(sources)
            and (along := self._find("v", False, True))
            and along not in sources.values()
        ):
            sources.setdefault("v_x", along)
        spare = defaults_of(kind)
        for name in kind.fields:
            if name not in whole_names(sources) and (
                found := self._find(name, name == kind.fields[0], name in spare)
            ):
                sources[name] = found
        self.keys = {name: key for name, key in sources.items() if name not in self.constants}
        for key in self.keys.values():
            data.read(key, slice(0))  # says what the file has, if it lacks this
        if not self.keys:
            raise InputError(f"every field is a number, so nothing in {self.path} sets the grid")
        self._sides = {
            name: SIDES[PARTS[name][1]][0] for name in self.keys if name.partition("_")[2] in SIDES
        }
        shapes = {
            key: _without_channel(data.shapes[key])
            for name, key in self.keys.items()
            if name not in self._sides
        }
        largest = max(shapes.values(), key=lambda shape: (len(shape), shape), default=())
        sides = [_without_channel(data.shapes[self.keys[name]]) for name in self._sides]
        if math.prod(largest) == 1 and source.shape and source.stride == 1:
            largest = (1, *source.shape)
        if not 2 <= len(largest) <= 4 or not largest[0]:
            raise InputError(
                f"{self.path}: fields need an axis of samples and 1 to 3 of the grid, "
                f"but their shapes are {shapes}; --shape gives the grid of a lone field or of sides"
            )
        self.samples, self.shape = largest[0], largest[1:]
        if self.samples == 1:
            self.samples = max((s[0] for s in sides if len(s) == len(self.shape)), default=1)
        for key, shape in shapes.items():
            if shape not in (largest, self.shape, (1, *self.shape)) and math.prod(shape) != 1:
                raise InputError(f"{self.path}: {key} has shape {shape}, but must match {largest}")
        self._batched = {
            key for key, shape in shapes.items() if shape == (self.samples, *self.shape)
        }
        self._largest = max(shapes, key=lambda key: math.prod(shapes[key]), default="")
        self._size = max(1, POINTS_IN_A_BLOCK // math.prod(self.shape))

    def __len__(self) -> int:
        return math.ceil(self.samples / self._size)

    def __getitem__(self, block: Any) -> Any:
        start = range(0, self.samples, self._size)[block]
        fields = {name: np.asarray(value) for name, value in self.constants.items()}
        for name, key in self.keys.items():
            rows = slice(start, start + self._size)
            if name in self._sides:
                fields[name] = self._side(key, self._sides[name], rows)
                continue
            array = self._data.read(key, rows if key in self._batched else slice(None))
            fields[name] = array.reshape((-1, *self.shape) if array.size > 1 else ())
        return start, fields

    def _side(self, key: str, axis: int, rows: slice) -> np.ndarray:
        """Read the data of a side normal to `axis`: a scalar, or (samples or 1, *side's shape)."""
        shape, stored = self.shape[:axis] + self.shape[axis + 1 :], self._data.shapes[key]
        if math.prod(stored) == 1:
            return self._data.read(key).reshape(())
        stored = stored if stored == shape else _without_channel(stored)
        if stored not in (shape, (1, *shape), (self.samples, *shape)):
            raise InputError(
                f"{self.path}: {key} has shape {stored}, "
                f"but its side needs {shape} or {(self.samples, *shape)}; "
                "if the fields have no axis of samples, give their --shape"
            )
        return self._data.read(
            key, rows if stored == (self.samples, *shape) else slice(None)
        ).reshape(-1, *shape)

    def grid(self, boundary: Any, extent: Any, placement: str | None) -> Grid:
        """Return the grid to solve on, using the file's coordinates for options that are None."""
        stride = self._source.stride
        with files.open_arrays(replace(self._source, stride=1)) as whole, files.about(self.path):
            stored = self.shape
            if stride > 1:
                stored = _without_channel(whole.shapes[self._largest])[-len(stored) :]
            keys = [f"{name}-coordinate" for name in "xyz"[: len(stored)]]
            found = [whole.shapes[key] for key in keys if key in whole.shapes]
            spacings: list[float] = []
            if found == [(n,) for n in stored]:
                lines = [coordinate_spacing(key, whole.read(key)) for key in keys]
                spacings = [spacing for spacing, _ in lines]
                placement = placement or next(filter(None, (seen for _, seen in lines)), None)
            elif found and extent is None:
                raise InputError(f"{', '.join(keys)} do not fit the grid {stored}; give --extent")
            self.placement = placement or "ends"
            unit = Grid(stored, boundary, 1.0, self.placement)
            cells = [round(1 / h) for h in unit.spacing]
            check_stride(stride, unit)
        if extent is None:
            extent = [float(f"{h * n:.6g}") for h, n in zip(spacings, cells, strict=False)] or 1.0
        if unit.placement != "near-end":
            return Grid(self.shape, boundary, extent, unit.placement)
        points = [n + (not wraps) for n, wraps in zip(self.shape, unit.periodic, strict=True)]
        return Grid(points, boundary, extent)

    def _find(self, name: str, first: bool, spare: bool) -> str | None:
        shapes = self._data.shapes
        # A data set's "x" is its input, so it can only stand for a problem's first field.
        others = [other for other in _OTHER_NAMES.get(name, ()) if first or other != "x"]
        for names in ([name], others):
            found = [key for key in shapes if key.lower() in names]
            found = [key for key in found if key.lower() != "x" or len(shapes[key]) > 1]
            if len(found) == 1:
                return found[0]
        only = self._data.only_key
        if first and only and only.lower() not in ("f", *PARTS):
            return only
        if spare:
            return None
        option = "--f" if name == "f" else "--coefficient" if first else f"--field {name}=..."
        held = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
        raise InputError(
            f"{self.path} has no field {name}; it has {held}. "
            f"Give its key or a number with {option}"
        )


def _without_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(n for n in shape[1:] if n != 1))
