"""Named arrays in a file whose extension picks the format. The first axis counts samples."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import takewhile
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files import storage
from distmono.files.excerpts import Excerpt, is_coordinate, listed
from distmono.files.formats import Axis, Column, log

Value = TypeVar("Value")

_FORMATS = {
    ".npz": "npz",
    ".npy": "npy",
    ".pt": "pt",
    ".pth": "pt",
    ".mat": "matlab",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".nc": "netcdf",
    ".nc4": "netcdf",
    ".tif": "tiff",
    ".tiff": "tiff",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
}
_WRITABLE = (".npz", ".h5", ".hdf5", ".mat", ".parquet", ".csv")
_WRITTEN_WHOLE = (".npz", ".mat")


def extension(path: str) -> str:
    return os.path.splitext(storage.name_of(path))[1].lower()


def _format(suffix: str) -> ModuleType:
    """Import the module of a format. This is done on demand, since some have slow imports."""
    return import_module(f"distmono.files.formats.{_FORMATS[suffix]}")


class _Named(dict[str, Value]):
    """A dict that also finds a key prefixed by `group`, or in another letter case if unique."""

    def __init__(self, items: Mapping[str, Value], group: str) -> None:
        super().__init__(items)
        self._group = group

    def __missing__(self, key: str) -> Value:
        def plain(name: str) -> str:
            return name.casefold().replace(".", "/")  # MATLAB writes struct.field

        wanted = plain(key).lstrip("/").removeprefix(plain(self._group))
        if key.startswith(self._group) and key.removeprefix(self._group) in self.keys():
            return self[key.removeprefix(self._group)]
        fitting = [value for name, value in self.items() if plain(name) == wanted]
        if len(fitting) != 1:
            raise KeyError(key)
        return fitting[0]

    def __contains__(self, key: object) -> bool:
        try:
            self[str(key)]
        except KeyError:
            return False
        return True


class Arrays:
    """An open file of arrays, read a slice at a time.

    Attributes:
        source: The file, and the part of it that is read.
        shapes: The shape of each array, by name.
        unreadable: The error for each name that leads to no array, as a broken link does.
    """

    def __init__(
        self,
        source: Excerpt,
        kind: str,
        columns: Mapping[str, Column],
        group: str,
        unreadable: Mapping[str, InputError],
    ) -> None:
        self._path = source.path
        self._kind, self._columns = kind, _Named(columns, group)
        self.unreadable = _Named(unreadable, group)
        self.shapes = _Named({key: tuple(column.shape) for key, column in columns.items()}, group)

    @property
    def only_key(self) -> str | None:
        """The name of the file's one array, not counting coordinates."""
        keys = [key for key in self.shapes if not is_coordinate(key)]
        return keys[0] if len(keys) == 1 and not self.unreadable else None

    def axes(self, key: str) -> tuple[Axis, ...]:
        """Return what the file says about each axis of one array."""
        return self._columns[key].last_axes(len(self.shapes[key]))

    def read(self, key: str, rows: slice = slice(None)) -> np.ndarray:
        """Read the samples `rows` of one array, in C order and native byte order."""
        if key in self.unreadable:
            raise self.unreadable[key]
        if key not in self.shapes:
            found = listed(self._columns)
            raise InputError(f"{storage.shown(self._path)} has no array {key!r}; it has {found}")
        shape = self.shapes[key]
        with storage.parsing(self._path, self._kind):
            wanted = range(*rows.indices(shape[0] if shape else 1))
            memory.require(
                len(wanted) * math.prod(shape[1:]) * 8,
                f"{storage.shown(self._path)}: reading {len(wanted):,} of {key} {shape}",
            )
            first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
            array = np.asarray(self._columns[key].rows(first, last + 1))
        if shape:
            array = array[:: wanted.step]
        return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


