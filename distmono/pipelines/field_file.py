"""Find a problem's fields in a user's file, and read them upright, a block at a time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.files.storage import shown
from distmono.pipelines.question import DATA, PARTS, defaults_of, whole_names
from distmono.pipelines.stored_grid import StoredGrid, axes_of, without_channel
from distmono.problems.elliptic import Elliptic
from distmono.problems.fields import AXES, SIDES

POINTS_IN_A_BLOCK = 2**22
_OTHER_NAMES = {"a": ("coeff", "nu", "x"), "f": ("forcing", "rhs", "x")}


class FieldFile(Sequence[tuple[int, Fields]]):
    """A problem's fields in an open file, as a sequence of (first sample, block of fields).

    The fields of a block are upright: their axes are in the order x, y, z, and ascend.

    Args:
        data: The arrays of `source` with all their samples. The range that `source` asks for is
            picked here, where it is known which arrays the samples share.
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
        self.path, self._data = shown(source.path), data
        self.constants: dict[str, float] = {}
        for name, text in sources.items():
            with suppress(ValueError):
                self.constants[name] = float(text)
        with files.about(self.path):
            found = self._with_found(sources, kind, optional)
            self.keys = {name: key for name, key in found.items() if name not in self.constants}
            for key in self.keys.values():
                data.read(key, slice(0))  # says what the file has, if it lacks this
            if not self.keys:
                raise InputError("every field is a number, so nothing in the file sets the grid")
            self._normals = {name: SIDES[name[-2:]][0] for name in self.keys if name[-2:] in SIDES}
            largest, self._stored_samples, self._shape = self._layout(source)
            self.stored = StoredGrid(source, largest, self._shape)
            self._check_dimensions()
            self._check_letters(sources)
            self.samples = source.among(self._stored_samples)
        self._size = max(1, POINTS_IN_A_BLOCK // math.prod(self._shape))

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self._size)

    def __getitem__(self, block: Any) -> Any:
        start = self.samples[:: self._size][block]
        rows = slice(start, min(start + self._size, self.samples.stop))
        fields = {name: np.asarray(value) for name, value in self.constants.items()}
        return start, fields | {name: self._read(name, rows) for name in self.keys}

    def require_own_letters(self, what: str) -> None:
        """Refuse `what`, which names axes or sides, if its letters would mean other axes.

        A grid of two axes has only x and y, so a file's y and z would each move down a letter.
        """
        if self.stored.roles == ("y", "z"):
            raise InputError(
                f"{self.path}: its axes y and z are the grid's x and y, so {what} could mean "
                "either; rename its dimensions, and any axis attributes, to x and y"
            )

    def _read(self, name: str, rows: slice) -> np.ndarray:
        """Read a field or the data on a side: a number, or (samples or 1, *its upright shape)."""
        key, shape, orientation = self.keys[name], self._shape, self.stored.orientation
        stored = self._data.shapes[key]
        if math.prod(stored) == 1:
            return self._data.read(key).reshape(())
        if name in self._normals:
            normal = orientation.order[self._normals[name]]
            shape = shape[:normal] + shape[normal + 1 :]
            orientation = orientation.of_side(self._normals[name])
        batch = (self._stored_samples, *shape)
        stored = stored if stored == shape else without_channel(stored)
        if stored not in (shape, (1, *shape), batch):
            raise InputError(
                f"{self.path}: {key} has shape {stored}, but its side needs {shape} or {batch}; "
                "if the fields have no axis of samples, give their --shape"
            )
        array = self._data.read(key, rows if stored == batch else slice(None))
        return orientation.upright(array.reshape(-1, *shape))

    def _layout(self, source: files.Excerpt) -> tuple[str | None, int, tuple[int, ...]]:
        """Return the key of the largest field, the number of samples and the grid's stored shape.

        The key is None if only `--shape` gives the grid.
        """
        stored = {name: without_channel(self._data.shapes[k]) for name, k in self.keys.items()}
        sides = [stored.pop(name) for name in self._normals]
        shapes = {self.keys[name]: shape for name, shape in stored.items()}
        key = max(shapes, key=lambda key: (len(shapes[key]), shapes[key]), default=None)
        largest = () if key is None else shapes[key]
        if math.prod(largest) == 1 and source.shape and source.stride == 1:
            key, largest = None, (1, *source.shape)
        if not 2 <= len(largest) <= 4 or not largest[0]:
            raise InputError(
                "fields need an axis of samples and 1 to 3 of the grid, but their shapes are "
                f"{shapes}; --shape gives the grid of a lone field or of sides"
            )
        samples, grid = largest[0], largest[1:]
        if samples == 1:
            samples = max((side[0] for side in sides if len(side) == len(grid)), default=1)
        for other, shape in shapes.items():
            if shape not in (largest, grid, (1, *grid)) and math.prod(shape) != 1:
                raise InputError(f"{other} has shape {shape}, but must match {largest}")
        return key, samples, grid

    def _check_dimensions(self) -> None:
        """Refuse a field or a side whose named dimensions do not fit its place on the grid."""
        for name, key in self.keys.items():
            wanted, orientation = list(self.stored.roles), self.stored.orientation
            if name in self._normals:
                if self._normals[name] >= len(wanted):
                    raise InputError(f"{name} is for a side that a {len(wanted)}D grid lacks")
                del wanted[self._normals[name]]
                orientation = orientation.of_side(self._normals[name])
            own = [axis.role for axis in axes_of(self._data, key, len(wanted))]
            if len(own) < len(wanted):
                continue  # It is a number, or will be refused for its shape.
            for role, needed in zip(orientation.ordered(own), wanted, strict=True):
                if role and needed and role != needed:
                    raise InputError(
                        f"{key} runs along {role} where {name} must run along {needed}; "
                        "give it the dimensions of the other fields"
                    )

    def _check_letters(self, given: Mapping[str, str]) -> None:
        """Refuse the names of axes and sides that could mean another axis than the file's own."""
        for name in [*self.constants, *self.keys]:
            if name not in PARTS:
                continue
            self.require_own_letters(name)
            letter = PARTS[name][1][0]
            roles = dict(zip(AXES, self.stored.roles, strict=False))
            if name not in given and roles.get(letter) not in (None, "", letter):
                raise InputError(
                    f"its axis {roles[letter]} is the grid's {letter}, so {name} could mean "
                    f"either; if it is for that axis, add --field {name}={self.keys[name]}"
                )

    def _with_found(
        self, given: Mapping[str, str], kind: type[Elliptic], optional: Sequence[str]
    ) -> dict[str, str]:
        """Add to the `given` sources the fields that the file holds under their usual names."""
        sources = dict(given)
        for key in [*self._data.shapes, *self._data.unreadable]:
            flat = key.lower()
            (name,) = whole_names([flat])
            is_used = name in optional or (name in kind.fields and flat in PARTS)
            if is_used and name not in sources and flat not in sources:
                sources[flat] = key
        if "v_y" in sources or "v_z" in sources:
            along_x = self._find("v", first=False, spare=True)
            if along_x and along_x not in sources.values():
                sources.setdefault("v_x", along_x)
        spare = defaults_of(kind)
        for name in kind.fields:
            if name not in whole_names(sources):
                found = self._find(name, first=name == kind.fields[0], spare=name in spare)
                if found:
                    sources[name] = found
        return sources

    def _find(self, name: str, first: bool, spare: bool) -> str | None:
        shapes = self._data.shapes
        # A data set's "x" is its input, so it can only stand for a problem's first field.
        others = [other for other in _OTHER_NAMES.get(name, ()) if first or other != "x"]
        keys = [key for key in shapes if key.lower() != "x" or len(shapes[key]) > 1]
        for names in ([name], others):
            found = [key for key in [*keys, *self._data.unreadable] if key.lower() in names]
            if len(found) == 1:
                return found[0]
        only = self._data.only_key
        if first and only and only.lower() not in ("f", *PARTS):
            return only
        if spare:
            return None
        options = {"f": "--f"}
        option = options.get(name, "--coefficient" if first else f"--field {name}=...")
        held = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
        raise InputError(
            f"{self.path} has no field {name}; it has {held}. "
            f"Give its key or a number with {option}"
        )
