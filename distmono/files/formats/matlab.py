"""MATLAB files. Version 7.3 is HDF5 with every axis reversed; results are written as version 5."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, NamedArrays, cf, collected, hdf5, in_memory, log
from distmono.files.storage import open_input, shown

KIND = "a MATLAB file"
_LARGEST = 2**31
_NUMERIC = re.compile(r"double|single|logical|u?int\d+")


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    return {
        key: value if isinstance(value, Column) else _dense(value)
        for key, value in _variables(path, stack).items()
    }


def matrix(path: str, name: str | None) -> Any:
    """The named square matrix; or else the only sparse one, or else the only dense one."""
    with ExitStack() as stack:
        variables = _variables(path, stack)
        square = {key: value for key, value in variables.items() if _is_square(value)}
        keys = _usual_keys(square) if name is None else _fitting_keys(square, name)
        if name is not None and len(keys) != 1:
            raise InputError(
                f"it has no square matrix {name!r}, only {', '.join(square) or 'none'}"
            )
        if not keys:
            raise InputError("it holds no square matrix")
        if len(keys) > 1:
            raise InputError(
                f"it must hold one square matrix, not {len(keys)} ({', '.join(keys)}); name one, "
                f"as in {shown(path)}:{keys[0]}"
            )
        found = square[keys[0]]
        if not isinstance(found, Column):
            return found
        memory.require(24 * math.prod(found.shape), shown(path))
        return found.rows(0, found.shape[0])


def _is_square(variable: Any) -> bool:
    return len(variable.shape) == 2 and variable.shape[0] == variable.shape[1]


def _usual_keys(square: dict[str, Any]) -> list[str]:
    if "Problem/A" in square:  # SuiteSparse keeps other matrices beside it.
        return ["Problem/A"]
    keys = [key for key, value in square.items() if value.shape != (1, 1)]
    return [key for key in keys if not isinstance(square[key], Column)] or keys


def _fitting_keys(square: dict[str, Any], name: str) -> list[str]:
    """The keys that a name may mean: `model.K` is `model/K`, and so are `K` and `k` if unique."""
    wanted = name.replace(".", "/")
    if wanted in square:
        return [wanted]
    inside = [key for key in square if key.endswith(f"/{wanted}")]
    return inside or [key for key in square if f"/{key}".lower().endswith(f"/{wanted}".lower())]


def _variables(path: str, stack: ExitStack) -> dict[str, Any]:
    """A `Column` or a sparse matrix for each variable, and for each field as `struct/field`."""
    file = stack.enter_context(open_input(path))
    if re.fullmatch(rb"# Created by Octave.*|[-+.,\deE\s]+", file.read(128), re.DOTALL):
        raise InputError(f"{shown(path)} was saved as text; save it again with `save -v7`")
    file.seek(0)
    if scipy.io.matlab.matfile_version(file)[0] == 2:
        found = dict(_version_7(stack.enter_context(h5py.File(file, "r")), path))
    else:
        found = dict(_version_5(file, path))
    # An empty array is MATLAB's way to say that a value is not given.
    kept = {key: v for key, v in found.items() if v is not None and 0 not in v.shape}
    if passed := [key for key in found if key not in kept]:
        log.info(f"{shown(path)}: passed over {', '.join(passed[:20])}: empty, or not numbers")
    for key, value in kept.items():
        if not isinstance(value, Column):
            limits.MATRIX_ROWS.check(max(value.shape), f"{shown(path)}: {key}")
            # Conversion trusts the indices, and a wrong one would corrupt memory.
            if value.format == "csc":
                value.check_format(full_check=True)
    return kept


def _dense(matrix: Any) -> Column:
    by_rows = cache(matrix.tocsr)
    return Column(matrix.shape, lambda start, stop: by_rows()[start:stop].toarray())


def _version_5(file: IO[bytes], path: str) -> Iterator[tuple[str, Any]]:
    listing = scipy.io.whosmat(file)
    count = sum(math.prod(shape) for _, shape, kind in listing if kind in ("double", "single"))
    memory.require(8 * count, f"{shown(path)}, which can only be read whole,")
    content = scipy.io.loadmat(file)
    for key, _, kind in listing:
        if not key.startswith("__"):
            yield from _unpacked(key, content[key], kind)


def _unpacked(key: str, value: Any, kind: str = "") -> Iterator[tuple[str, Any]]:
    if scipy.sparse.issparse(value):
        yield key, value
    elif type(value) is not np.ndarray:  # an object, such as a table or a function
        yield key, None
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _unpacked(f"{key}/{field}", value[field].item())
    elif kind == "cell" and all(cell.dtype.kind == "U" and cell.size <= 1 for cell in value.flat):
        yield key, in_memory(np.array(["".join(cell) for cell in value.flat], dtype=str))
    elif value.dtype.kind in "iu" and kind in ("logical", "double", "single"):
        # MATLAB stores whole numbers in the smallest type that they fit.
        yield key, in_memory(value.astype(bool if kind == "logical" else kind))
    else:
        wanted = "biufcU" if kind else "biufc"
        yield key, in_memory(value) if value.dtype.kind in wanted else None


def _version_7(file: h5py.File, path: str) -> Iterator[tuple[str, Any]]:
    for key, dataset in hdf5.datasets(file, path).items():
        group = dataset.parent
        if key.startswith("#"):
            continue
        if "MATLAB_sparse" in group.attrs:
            if key.endswith("/jc"):
                yield key.removesuffix("/jc"), _sparse(group, f"{shown(path)}: {key[:-3]}")
        # An empty array stores its shape as its values, and an object stores references.
        elif dataset.attrs.get("MATLAB_empty") or not _NUMERIC.fullmatch(_class(dataset)):
            yield key, None
        else:
            yield key, _reversed(dataset, f"{shown(path)}: {key}")


def _class(item: h5py.HLObject) -> str:
    return cf.text(item.attrs.get("MATLAB_class", "double"))


def _numbers(array: np.ndarray) -> np.ndarray:
    return array["real"] + 1j * array["imag"] if array.dtype.names else array


def _sparse(group: h5py.Group, name: str) -> Any:
    shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
    memory.require(32 * sum(part.size for part in group.values()), name)
    if "data" not in group:  # a matrix of zeros
        return scipy.sparse.csc_array(shape)
    parts = _numbers(group["data"][()]), group["ir"][()], group["jc"][()]
    return scipy.sparse.csc_array(parts, shape=shape)


def _reversed(dataset: h5py.Dataset, name: str) -> Column:
    def rows(start: int, stop: int) -> np.ndarray:
        index = (..., slice(start, stop)) if dataset.shape else ()
        array = _numbers(hdf5.values(dataset, name, index)).T
        return array.astype(bool) if _class(dataset) == "logical" else array

    return Column(dataset.shape[::-1], rows)


@contextmanager
def writer(path: str) -> Iterator[Callable[[NamedArrays], None]]:
    sizes: dict[str, int] = {}

    def save(arrays: NamedArrays) -> None:
        # Text goes into cells, because a character matrix pads it with spaces.
        cells = {key: a.astype(object) if a.dtype.kind == "U" else a for key, a in arrays.items()}
        scipy.io.savemat(path, cells, appendmat=False, oned_as="column")

    def checked_append(block: NamedArrays) -> None:
        for key, array in block.items():
            sizes[key] = sizes.get(key, 0) + array.nbytes
            if not re.fullmatch(r"[A-Za-z]\w*", key, re.ASCII):
                raise InputError(f"{key!r} is not a MATLAB name; use .h5 or .npz")
            if sizes[key] >= _LARGEST:
                raise InputError(f"{key} is over the 2 GB that a variable may take; use .h5")
        append(block)

    with collected(save) as append:
        yield checked_append
