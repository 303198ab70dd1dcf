"""Names for unfinished work. Each is a hash of all that the work depends on, so none is stale."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_WORK_NAME = re.compile(r"[\w-]+-[0-9a-f]{16}(\.\w+)?")


def fingerprint(*parts: Any) -> str:
    """Return 16 hexadecimal digits that differ if any of `parts` does, in any process.

    Arrays, tensors and bytes count by their content, and mappings, lists, tuples and iterators by
    their items. Anything else counts by its `repr`, which must therefore show all of it.
    """
    digest = hashlib.sha256()
    for piece in _pieces(parts):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()[:16]


def work_name(kind: str, *parts: Any) -> str:
    """Name a file or folder of work, such as `router-1f0c…`, that `parts` and our code decide."""
    return f"{kind}-{fingerprint(own_code(), parts)}"


def is_work_name(name: str) -> bool:
    """Whether `work_name` gave this name, which may have an extension."""
    return _WORK_NAME.fullmatch(name) is not None


@cache
def own_code() -> str:
    """The fingerprint of distmono's source, since another version may do the work otherwise."""
    sources = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
    return fingerprint(source.read_bytes() for source in sources)


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if hasattr(value, "detach"):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype == object:
        yield from _pieces(value.tolist())  # Its own bytes are addresses.
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype.str} {value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, bytes):
        yield b"bytes"
        yield value
    elif isinstance(value, Mapping):
        yield from _pieces([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple | Iterator):
        yield b"["
        for item in value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield repr(value).encode()
