"""One writer at a time for each output."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from distmono.core.errors import InputError
from distmono.files.storage import is_local, resolved, shown


@contextmanager
def sole_writer(path: str) -> Iterator[None]:
    """Hold an exclusive lock on the output `path`, or raise `InputError` if another process does.

    The operating system holds the lock, so a killed process leaves none. For a local path it lies
    beside the output, where machines that share the disk see it; for a URI it holds on this
    machine only.
    """
    target = shown(resolved(path)).rstrip("/")
    folder = Path(os.path.dirname(target) if is_local(path) else tempfile.gettempdir())
    file = folder / f".distmono-{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}.lock"
    with ExitStack() as stack:
        try:
            for made in reversed([f for f in (folder, *folder.parents) if not f.exists()]):
                made.mkdir(exist_ok=True)
                stack.callback(_remove, made)
            stack.enter_context(filelock.FileLock(file, timeout=0))
            stack.callback(_remove, file)
        except filelock.Timeout:
            raise InputError(
                f"another command is writing {shown(path)}; wait for it, or choose another --out"
            ) from None
        except (OSError, NotImplementedError):
            pass  # This disk takes no locks. If it takes no output either, the writer will say so.
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):  # The folder now holds the output.
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()
