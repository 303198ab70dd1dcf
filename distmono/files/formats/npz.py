"""NumPy's archives."""

import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import IO

import numpy as np

from distmono.files.formats import Column, NamedArrays, collected, npy
from distmono.files.storage import open_input, shown

KIND = "a NumPy archive"


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(open_input(path))))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    return {
        key: npy.column(stack.enter_context(archive.open(m)), m.file_size, f"{shown(path)}: {key}")
        for key, m in members.items()
    }


def save(target: str | IO[bytes], arrays: NamedArrays) -> None:
    # numpy.savez would add an extension, and take an array named "file" for its own argument.
    with zipfile.ZipFile(target, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def writer(path: str) -> AbstractContextManager[Callable[[NamedArrays], None]]:
    return collected(lambda arrays: save(path, arrays))
