"""HDF5, and so NetCDF-4. A data set inside a group is named by its path."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from posixpath import basename
from typing import Any

import h5py
import numpy as np

from distmono.core import limits
from distmono.core.errors import InputError
from distmono.files.formats import Column, NamedArrays, cf
from distmono.files.storage import open_input, shown

KIND = "an HDF5 file"
_CHUNK_BYTES = 1 << 18
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_FILTERS = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32013: "ZFP", 32015: "Zstandard"}


def read(path: str, stack: ExitStack, netcdf: bool = False) -> dict[str, Column | InputError]:
    file = stack.enter_context(h5py.File(stack.enter_context(open_input(path)), "r"))
    variables, unreadable = {}, {}
    for key, dataset in _walk(file, path):
        name = f"{shown(path)}: {key}"
        if dataset is None:
            unreadable[key] = InputError(
                f"{name} links to nothing in this file; copy the array into it, or delete the link"
            )
        elif not cf.text(dataset.attrs.get("NAME", "")).startswith(_BARE_DIMENSION):
            variables[key] = _variable(dataset, name)
    return {**cf.columns(variables, path, netcdf or "_NCProperties" in file.attrs), **unreadable}


def datasets(file: h5py.File, path: str) -> dict[str, h5py.Dataset]:
    """Every data set of numbers or text, under each name that a hard or soft link gives it."""
    return {key: dataset for key, dataset in _walk(file, path) if dataset is not None}


def _walk(file: h5py.File, path: str) -> Iterator[tuple[str, h5py.Dataset | None]]:
    """Yield the `datasets` by name, and None for each link that is broken or leaves the file."""
    visited = 0
    pending: list[tuple[str, list[h5py.Group]]] = [("", [file["/"]])]
    for prefix, groups in pending:
        visited += len(groups[-1])
        limits.ARRAYS.check(visited, shown(path))
        limits.GROUP_DEPTH.check(len(groups) - 1, f"a path in {shown(path)}")
        for name in groups[-1]:
            key = prefix + name
            elsewhere = isinstance(groups[-1].get(name, getlink=True), h5py.ExternalLink)
            item = None if elsewhere else groups[-1].get(name)
            if item is None:
                yield key, None
            elif isinstance(item, h5py.Group) and item not in groups:
                pending.append((f"{key}/", [*groups, item]))
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                if item.external or item.is_virtual:
                    raise InputError(
                        f"{shown(path)}: {key} lies in other files; copy it into this one"
                    )
                if item.dtype.kind != "O" or h5py.check_string_dtype(item.dtype):
                    yield key, item


def _variable(dataset: h5py.Dataset, name: str) -> cf.Variable:
    if dataset.is_scale and dataset.ndim == 1:
        dimensions = [basename(dataset.name)]
    else:
        dimensions = [basename(a[0].name) if len(a) else a.label for a in dataset.dims]
    attributes = {key: dataset.attrs[key] for key in cf.ATTRIBUTES if key in dataset.attrs}
    return cf.Variable(dataset.shape, tuple(dimensions), attributes, partial(values, dataset, name))


def values(dataset: h5py.Dataset, name: str, index: Any) -> np.ndarray:
    """Read `dataset[index]`. If a compression filter is missing, raise an error that names it."""
    if missing := _missing_filters(dataset):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401  Importing it registers its filters.
    try:
        if h5py.check_string_dtype(dataset.dtype):
            return np.asarray(dataset.asstr()[index], dtype=str)
        return np.asarray(dataset[index])
    except OSError as error:
        if not _missing_filters(dataset):
            raise
        raise InputError(
            f"{name} is compressed with {' and '.join(missing)}, which this HDF5 lacks; "
            "run `pip install hdf5plugin`, or save it again with gzip"
        ) from error


def _missing_filters(dataset: h5py.Dataset) -> list[str]:
    pipeline = dataset.id.get_create_plist()
    filters = map(pipeline.get_filter, range(pipeline.get_nfilters()))
    return [
        _FILTERS.get(code) or f"filter {code} {cf.text(name)[:40]}".strip()
        for code, _, _, name in filters
        if not h5py.h5z.filter_avail(code)
    ]


@contextmanager
def writer(path: str) -> Iterator[Callable[[NamedArrays], None]]:
    def append(block: NamedArrays) -> None:
        for key, array in block.items():
            if array.dtype.kind == "U":
                array = array.astype(h5py.string_dtype())
            if key in file:
                file[key].resize(len(file[key]) + len(array), axis=0)
                file[key][len(file[key]) - len(array) :] = array
            elif array.ndim == 0 or 0 in array.shape[1:]:
                file[key] = array
            else:
                sample = array.shape[1:]
                rows = min(1024, max(1, _CHUNK_BYTES // (array.itemsize * int(np.prod(sample)))))
                file.create_dataset(
                    key, data=array, maxshape=(None, *sample), chunks=(rows, *sample)
                )
        disk.check()

    with _Disk(path, "w+") as disk:
        with h5py.File(disk, "w") as file:
            yield append
        disk.check()


class _Disk(io.FileIO):
    """A file that defers its write errors to `check`, since HDF5 crashes if a flush fails."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with self._noting():
            while rest:
                rest = rest[super().write(rest) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting():
            return super().truncate(size)
        return 0

    def check(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = error
