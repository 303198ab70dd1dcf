"""One matrix or one array from a file, or a system's matrices and right-hand sides together.

Wherever a file holds several, `model.mat:K` names one.
"""

import gzip
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files import tables
from distmono.files.datasets import Arrays, extension, open_arrays
from distmono.files.excerpts import Excerpt
from distmono.files.formats import in_memory
from distmono.files.formats.headings import ColumnTable
from distmono.files.storage import about, exists, is_folder, open_input, parsing, shown

_NAMED = re.compile(r"((?:[a-z][a-z0-9+.-]+://[^/]*)?+[^?]*\.[A-Za-z]\w*):([^?]+)(\?.*)?")
_DENSE_VALUES = 1 << 22
_USUAL_NAMES = {"f": ("b", "f", "rhs")}


def split_name(source: str) -> tuple[str, str | None]:
    """Split `model.mat:K` into the file and the name, unless a file is called just that."""
    found = _NAMED.fullmatch(source)
    if not found or exists(source):
        return source, None
    return found[1] + (found[3] or ""), found[2]


def read_matrix(source: str) -> Any:
    """Return a file's one matrix, or the named one, as a SciPy CSR array."""
    return read_system([source], None)[0][0]


def read_system(matrices: Sequence[Any], f: Any) -> tuple[list[Any], Any]:
    """Replace each file's name by its CSR matrix or, for `f`, by its right-hand sides.

    What is not a string is returned as it is. The files are read together because Abaqus's label
    their unknowns, and must be numbered alike.
    """
    import scipy.sparse

    from distmono.files.formats import abaqus

    sources = [*matrices, f]
    found = [_matrix(one) if isinstance(one, str) else one for one in matrices]
    found.append(_array(Excerpt(f), "f") if isinstance(f, str) else f)
    labelled = {i: one for i, one in enumerate(found) if isinstance(one, abaqus.Triplets)}
    if labelled:
        sizes = [one.shape[0] for one in found[:-1] if getattr(one, "shape", ())]
        with about(sources[max(labelled)]):
            unknowns = abaqus.unknowns(list(labelled.values()), max(sizes, default=0))
        for i, entries in labelled.items():
            with about(sources[i]):
                found[i] = entries.numbered(unknowns)
    for i, source in enumerate(matrices):
        if isinstance(source, str):
            found[i] = scipy.sparse.csr_array(found[i])
    return found[:-1], found[-1]


def read_array(source: str | Excerpt, role: str, name: str | None = None) -> np.ndarray:
    """Return the named array; or else the one that is called `role`, or the file's only one.

    The name is `name`, or the one in `model.mat:Q`. A table's columns, without its labels and
    text, count as one array. A sparse array is made dense.
    """
    found = _array(source if isinstance(source, Excerpt) else Excerpt(source), role, name)
    return _sized(found, str(source))


def read_sparse(source: str, role: str) -> Any:
    """Read as `read_array` does, but never hold a large sparse matrix in dense form.

    The result is a SciPy array, or a NumPy array if the file has a dense one.
    """
    return _sized(_array(Excerpt(source), role, keep_sparse=True), source)


def _sized(found: Any, source: str) -> Any:
    if not hasattr(found, "shape"):
        raise InputError(
            f"{shown(source)} is in Abaqus's format, which has no sizes and so serves only "
            "for a matrix or, beside one, a load"
        )
    return found


def _matrix(source: str) -> Any:
    from distmono.files.formats import matlab

    path, name = split_name(source)
    if extension(path) == ".mat":
        with parsing(path, matlab.KIND), about(path):
            return matlab.matrix(path, name)
    if name is not None:
        dense = read_array(source, name)
        if dense.ndim != 2 or len(dense) != len(dense.T) or dense.dtype.kind not in "biufc":
            raise InputError(f"{shown(source)} is no square matrix: {dense.dtype}, {dense.shape}")
        return dense
    if extension(path) == ".npz":
        return _scipy(path)
    if (found := _from_text(path, loads=False)) is None:
        raise InputError(
            f"cannot read a matrix from {shown(path)}; use .mat, .npz, or text in the format of "
            "Matrix Market (.mtx), Abaqus (.mtx) or Harwell-Boeing, or name an array, as in m.h5:K"
        )
    return found


