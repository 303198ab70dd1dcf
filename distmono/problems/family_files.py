"""Reading of a family's matrices and arrays, each given in memory or as the name of a file."""

import os
from typing import Any

import numpy as np
import scipy.sparse

from distmono import backends, files
from distmono.core.arrays import as_double, as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.linalg import Sparse


def checked_matrix(given: Any, number: int) -> scipy.sparse.csr_array:
    """Return a matrix, or the one in a named file, as a copy in canonical CSR form.

    A name such as "plate.mat:K1" picks one matrix of several. `number` identifies it in messages.
    """
    name, matrix = f"matrix {number}", given
    if isinstance(given, str | os.PathLike):
        path, mark, key = (name := os.fspath(given)).rpartition(".mat:")
        if not mark:
            matrix = files.read_matrix(name)
        elif (matrix := (found := files.read_matrices(f"{path}.mat")).get(key)) is None:
            raise InputError(f"{path}.mat has no matrix {key!r}, only {', '.join(found)}")
    with files.about(name):
        return Sparse.of(matrix, CPU, backends.for_device(CPU)).to_scipy()


def checked_array(given: Any, name: str) -> np.ndarray:
    """Return an array, or the one in a named file, as a copy in double precision."""
    if not isinstance(given, str | os.PathLike):
        return as_numpy(as_double(given, name)).copy()
    if name == "f":
        values = files.read_right_hand_sides(os.fspath(given))
    else:
        with files.open_arrays(os.fspath(given)) as data:
            values = table(data, os.fspath(given), name)
    with files.about(os.fspath(given)):
        return checked_array(values, name)


def table(data: files.Arrays, path: str, name: str) -> np.ndarray:
    """Read the array `name` of an open file, or else its only array, or else all its columns.

    The columns are those of a text table, in the file's order.
    """
    keys = [key for key in data.shapes if len(data.shapes) == 1 or key.lower() == name]
    if len(keys) == 1:
        return data.read(keys[0])
    if (columns := data.side_by_side()) is not None:
        return columns
    held = ", ".join(data.shapes)
    raise InputError(f"{files.storage.shown(path)} holds {held}; name the array {name}")
