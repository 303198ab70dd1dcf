"""Named arrays as the body of an HTTP request or answer: JSON, Arrow IPC or npz."""

import io
import math
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from distmono.core.errors import InputError
from distmono.files.formats import NamedArrays, npy, npz, parquet
from distmono.files.storage import parsing

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"
NPZ = "application/x-npz"
TYPES = (JSON, ARROW, NPZ)

_MOST_FIELDS = 32


class TooLarge(InputError):
    """The input is well formed, but over a limit."""


def encode(arrays: Mapping[str, Any], content_type: str) -> bytes:
    block = {name: np.asarray(value) for name, value in arrays.items()}
    if content_type == JSON:
        return to_json({name: _listed(a) for name, a in block.items()}, inf_nan_mode="null")
    output = io.BytesIO()
    if content_type == NPZ:
        npz.save(output, block)
    else:
        table = parquet.to_table({name: array for name, array in block.items() if array.ndim})
        numbers = {name: to_json(_listed(a)) for name, a in block.items() if not a.ndim}
        table = table.replace_schema_metadata({f"distmono.{k}": v for k, v in numbers.items()})
        with pa.ipc.new_stream(output, table.schema) as stream:
            stream.write_table(table)
    return output.getvalue()


def decode(body: bytes, content_type: str, most_bytes: float = math.inf) -> NamedArrays:
    """Return the arrays in a body. An npz or Arrow body may unpack to at most `most_bytes`."""
    with parsing("the body", content_type):
        if content_type == JSON:
            return _from_json(body)
        return (_from_npz if content_type == NPZ else _from_arrow)(body, most_bytes)


def _check_size(fields: int, size: int, most_bytes: float) -> None:
    if fields > _MOST_FIELDS:
        raise InputError(f"the body has {fields} fields; the limit is {_MOST_FIELDS}")
    if size > most_bytes:
        raise TooLarge(f"the body unpacks to {size} bytes; the limit is {most_bytes}")


def _listed(array: np.ndarray) -> Any:
    if array.dtype.kind == "c":
        return {"real": array.real.tolist(), "imag": array.imag.tolist()}
    return array.tolist()


def _unlisted(value: Any, name: str) -> np.ndarray:
    if isinstance(value, dict) and set(value) == {"real", "imag"}:
        real, imag = _unlisted(value["real"], name), _unlisted(value["imag"], name)
        if real.shape != imag.shape:
            raise InputError(f"{name} has real and imaginary parts of different shapes")
        return real + 1j * imag
    try:
        # JSON has no NaN, so `fixed` marks its free points with null.
        # Objects first: NumPy would widen every number to the longest text among them.
        items = np.array(value, dtype=object)
        kinds = set(map(type, items.ravel()))
        if kinds <= ({bool, int, float, type(None)} if name == "fixed" else {bool, int, float}):
            return items.astype(bool if kinds == {bool} else float)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{name} is not a rectangular array of numbers")


def _from_json(body: bytes) -> NamedArrays:
    fields = from_json(body)
    if not isinstance(fields, dict):
        raise InputError('the body must be a JSON object, such as {"x": [...]}')
    _check_size(len(fields), 0, 0)
    return {name: _unlisted(value, name) for name, value in fields.items()}


def _from_npz(body: bytes, most_bytes: float) -> NamedArrays:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(body)) as archive:
        members = archive.infolist()
        _check_size(len(members), sum(member.file_size for member in members), most_bytes)
        for member in members:
            name = member.filename.removesuffix(".npy")
            # zipfile unpacks the other methods without regard to the size that was declared.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{name} is compressed in a way that NumPy does not use")
            with archive.open(member) as file:
                column = npy.column(file, member.file_size, name)
                arrays[name] = column.rows(0, column.shape[0] if column.shape else 1)
    return arrays


def _from_arrow(body: bytes, most_bytes: float) -> NamedArrays:
    for message in pa.ipc.MessageReader.open_stream(body):
        if message.type != "schema" and (message.type != "record batch" or _packed(message)):
            raise InputError("send Arrow without compression or dictionaries")
    table = pa.ipc.open_stream(body).read_all()
    table.validate(full=True)
    _check_size(table.num_columns, table.nbytes, most_bytes)
    arrays = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if not _is_plain(field.type):
            raise InputError(f"{field.name} must hold numbers, not {field.type}")
        values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_string(field.type):
            _check_size(0, len(values) * max(map(len, values.to_pylist()), default=0), most_bytes)
        arrays[field.name] = parquet.to_array(values, field, field.name)
    for key, value in (table.schema.metadata or {}).items():
        if key.startswith(b"distmono."):
            name = key.decode().removeprefix("distmono.")
            arrays[name] = _unlisted(from_json(value), name)
    return arrays


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_string(kind):
        return True
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _packed(message: pa.ipc.Message) -> bool:
    """Whether a record batch is compressed. pyarrow tells only by unpacking it, to any size."""
    flatbuffer = message.metadata.to_pybytes()

    def number(layout: str, position: int) -> int:
        return struct.unpack_from(layout, flatbuffer, position)[0]

    def field(table: int, index: int) -> int:
        slots = table - number("<i", table)
        return number("<H", slots + 4 + 2 * index) if 4 + 2 * index < number("<H", slots) else 0

    # Message.header is field 2, and RecordBatch.compression is field 3.
    header = number("<I", 0) + field(number("<I", 0), 2)
    return field(header + number("<I", header), 3) != 0
