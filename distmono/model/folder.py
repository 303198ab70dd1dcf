"""The model folder: a versioned manifest, and the files whose checksums it lists."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from distmono.core.errors import InputError
from distmono.files import storage
from distmono.files.documents import read_json, write_json
from distmono.files.storage import shown
from distmono.model.migrations import VERSION

MANIFEST = "manifest.json"

_FORMAT = "distmono model"
# Plain names only, so that a manifest cannot lead out of its folder.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


def write(
    folder: str, records: Mapping[str, Any], contents: Iterable[tuple[str, bytes]], overwrite: bool
) -> None:
    """Publish the files `contents` and a manifest with `records`, whole or not at all."""
    with storage.publish(folder, check_replaceable(folder, overwrite)) as draft:
        checksums = {}
        for name, content in contents:
            storage.write_bytes(storage.join(draft, name), content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        manifest = {"format": _FORMAT, "version": VERSION, **records, "sha256": checksums}
        write_json(storage.join(draft, MANIFEST), manifest)


def check_replaceable(folder: str, overwrite: bool) -> list[str]:
    """Raise an error unless a model may be written to `folder`, and return the files it replaces.

    Those are a manifest and the files that it lists, and only if `overwrite` is true. Hidden files,
    such as `.git`, may lie among them and are kept.
    """
    if not storage.exists(folder):
        return []
    if not storage.is_folder(folder):
        raise InputError(f"{shown(folder)} is a file, but a model is a folder")
    own = []
    if storage.exists(storage.join(folder, MANIFEST)):
        try:
            own = [MANIFEST, *filter(_NAME.fullmatch, read_manifest(folder)["sha256"])]
        except InputError as error:
            raise InputError(f"{error}. It is left as it is; choose another folder") from error
    for path in storage.others(folder, own):
        if not storage.name_of(path).startswith("."):
            raise InputError(
                f"{shown(folder)} holds {path}, which is no part of a model; "
                "move it, or choose another folder"
            )
    if own and not overwrite:
        raise InputError(f"{shown(folder)} exists; choose another folder, or ask to overwrite it")
    return own


def read_manifest(folder: str) -> dict[str, Any]:
    path = storage.join(folder, MANIFEST)
    if not storage.exists(path):
        inner = storage.join(folder, "model")
        hint = f"; try {shown(inner)}" if storage.exists(storage.join(inner, MANIFEST)) else ""
        fault = f"it has no {MANIFEST}" if storage.exists(folder) else "it does not exist"
        raise InputError(f"{shown(folder)} is not a model: {fault}{hint}")
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise InputError(f"{shown(path)} is not the manifest of a distmono model")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"{shown(path)} has version {manifest.get('version')}, but this distmono reads "
            f"versions 1 to {VERSION}; upgrade distmono"
        )
    if not isinstance(manifest.get("sha256"), dict):
        raise damaged(folder, "it lacks 'sha256'")
    if stray := [name for name in manifest["sha256"] if not _NAME.fullmatch(name)]:
        raise damaged(folder, f"{stray[0]!r} is not a file of the folder")
    return manifest


def read_checked(folder: str, checksums: Mapping[str, str], name: str) -> bytes:
    path = storage.join(folder, *name.split("/"))
    content = storage.read_bytes(path)
    if hashlib.sha256(content).hexdigest() != checksums.get(name):
        raise InputError(
            f"{shown(path)} does not match its checksum: it is damaged, "
            "or the model was replaced after it was loaded"
        )
    return content


def verify(folder: str) -> None:
    """Check every file's checksum now; a loaded model checks a leaf only when it reads it."""
    checksums = read_manifest(folder)["sha256"]
    storage.each(lambda name: len(read_checked(folder, checksums, name)), checksums)


def digest(folder: str) -> str:
    """A short hash that identifies a model: that of its manifest, which lists every checksum."""
    return hashlib.sha256(storage.read_bytes(storage.join(folder, MANIFEST))).hexdigest()[:16]


def damaged(folder: str, reason: str) -> InputError:
    return InputError(f"the model {shown(folder)} is damaged: {reason}")
