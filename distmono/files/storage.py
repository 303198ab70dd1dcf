"""Paths and bytes, on the local disk or at a URI."""

import ctypes
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from distmono.core.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_URI = re.compile(r"[a-z][a-z0-9+.-]+://")


def each(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` on threads, to overlap the round trips to an object store."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, items))


def is_local(path: str) -> bool:
    return not _URI.match(path) or path.startswith("file://")


def absolute(path: str) -> str:
    """Make a local path absolute, for processes in other folders. A remote URI is unchanged."""
    if path.startswith("file://"):
        return unquote(urlsplit(path).path)
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def join(folder: str, *names: str) -> str:
    if not _URI.match(folder):
        return os.path.join(folder, *names)
    base, mark, query = folder.partition("?")
    return posixpath.join(base, *map(quote, names)) + mark + query


def name_of(path: str) -> str:
    """The last part of a path."""
    return posixpath.basename(unquote(urlsplit(path).path) if _URI.match(path) else path)


def shown(path: str) -> str:
    """A path for a message, without the password that a URI may hold."""
    return re.sub(r"://[^/@]*@", "://", path)


@contextmanager
def blamed(path: str, action: str) -> Iterator[None]:
    """Turn a failure of the storage into an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"cannot {action} {shown(path)}: it does not exist") from error
    except OSError as error:
        raise InputError(f"cannot {action} {shown(path)}: {error.strerror or error}") from error


@contextmanager
def about(path: str, start: int = 0) -> Iterator[None]:
    """Add the file's name to any `InputError` from the block, and `start` if it is not zero.

    `start` is the first sample being processed, from which the message's indices count.
    """
    try:
        yield
    except InputError as error:
        name = "" if shown(path) in str(error) else f"{shown(path)}: "
        where = f" (counting from sample {start})" if start else ""
        raise InputError(f"{name}{error}{where}") from error


@contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """Turn any error of a parser into an `InputError` that names the file as damaged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise InputError(f"{shown(path)} is damaged or is not {kind}: {reason}") from error


def decoded(content: bytes) -> str:
    """Decode text by its byte-order mark, or else as UTF-8, Windows-1252 or Latin-1."""
    from bs4 import UnicodeDammit

    encodings = ["utf-8", "windows-1252", "latin-1"]
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


# A client reads these when it is made, and a program may change them later.
_ACCOUNT = ("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def _remote(uri: str) -> tuple[Any, str]:
    parts = urlsplit(uri)
    bucket = f"{parts.scheme}://{parts.netloc}/?{parts.query}".rstrip("?")
    try:
        system, root = _file_system(bucket, *map(os.environ.get, _ACCOUNT))
    except ValueError as error:
        raise InputError(f"cannot use {shown(uri)}: {shown(str(error))}") from error
    return system, root.rstrip("/") + unquote(parts.path).rstrip("/")


@cache
def _file_system(root: str, *account: str | None) -> tuple[Any, str]:
    """Return a client and its root, cached by bucket and account: making one takes requests."""
    from pyarrow import fs

    return fs.FileSystem.from_uri(root)


def _remote_kind(uri: str) -> str:
    with blamed(uri, "reach"):
        system, inner = _remote(uri)
        return system.get_file_info(inner).type.name


def exists(path: str) -> bool:
    return os.path.exists(absolute(path)) if is_local(path) else _remote_kind(path) != "NotFound"


def is_folder(path: str) -> bool:
    return os.path.isdir(absolute(path)) if is_local(path) else _remote_kind(path) == "Directory"


def listdir(folder: str) -> list[str]:
    """The sorted names in a folder, without hidden ones such as unfinished writes."""
    with blamed(folder, "list"):
        if is_local(folder):
            names = os.listdir(absolute(folder))
        else:
            from pyarrow import fs

            system, inner = _remote(folder)
            names = [info.base_name for info in system.get_file_info(fs.FileSelector(inner))]
    return sorted(name for name in names if not name.startswith("."))


def remove(path: str) -> None:
    """Delete a file, or a folder with all that it holds, if it exists."""
    if not exists(path):
        return
    with blamed(path, "remove"):
        if is_local(path):
            local = absolute(path)
            (shutil.rmtree if is_folder(local) and not os.path.islink(local) else os.remove)(local)
        else:
            system, inner = _remote(path)
            (system.delete_dir if is_folder(path) else system.delete_file)(inner)


def open_input(path: str) -> IO[bytes]:
    """Open a file for reading at any position."""
    with blamed(path, "read"):
        if is_local(path):
            return open(absolute(path), "rb")
        system, inner = _remote(path)
        return system.open_input_file(inner)


@contextmanager
def staged(path: str) -> Iterator[str]:
    """Yield a local path to write, whose file becomes `path` if the block ends without error."""
    with blamed(path, "write"), _scratch(path) as draft:
        yield draft
        if is_local(path):
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(draft, absolute(path))
        else:
            _upload(draft, path)


@contextmanager
def _scratch(path: str) -> Iterator[str]:
    """Yield an unused temporary path, and remove it after the block.

    For a local `path` it lies in the same folder, so that it can be renamed to `path`.
    """
    parent = os.path.dirname(absolute(path)) if is_local(path) else tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    draft = os.path.join(parent, f".distmono-{uuid.uuid4().hex}")
    try:
        yield draft
    finally:
        remove(draft)


def _upload(local: str, uri: str) -> None:
    system, inner = _remote(uri)
    # An object store shows an object only when its upload is complete. HDFS needs a rename.
    renames = system.type_name == "hdfs"
    draft = posixpath.join(posixpath.dirname(inner), f".{uuid.uuid4().hex}") if renames else inner
    # Closing a stream completes its upload, and so does collecting it; pyarrow cannot abort one.
    # So it goes straight into a list that is never freed unless every byte has been written.
    held: list[Any] = []
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    with open(local, "rb") as source:
        held.extend(map(system.open_output_stream, [draft], [None]))
        shutil.copyfileobj(source, held[0], 8 << 20)
    held[0].close()
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(held))
    if renames:
        system.move(draft, inner)


def read_bytes(path: str) -> bytes:
    with open_input(path) as file, blamed(path, "read"):
        return file.read()


def write_bytes(path: str, content: bytes) -> None:
    with staged(path) as draft:
        Path(draft).write_bytes(content)


def copy(source: str, target: str) -> None:
    """Copy a file, or the files under a folder."""
    if is_folder(source):
        # Manifests go last: where a folder cannot be renamed, they mark it as complete.
        names = listdir(source)
        for last in (False, True):
            chosen = [name for name in names if name.endswith(".json") == last]
            each(lambda name: copy(join(source, name), join(target, name)), chosen)
        return
    with open_input(source) as file, staged(target) as draft, open(draft, "wb") as output:
        shutil.copyfileobj(file, output, 8 << 20)


@contextmanager
def publish(folder: str) -> Iterator[str]:
    """Yield an empty local folder, which becomes `folder` if the block ends without error.

    An object store cannot rename, so there the JSON files at the top are removed first and
    written last: a reader that starts from a manifest finds the whole folder or none.
    """
    with blamed(folder, "write"), _scratch(folder) as draft:
        os.mkdir(draft)
        yield draft
        old = listdir(folder) if exists(folder) else []
        if old and not set(old) & set(listdir(draft)):
            raise InputError(f"{shown(folder)} holds other files; choose another folder")
        if is_local(folder):
            _swap(draft, absolute(folder))
        else:
            for name in sorted(old, key=lambda name: not name.endswith(".json")):
                remove(join(folder, name))
            copy(draft, folder)


def _swap(draft: str, folder: str) -> None:
    with _scratch(folder) as aside:
        try:
            if os.path.exists(folder):
                os.rename(folder, aside)
            os.rename(draft, folder)
        finally:
            if not os.path.exists(folder) and os.path.exists(aside):
                os.rename(aside, folder)
