"""The checks of a family's matrices and arrays, each given in memory or as the name of a file."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from distmono import backends, files
from distmono.core.arrays import as_double, as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.linalg import Sparse

MOST_OUTPUTS = 4096


def checked_terms(
    matrices: Sequence[Any], f: Any
) -> tuple[list[scipy.sparse.csr_array], np.ndarray]:
    """Return a family's matrices and its right-hand side, each given in memory or as a file."""
    matrices, f = [_plain(one) for one in matrices], _plain(f)
    found, loads = files.read_system(matrices, f)
    terms = [
        _canonical(matrix, given if isinstance(given, str) else f"matrix {number}")
        for number, (matrix, given) in enumerate(zip(found, matrices, strict=True))
    ]
    if isinstance(f, str):
        return terms, _from_file(loads, f, "f")
    return terms, checked_array(f, "f")


def checked_matrix(given: Any, number: int) -> scipy.sparse.csr_array:
    """Return a matrix, or the one in a named file, as a copy in canonical CSR form.

    `number` identifies it in messages.
    """
    given = _plain(given)
    if isinstance(given, str):
        return _canonical(files.read_matrix(given), given)
    return _canonical(given, f"matrix {number}")


def checked_array(given: Any, name: str) -> np.ndarray:
    """Return an array, or the one in a named file, as a copy in double precision."""
    given = _plain(given)
    if isinstance(given, str):
        return _from_file(files.read_array(given, name), given, name)
    return as_numpy(as_double(given, name)).copy()


def checked_outputs(given: Any, n: int) -> scipy.sparse.csr_array:
    """Return outputs, (k, n), given in memory or as a file, as a copy in canonical CSR form."""
    given = _plain(given)
    if isinstance(given, str):
        found = files.read_sparse(given, "outputs")
        # A table has a column for each output, and MATLAB's users often store them so too.
        is_transposed = found.ndim == 2 and found.shape[0] == n != found.shape[1]
        with files.about(given):
            return checked_outputs(found.T if is_transposed else found, n)
    if scipy.sparse.issparse(given):
        matrix = scipy.sparse.csr_array(given.reshape(1, -1) if given.ndim == 1 else given)
        if matrix.nnz:
            matrix = matrix.astype(as_numpy(as_double(matrix.data, "outputs")).dtype)
    else:
        values = np.atleast_2d(checked_array(given, "outputs"))
        if values.ndim > 2:
            raise InputError(f"outputs has shape {values.shape}, but must be (k, {n})")
        matrix = scipy.sparse.csr_array(values)
    if matrix.shape == (n, 1):
        matrix = matrix.T.tocsr()
    if matrix.shape[1] != n or not 0 < matrix.shape[0] <= MOST_OUTPUTS:
        raise InputError(
            f"outputs has shape {matrix.shape}, but must be (k, {n}): a row for each of up to "
            f"{MOST_OUTPUTS:,} outputs"
        )
    if not matrix.count_nonzero():
        raise InputError("outputs holds only zeros")
    matrix.sum_duplicates()
    indices = (index.astype(np.int64) for index in (matrix.indices, matrix.indptr))
    return scipy.sparse.csr_array((matrix.data, *indices), matrix.shape)


def _plain(given: Any) -> Any:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def _canonical(matrix: Any, name: str) -> scipy.sparse.csr_array:
    with files.about(name):
        return Sparse.of(matrix, CPU, backends.for_device(CPU)).to_scipy()


def _from_file(values: np.ndarray, path: str, name: str) -> np.ndarray:
    # MATLAB and Matrix Market have no vectors, so a file's one column is a load with no weight.
    if name == "f" and values.shape[1:] == (1,):
        values = values[:, 0]
    with files.about(path):
        return checked_array(values, name)
