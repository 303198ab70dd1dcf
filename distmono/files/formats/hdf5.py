"""HDF5. A data set inside a group is named by its path."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np

from distmono.core.errors import InputError
from distmono.files.formats import Block, Column
from distmono.files.storage import open_input, shown

KIND = "an HDF5 file"
_CHUNK_BYTES = 1 << 18


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    file = stack.enter_context(h5py.File(stack.enter_context(open_input(path)), "r"))
    return {key: _column(dataset) for key, dataset in datasets(file, path).items()}


def datasets(file: h5py.File, path: str) -> dict[str, h5py.Dataset]:
    found = {}

    def visit(key: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            if item.external or item.is_virtual:
                raise InputError(f"{shown(path)}: {key} lies in other files; copy it into this one")
            if item.dtype.kind != "O" or h5py.check_string_dtype(item.dtype):
                found[key] = item

    file.visititems(visit)
    return found


def _column(dataset: h5py.Dataset) -> Column:
    def rows(start: int, stop: int) -> np.ndarray:
        index = slice(start, stop) if dataset.shape else ()
        if h5py.check_string_dtype(dataset.dtype):
            return np.asarray(dataset.asstr()[index], dtype=str)
        return dataset[index]

    return Column(dataset.shape, rows)


@contextmanager
def writer(path: str) -> Iterator[Callable[[Block], None]]:
    def append(block: Block) -> None:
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
