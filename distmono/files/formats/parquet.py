"""Parquet, one sample a row, in one file or in a folder of parts taken in order of name.

A field is written as Arrow's fixed-shape tensor; lists of equal length are read too. Parquet has
no complex numbers, so they get a last axis of two and a mark in the column's metadata.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, NamedArrays
from distmono.files.formats.headings import ColumnTable, is_note
from distmono.files.storage import is_folder, join, listdir, open_input, parsing, shown

KIND = "a Parquet file"
_GROUP_BYTES = 32 << 20
_COMPLEX = {b"distmono": b"complex"}


class _Group(NamedTuple):
    path: str
    number: int
    start: int
    stop: int


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    fields, groups = _contents(path)
    return {field.name: _column(groups, field) for field in fields}


def table(path: str) -> ColumnTable | None:
    """The file's columns, or None if some hold fields and not single values.

    Anything but numbers is given as text. The index that pandas stores is left out.
    """
    fields, groups = _contents(path)
    if not fields or any(_is_nested(field.type) for field in fields):
        return None
    index = (fields.pandas_metadata or {}).get("index_columns", [])
    kept, rows = [field for field in fields if field.name not in index], groups[-1].stop
    memory.require(24 * rows * len(kept), f"reading {shown(path)}")
    columns = []
    for field in kept:
        if _is_numeric(field.type) or (pa.types.is_null(field.type) and not is_note(field.name)):
            columns.append(_column(groups, field).rows(0, rows))
        else:
            cells = [cell for group in groups for cell in _values(group, field).to_pylist()]
            texts = ["" if cell is None else str(cell) for cell in cells]
            memory.require(4 * rows * max(map(len, texts)), f"{shown(path)}: {field.name}")
            columns.append(np.array(texts))
    return ColumnTable([field.name for field in kept], columns)


def _contents(path: str) -> tuple[pa.Schema, list[_Group]]:
    """The columns, of which a file without rows has none, and the groups of rows."""
    groups: list[_Group] = []
    schema, total = None, 0
    for part in _parts(path):
        with open_input(part) as file, parsing(part, KIND):
            footer = pq.ParquetFile(file)
            schema = schema or footer.schema_arrow
            if not schema.equals(footer.schema_arrow):
                raise InputError(f"{shown(part)} has other columns than the parts before it")
            for number in range(footer.num_row_groups):
                if count := footer.metadata.row_group(number).num_rows:
                    groups.append(_Group(part, number, total, total + count))
                    total += count
    return (schema if groups else pa.schema([])), groups


def _parts(path: str) -> list[str]:
    if not is_folder(path):
        return [path]
    names = [name for name in listdir(path) if name.lower().endswith(".parquet")]
    if not names:
        raise InputError(f"{shown(path)} is a folder with no .parquet files in it")
    # part-2 comes before part-10.
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [join(path, name) for name in names]


def _column(groups: list[_Group], field: pa.Field) -> Column:
    # Consecutive slices mostly fall in the group that was read last.
    latest: dict[_Group, np.ndarray] = {}

    def load(group: _Group) -> np.ndarray:
        if group not in latest:
            latest.clear()
            name = f"{shown(group.path)}: {field.name}"
            with parsing(group.path, KIND):
                latest[group] = to_array(_values(group, field), field, name)
        return latest[group]

    def rows(start: int, stop: int) -> np.ndarray:
        touched = [g for g in groups if g.start < stop and start < g.stop] or groups[:1]
        return np.concatenate([load(g)[max(start - g.start, 0) : stop - g.start] for g in touched])

    if isinstance(field.type, pa.FixedShapeTensorType) and not field.type.permutation:
        sample = tuple(field.type.shape[: -1 if _is_complex(field) else None])
    else:
        sample = load(groups[0]).shape[1:] if _is_nested(field.type) else ()
    return Column((groups[-1].stop, *sample), rows)


def _values(group: _Group, field: pa.Field) -> pa.Array:
    with open_input(group.path) as file, parsing(group.path, KIND):
        reader = pq.ParquetFile(file, page_checksum_verification=True)
        read = reader.read_row_group(group.number, [field.name], use_threads=False)
        return read[field.name].combine_chunks()


def _is_numeric(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


def _is_complex(field: pa.Field) -> bool:
    return _COMPLEX.items() <= (field.metadata or {}).items()


def _is_nested(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists | pa.BaseExtensionType)


def to_array(values: pa.Array, field: pa.Field, name: str) -> np.ndarray:
    """An Arrow column as an array with one sample a row."""
    shape, order = [len(values)], None
    while _is_nested(values.type) and not values.null_count:
        if isinstance(values.type, pa.FixedShapeTensorType):
            shape += values.type.shape
            order = values.type.permutation
            if not values.storage.null_count:
                values = values.storage.flatten()
                continue
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
            continue
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            raise InputError(f"{name} has lists of different lengths")
        shape.append(lengths[0] if lengths else 0)
        values = values.flatten()
    if values.null_count:
        raise InputError(f"{name} has missing values; fill them in, or delete their rows")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if order:
        array = array.transpose(0, *(axis + 1 for axis in order))
    if _is_complex(field):
        return np.ascontiguousarray(array).view(np.result_type(array, np.complex64))[..., 0]
    is_text = array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat)
    return array.astype(str) if is_text else array


def to_table(block: NamedArrays) -> pa.Table:
    """Arrays as the columns of an Arrow table."""
    has_rows = all(array.ndim and math.prod(array.shape[1:]) for array in block.values())
    if not has_rows or len({len(array) for array in block.values()}) != 1:
        shapes = ", ".join(f"{key} {array.shape}" for key, array in block.items())
        raise InputError(f"a table needs one row a sample in every array, not {shapes}; use .npz")
    fields, columns = [], []
    for key, array in block.items():
        metadata = _COMPLEX if array.dtype.kind == "c" else None
        if metadata:
            array = np.stack([array.real, array.imag], axis=-1)
        values = pa.array(array.ravel())
        if array.ndim > 1:
            values = pa.ExtensionArray.from_storage(
                pa.fixed_shape_tensor(values.type, array.shape[1:]),
                pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:])),
            )
        fields.append(pa.field(key, values.type, metadata=metadata))
        columns.append(values)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


@contextmanager
def writer(path: str) -> Iterator[Callable[[NamedArrays], None]]:
    # Floating-point fields neither repeat nor compress, and trying costs most of the time.
    start = partial(pq.ParquetWriter, use_dictionary=False, write_page_checksum=True)
    output = None

    def append(block: NamedArrays) -> None:
        nonlocal output
        table = to_table(block)
        output = output or stack.enter_context(start(path, table.schema, compression="none"))
        output.write_table(table, max(1, _GROUP_BYTES * len(table) // max(1, table.nbytes)))

    with ExitStack() as stack:
        yield append
