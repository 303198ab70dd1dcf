"""MATLAB files. Version 7.3 is HDF5 with every axis reversed; results are written as version 5."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from distmono.core.errors import InputError
from distmono.files.formats import Block, Column, collected, hdf5, in_memory
from distmono.files.storage import open_input, shown

KIND = "a MATLAB file"
_LARGEST = 2**31


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    file = stack.enter_context(open_input(path))
    if _is_hdf5(file):
        found = hdf5.datasets(stack.enter_context(h5py.File(file, "r")), path)
        return {
            key: _reversed(dataset)
            for key, dataset in found.items()
            if not key.startswith("#") and _class(dataset) != "char"
        }
    classes = {name: kind for name, _, kind in scipy.io.whosmat(file)}
    content = scipy.io.loadmat(file)
    arrays = {key: _restored(content[key], kind) for key, kind in classes.items()}
    return {key: in_memory(array) for key, array in arrays.items() if array is not None}


def _is_hdf5(file: IO[bytes]) -> bool:
    return scipy.io.matlab.matfile_version(file)[0] == 2


def _class(item: h5py.HLObject) -> str:
    return str(np.asarray(item.attrs.get("MATLAB_class", ""), dtype=str))


def _restored(value: Any, kind: str) -> np.ndarray | None:
    """A version 5 variable in its own type: MATLAB stores whole numbers as small as they fit."""
    if scipy.sparse.issparse(value):
        return None
    if kind == "cell" and all(cell.dtype.kind == "U" and cell.size <= 1 for cell in value.flat):
        return np.array(["".join(cell) for cell in value.flat], dtype=str)
    if value.dtype.kind in "iu" and kind in ("logical", "double", "single"):
        return value.astype(bool if kind == "logical" else kind)
    return value if value.dtype.kind in "biufcU" else None


def _numbers(array: np.ndarray) -> np.ndarray:
    return array["real"] + 1j * array["imag"] if array.dtype.names else array


def _reversed(dataset: h5py.Dataset) -> Column:
    def rows(start: int, stop: int) -> np.ndarray:
        array = _numbers(np.asarray(dataset[..., start:stop] if dataset.shape else dataset[()])).T
        return array.astype(bool) if _class(dataset) == "logical" else array

    return Column(dataset.shape[::-1], rows)


def only_matrix(path: str, file: IO[bytes]) -> Any:
    """The file's one sparse matrix, or else its one square array."""
    variables = _hdf5_variables(path, file) if _is_hdf5(file) else _variables(file)
    found = {key: value for key, value in variables.items() if scipy.sparse.issparse(value)} or {
        key: value
        for key, value in variables.items()
        if np.ndim(value) == 2 and value.shape[0] == value.shape[1] > 1
    }
    if len(found) != 1:
        names = f" ({', '.join(found)})" if found else ""
        raise InputError(f"{shown(path)} must hold one matrix, not {len(found)}{names}")
    return found.popitem()[1]


def _variables(file: IO[bytes]) -> dict[str, Any]:
    variables = scipy.io.loadmat(file, simplify_cells=True)
    # SuiteSparse keeps its matrix in a struct.
    problem = variables.get("Problem")
    return {"A": problem["A"]} if isinstance(problem, dict) and "A" in problem else variables


def _hdf5_variables(path: str, file: IO[bytes]) -> dict[str, Any]:
    variables = {}
    with h5py.File(file, "r") as content:
        for key, dataset in hdf5.datasets(content, path).items():
            group = dataset.parent
            if "MATLAB_sparse" not in group.attrs:
                variables[key] = _numbers(np.asarray(dataset[()])).T
            elif key.endswith("/jc"):
                parts = _numbers(group["data"][()]), group["ir"][()], dataset[()]
                shape = int(group.attrs["MATLAB_sparse"]), len(dataset) - 1
                variables[key[:-3]] = scipy.sparse.csc_array(parts, shape=shape)
    return variables


@contextmanager
def writer(path: str) -> Iterator[Callable[[Block], None]]:
    sizes: dict[str, int] = {}

    def save(arrays: Block) -> None:
        # Text goes into cells, because a character matrix pads it with spaces.
        cells = {key: a.astype(object) if a.dtype.kind == "U" else a for key, a in arrays.items()}
        scipy.io.savemat(path, cells, appendmat=False, oned_as="column")

    def checked_append(block: Block) -> None:
        for key, array in block.items():
            sizes[key] = sizes.get(key, 0) + array.nbytes
            if not re.fullmatch(r"[A-Za-z]\w*", key, re.ASCII):
                raise InputError(f"{key!r} is not a MATLAB name; use .h5 or .npz")
            if sizes[key] >= _LARGEST:
                raise InputError(f"{key} is over the 2 GB that a variable may take; use .h5")
        append(block)

    with collected(save) as append:
        yield checked_append