@contextmanager
def open_arrays(source: str | Excerpt) -> Iterator[Arrays]:
    """Open a file, or a folder of Parquet parts. A lone, unnamed array takes the file's stem.

    If one HDF5 group or MATLAB struct holds all the arrays, they go by their names inside it.
    """
    excerpt, path = source if isinstance(source, Excerpt) else Excerpt(source), str(source)
    suffix = ".parquet" if storage.is_folder(path) else extension(path)
    if suffix not in _FORMATS:
        if not storage.exists(path):
            raise InputError(f"cannot read {storage.shown(path)}: it does not exist")
        raise InputError(
            f"cannot tell the format of {storage.shown(path)}; use one of {', '.join(_FORMATS)}"
        )
    module = _format(suffix)
    with ExitStack() as stack:
        with storage.parsing(path, module.KIND):
            found = module.read(path, stack)
        columns = {key: value for key, value in found.items() if isinstance(value, Column)}
        errors = {key: value for key, value in found.items() if key not in columns}
        if not found:
            raise InputError(f"{storage.shown(path)} holds no arrays")
        if not columns:
            raise next(iter(errors.values()))
        for key in errors:
            log.info(f"{storage.shown(path)}: {key} cannot be read, and is refused if it is needed")
        group = "" if _FORMATS[suffix] == "csv" else _common_group(columns)
        with storage.parsing(path, module.KIND), storage.about(path):
            columns = excerpt.cut({k.removeprefix(group): c for k, c in columns.items()})
        unreadable = {key.removeprefix(group): error for key, error in errors.items()}
        yield Arrays(excerpt, module.KIND, columns, group, unreadable)


def _common_group(keys: Iterable[str]) -> str:
    paths = zip(*(key.split("/")[:-1] for key in keys), strict=False)
    return "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, paths))


def read_arrays(source: str | Excerpt) -> dict[str, np.ndarray]:
    with open_arrays(source) as data:
        return {key: data.read(key) for key in data.shapes}


class ArrayWriter:
    """Appends blocks of samples to a file. Every block must have the same arrays and types."""

    def __init__(
        self, path: str, write: Callable[[dict[str, np.ndarray]], None], samples: int
    ) -> None:
        self._path, self._write, self._samples = path, write, samples
        self._layout: dict[str, tuple[tuple[int, ...], Any]] | None = None

    def append(self, arrays: Mapping[str, Any]) -> None:
        block = {key: _storable(value, key) for key, value in arrays.items()}
        layout = {
            key: (array.shape[1:], "text" if array.dtype.kind == "U" else array.dtype.name)
            for key, array in block.items()
        }
        if self._layout not in (None, layout):
            raise InputError(
                f"cannot append {layout} to {storage.shown(self._path)}, which has {self._layout}"
            )
        is_first, self._layout = self._layout is None, layout
        try:
            if is_first and extension(self._path) in _WRITTEN_WHOLE:
                self._require_memory(block)
            self._write(block)
        except InputError as error:
            raise InputError(f"cannot write {storage.shown(self._path)}: {error}") from error

    def _require_memory(self, first: dict[str, np.ndarray]) -> None:
        """Refuse at the first block a file whose blocks, and their join, will not fit in memory."""
        partial = [array for array in first.values() if array.ndim and len(array) < self._samples]
        size = self._samples * sum(x.itemsize * math.prod(x.shape[1:]) for x in partial)
        memory.require(2 * size, "use .h5 or .parquet: this format is written whole, and that")


def _storable(value: Any, key: str) -> np.ndarray:
    array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
    if array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat):
        return np.array(array.tolist(), dtype=str)
    if array.dtype.kind not in "biufcU":
        raise InputError(f"{key} must hold numbers or text, not {array.dtype.name} values")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_writable_format(path: str) -> None:
    if extension(path) not in _WRITABLE:
        raise InputError(
            f"cannot write arrays to {storage.shown(path)}; end its name in {', '.join(_WRITABLE)}"
        )


@contextmanager
def array_writer(path: str, samples: int = 0) -> Iterator[ArrayWriter]:
    """Yield an `ArrayWriter`, whose file appears at `path` when the `with` block ends.

    HDF5, Parquet and CSV are streamed; other formats are held in memory until then. If the number
    of `samples` to come is given, a file that will not fit there is refused at its first block.
    """
    check_writable_format(path)
    with storage.staged(path) as draft, _format(extension(path)).writer(draft) as write:
        writer = ArrayWriter(path, write, samples)
        yield writer
        if not writer._layout:
            raise InputError(f"there are no arrays to write to {storage.shown(path)}")


def write_arrays(path: str, arrays: Mapping[str, Any]) -> None:
    with array_writer(path) as out:
        out.append(arrays)
