"""Paths and bytes, on the local disk or at a URI."""

import ctypes
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar, cast
from urllib.parse import quote, unquote, urlsplit

from distmono.core.errors import InputError, StorageBusy
from distmono.files.throttling import PatientReader, is_throttled, patiently

Item = TypeVar("Item")
Result = TypeVar("Result")

_URI = re.compile(r"[a-z][a-z0-9+.-]+://")
_PUBLISHING = ".distmono-publishing"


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


def resolved(path: str) -> str:
    """Like `absolute`, but also follow any links."""
    return os.path.realpath(absolute(path)) if is_local(path) else path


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
    """Turn a failure of the storage into an `InputError` that names the file, or `StorageBusy`."""
    try:
        yield
    except StorageBusy:
        raise
    except FileNotFoundError as error:
        raise InputError(f"cannot {action} {shown(path)}: it does not exist") from error
    except OSError as error:
        if is_throttled(error):
            raise _busy(path, error) from error
        raise InputError(f"cannot {action} {shown(path)}: {error.strerror or error}") from error


def _busy(path: str, error: Exception) -> StorageBusy:
    return StorageBusy(f"the store of {shown(path)} is too busy; try again later ({error})")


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
    except (InputError, StorageBusy):
        raise
    except Exception as error:
        if is_throttled(error):
            raise _busy(path, error) from error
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
        return patiently(system.get_file_info, inner).type.name


def exists(path: str) -> bool:
    return os.path.exists(absolute(path)) if is_local(path) else _remote_kind(path) != "NotFound"


def is_folder(path: str) -> bool:
    return os.path.isdir(absolute(path)) if is_local(path) else _remote_kind(path) == "Directory"


def entries(folder: str) -> dict[str, bool]:
    """Every name in a folder, hidden or not, and whether it is a folder itself.

    A link is no folder. There are no names if `folder` is a file, or is missing.
    """
    return _listing(folder) if is_folder(folder) else {}


def listdir(folder: str) -> list[str]:
    """The sorted names in a folder, without hidden ones such as unfinished writes."""
    return [name for name in _listing(folder) if not name.startswith(".")]


def _listing(folder: str) -> dict[str, bool]:
    with blamed(folder, "list"):
        if is_local(folder):
            with os.scandir(absolute(folder)) as listed:
                found = [(one.name, one.is_dir(follow_symlinks=False)) for one in listed]
        else:
            from pyarrow import fs

            system, inner = _remote(folder)
            infos = patiently(system.get_file_info, fs.FileSelector(inner))
            found = [(one.base_name, not one.is_file) for one in infos]
    return dict(sorted(found))


def walk(folder: str) -> Iterator[str]:
    """Yield the relative path of each file under a folder, and of each empty or hidden folder."""
    for name, holds_more in entries(folder).items():
        is_bare = True
        if holds_more and not name.startswith("."):
            for path in walk(join(folder, name)):
                is_bare = False
                yield f"{name}/{path}"
        if is_bare:
            yield name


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
            # A request that is repeated may find that the first one did its work.
            with suppress(FileNotFoundError):
                patiently(system.delete_dir if is_folder(path) else system.delete_file, inner)


def remove_if_empty(folder: str) -> None:
    if is_local(folder):
        with suppress(OSError):
            os.rmdir(absolute(folder))
    elif is_folder(folder) and not _listing(folder):
        remove(folder)


def remove_under(folder: str, paths: Collection[str]) -> None:
    """Remove the relative `paths`, and the folders inside `folder` that this leaves empty."""
    each(remove, [join(folder, path) for path in paths])
    for parent in sorted(_parents(paths), reverse=True):
        remove_if_empty(join(folder, parent))


def _parents(paths: Iterable[str]) -> set[str]:
    return {str(parent) for path in paths for parent in PurePosixPath(path).parents} - {"."}


def open_input(path: str) -> IO[bytes]:
    """Open a file for reading at any position."""
    with blamed(path, "read"):
        if is_local(path):
            return open(absolute(path), "rb")
        system, inner = _remote(path)
        return cast(IO[bytes], PatientReader(patiently(system.open_input_file, inner)))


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
            patiently(_upload, draft, path)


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


def is_draft(name: str) -> bool:
    """Whether this is the name of a write that is under way, or that was killed."""
    return re.fullmatch(r"\.distmono-[0-9a-f]{32}", name) is not None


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
        each(lambda name: copy(join(source, name), join(target, name)), listdir(source))
        return
    with open_input(source) as file, staged(target) as draft, open(draft, "wb") as output:
        shutil.copyfileobj(file, output, 8 << 20)


@contextmanager
def publish(folder: str, replaces: Collection[str] = ()) -> Iterator[str]:
    """Yield an empty local folder, whose files go to `folder` if the block ends without error.

    Of the files there, only those at the relative paths `replaces` are removed or replaced. A
    local folder that holds nothing else is exchanged whole. Any other is changed in place.
    """
    place = resolved(folder)
    with blamed(folder, "write"), _scratch(place) as draft:
        os.mkdir(draft)
        yield draft
        new, kept = set(walk(draft)), set(others(place, replaces))
        if in_the_way := kept & (new | _parents(new)):
            raise InputError(f"{shown(folder)} holds {min(in_the_way)}; choose another folder")
        if is_local(place) and not kept:
            _swap(draft, place)
        else:
            _replace_in_place(draft, place, {*replaces, *_half_published(place)}, new)


def others(folder: str, own: Collection[str]) -> Iterator[str]:
    """Yield the paths under `folder` that are not among `own`, nor left by a stopped `publish`."""
    known = {*own, *_half_published(folder), _PUBLISHING}
    known |= _parents(known)
    return (path for path in walk(folder) if path not in known)


def _half_published(folder: str) -> list[str]:
    record = join(folder, _PUBLISHING)
    return read_bytes(record).decode().splitlines() if exists(record) else []


def _replace_in_place(draft: str, folder: str, own: set[str], new: set[str]) -> None:
    """Move the files of `draft` into `folder`, and remove the others of `own`.

    The JSON files are removed first and arrive last, so a reader that starts from a manifest finds
    the whole folder or none. Meanwhile a record of the paths stands in for the manifest.
    """

    def arrive(path: str) -> None:
        source, target = join(draft, path), join(folder, path)
        if is_local(folder):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(source, target)
        else:
            patiently(_upload, source, target)

    old, record = own.intersection(walk(folder)), join(folder, _PUBLISHING)
    manifests = {path for path in old | new if path.endswith(".json")}
    write_bytes(record, "\n".join(sorted(old | new)).encode())
    remove_under(folder, old & manifests)
    remove_under(folder, old - manifests - new)
    each(arrive, new - manifests)
    each(arrive, new & manifests)
    remove(record)


def _swap(draft: str, folder: str) -> None:
    with _scratch(folder) as aside:
        try:
            if os.path.exists(folder):
                os.rename(folder, aside)
            os.rename(draft, folder)
        finally:
            if not os.path.exists(folder) and os.path.exists(aside):
                os.rename(aside, folder)
