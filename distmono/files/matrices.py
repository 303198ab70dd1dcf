"""Sparse matrices from Matrix Market, SciPy and MATLAB files."""

import io
from typing import Any

from distmono.core.errors import InputError
from distmono.files.datasets import extension
from distmono.files.storage import parsing, read_bytes, shown


def read_matrix(path: str) -> Any:
    """Return the file's one matrix as a SciPy CSR array."""
    import scipy.io
    import scipy.sparse

    from distmono.files.formats import matlab

    # The Matrix Market parser reads past the end of a last line that has no line break.
    readers = {
        ".mtx": ("a Matrix Market file", lambda data: scipy.io.mmread(io.BytesIO(data + b"\n"))),
        ".npz": ("a SciPy sparse matrix", lambda data: scipy.sparse.load_npz(io.BytesIO(data))),
        ".mat": (matlab.KIND, lambda data: matlab.only_matrix(path, io.BytesIO(data))),
    }
    if extension(path) not in readers:
        raise InputError(f"cannot read a matrix from {shown(path)}; use {', '.join(readers)}")
    kind, read = readers[extension(path)]
    with parsing(path, kind):
        matrix = read(read_bytes(path))
        # Conversion trusts the indices, and a wrong one would corrupt memory.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        return scipy.sparse.csr_array(matrix)