def _array(excerpt: Excerpt, role: str, name: str | None = None, keep_sparse: bool = False) -> Any:
    path, name = (excerpt.path, name) if name else split_name(excerpt.path)
    excerpt = replace(excerpt, path=path)
    found = None if name or is_folder(path) else _from_text(path, loads=True)
    if found is None:
        if (table := tables.read_table(path)) is not None:
            with about(path):
                return _from_table(table, excerpt, name, role)
        with open_arrays(excerpt) as data:
            keys = [*data.shapes, *data.unreadable]
            if name or not {"format", "shape", "data"} <= set(keys):  # as save_npz writes
                key = name or _usual_key(keys, path, role)
                return _in_sparse_rows(data, key) if keep_sparse else data.read(key)
        found = _scipy(path)
    if hasattr(found, "toarray") and not keep_sparse:
        memory.require(8 * math.prod(found.shape), f"{shown(path)}, as an array of {found.shape},")
        found = found.toarray()
    return _cut(found, excerpt) if isinstance(found, np.ndarray) else found


def _in_sparse_rows(data: Arrays, key: str) -> Any:
    """Read an array, and if it is a large matrix drop its zeros a few rows at a time."""
    import scipy.sparse

    holds_numbers = data.read(key, slice(0)).dtype.kind in "biufc"
    shape = data.shapes[key]
    if not holds_numbers or len(shape) != 2 or math.prod(shape) <= _DENSE_VALUES:
        return data.read(key)
    step = max(1, _DENSE_VALUES // shape[1])
    blocks = (data.read(key, slice(at, at + step)) for at in range(0, shape[0], step))
    return scipy.sparse.vstack([scipy.sparse.csr_array(1.0 * block) for block in blocks], "csr")


def _usual_key(keys: list[str], path: str, role: str) -> str:
    usual = [k for k in keys if k.rpartition("/")[2].lower() in _USUAL_NAMES.get(role, (role,))]
    if len(keys) != 1 and len(usual) != 1:
        raise InputError(
            f"{shown(path)} holds {', '.join(keys)}; say which is {role}, as in "
            f"{shown(path)}:{(usual or keys)[-1]}"
        )
    return (usual or keys)[0]


def _from_table(table: ColumnTable, excerpt: Excerpt, name: str | None, role: str) -> np.ndarray:
    if excerpt != Excerpt(excerpt.path, excerpt.samples):
        raise InputError("it is a table; leave out --shape, --stride and --time")
    names = [name] if name else _USUAL_NAMES.get(role, (role,))
    fitting = [places for one in names if (places := tables.named(table, one))]
    if name and not fitting:
        raise InputError(f"it has no numbers under {name!r}, only {', '.join(table.headings[:20])}")
    if role == "f" and len(fitting) != 1:
        places = tables.side_by_side(table, excerpt.path)
        keys = [key for key, own in table.arrays().items() if own[0] in places]
        places = table.arrays()[_usual_key(keys, excerpt.path, role)]
    elif fitting:
        places = fitting[0]
    else:
        places = tables.side_by_side(table, excerpt.path)
    if role != "weights":  # A row's position says which unknown or weight it belongs to.
        tables.refuse_shuffled_rows(table)
    return _cut(table.numbers(table.in_order(sorted(places))), excerpt)


def _cut(array: np.ndarray, excerpt: Excerpt) -> np.ndarray:
    column = excerpt.cut({"array": in_memory(array)})["array"]
    return np.ascontiguousarray(column.rows(0, column.shape[0]))


def _from_text(path: str, loads: bool) -> Any:
    """Read a matrix in one of the text formats, or with `loads` an array. Else return None.

    The first lines decide: Abaqus shares .mtx with Matrix Market, and ANSYS takes any extension.
    """
    from distmono.files.formats import abaqus, harwell_boeing, market

    with _text(path) as text, parsing(path, "a text file"):
        start = [text.readline(market.LONGEST_LINE) for _ in range(4)]
    first = next((line.strip() for line in start if line.strip()), "")
    is_mtx = bool(re.search(r"\.mtx(\.gz)?(\?|$)", path, re.IGNORECASE))
    with _text(path) as text, about(path):
        if harwell_boeing.is_start(start):
            with parsing(path, harwell_boeing.KIND):
                return harwell_boeing.read(text, loads)
        if is_mtx and abaqus.is_start(first):
            with parsing(path, abaqus.KIND):
                entries = abaqus.read(text)
            if (len(entries.labels) == 1) != loads:
                raise InputError(
                    f"it is a {'matrix, not a load' if loads else 'load, not a matrix'}"
                )
            return entries
        if is_mtx or first.lower().startswith("%%matrixmarket"):
            with parsing(path, market.KIND):
                return market.matrix(text)
    return None


@contextmanager
def _text(path: str) -> Iterator[IO[str]]:
    with open_input(path) as file:
        source: Any = gzip.GzipFile(fileobj=file) if extension(path) == ".gz" else file
        yield io.TextIOWrapper(source, "utf-8-sig", "replace")


def _scipy(path: str) -> Any:
    import scipy.sparse

    with parsing(path, "a SciPy sparse matrix"), about(path):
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
    return matrix
