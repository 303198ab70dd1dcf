"""Sparse matrices from Matrix Market, SciPy and MATLAB files, and their right-hand sides."""

import gzip
import math
from typing import Any

import numpy as np

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.datasets import extension, open_arrays
from distmono.files.formats import stem
from distmono.files.storage import about, name_of, open_input, parsing, shown


def read_matrix(path: str) -> Any:
    """Return the file's one matrix as a SciPy CSR array."""
    found = read_matrices(path)
    if len(found) != 1:
        names = f" ({', '.join(found)})" if found else ""
        raise InputError(f"{shown(path)} must hold one square matrix, not {len(found)}{names}")
    return found.popitem()[1]


def read_matrices(path: str) -> dict[str, Any]:
    """Return the file's matrices by name, as SciPy CSR arrays. Only MATLAB's hold several."""
    import scipy.sparse

    from distmono.files.formats import market, matlab

    readers = {
        ".mtx": (market.KIND, _market),
        ".mtx.gz": (market.KIND, _market),
        ".npz": ("a SciPy sparse matrix", _scipy),
        ".mat": (matlab.KIND, matlab.matrices),
    }
    if _suffix(path) not in readers:
        raise InputError(f"cannot read a matrix from {shown(path)}; use {', '.join(readers)}")
    kind, read = readers[_suffix(path)]
    with parsing(path, kind), about(path):
        return {key: scipy.sparse.csr_array(matrix) for key, matrix in read(path).items()}


def read_right_hand_sides(path: str) -> np.ndarray:
    """Return a file's one array, or else its `b`, `f` or `rhs`. A sparse one is made dense."""
    if not _suffix(path).startswith(".mtx"):
        with open_arrays(path) as data:
            keys = list(data.shapes)
            if not {"format", "shape", "data"} <= set(keys):  # what scipy.sparse.save_npz writes
                usual = [key for key in keys if key.rpartition("/")[2].lower() in ("b", "f", "rhs")]
                if len(keys) != 1 and len(usual) != 1:
                    raise InputError(
                        f"{shown(path)} holds {', '.join(keys)}; name the right-hand sides b"
                    )
                return data.read((usual or keys)[0])
    sparse = read_matrix(path)
    memory.require(8 * math.prod(sparse.shape), f"{shown(path)}, as an array of {sparse.shape},")
    return sparse.toarray()


def _suffix(path: str) -> str:
    return ".mtx.gz" if name_of(path).lower().endswith(".mtx.gz") else extension(path)


def _market(path: str) -> dict[str, Any]:
    from distmono.files.formats import market

    with open_input(path) as file:
        source: Any = gzip.GzipFile(fileobj=file) if extension(path) == ".gz" else file
        return {stem(path).removesuffix(".mtx"): market.matrix(source, shown(path))}


def _scipy(path: str) -> dict[str, Any]:
    import scipy.sparse

    with open_arrays(path) as data:
        if "format" not in data.shapes:
            raise InputError("it holds no sparse matrix; save one with scipy.sparse.save_npz")
        rows = int(data.read("shape").max())
        limits.MATRIX_ROWS.check(rows, "the matrix")
        memory.require(16 * (rows + sum(map(math.prod, data.shapes.values()))), "the matrix")
    with open_input(path) as file:
        matrix = scipy.sparse.load_npz(file)
    # Conversion trusts the indices, and a wrong one would corrupt memory.
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return {stem(path): matrix}
