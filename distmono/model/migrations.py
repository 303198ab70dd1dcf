"""Bring the manifest of an earlier format up to date. No other file of a model has changed."""

import math
from typing import Any

from distmono.core.grid import Grid

VERSION = 4


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    version = manifest["version"]
    if version == 1:
        manifest = _from_version_1(manifest)
    if version < 4 and manifest["mixture"]:
        manifest = manifest | {"mixture": _from_version_3(_completed(manifest["mixture"]))}
    return manifest


def _from_version_3(mixture: dict[str, Any]) -> dict[str, Any]:
    """Convert a mixture's record of version 3, which has no ranges and takes no logarithms.

    It shifts an input by its lowest modes however faint they are. To give the same answers it goes
    on doing so, except where those modes are round-off.
    """
    converted = {
        "input": _encoding_from_version_3(mixture["input"]),
        "more_inputs": list(map(_encoding_from_version_3, mixture["more_inputs"])),
        "output": _encoding_from_version_3(mixture["output"]),
        "symmetries": {"faint_mode": 1e-6} | mixture["symmetries"],
    }
    return {"ranges": None} | mixture | converted


def _encoding_from_version_3(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the record of an input or the output, in which even a plain vector has a grid."""
    record = {"knees": None} | record
    if record["plain"] is not None:
        record["entries"] = record.pop("grid")["shape"]
    return record


def _completed(mixture: dict[str, Any]) -> dict[str, Any]:
    """Fill in the fields that an early mixture's record lacks.

    Such a mixture has one real field for input, and no symmetries, offsets or bounds. It samples an
    input on a finer grid instead of averaging it, and goes on doing so to give the same answers.
    """
    usual = {"plain": None, "complex": False, "averages": False, "closing": None}
    sides = {
        side: usual | {"offset": [0.0] * len(mixture[side]["scale"])} | mixture[side]
        for side in ("input", "output")
    }
    return {"more_inputs": [], "symmetries": {}, "bound": None} | mixture | sides


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest of version 1 to the present layout.

    Version 1 has a key for each of two accelerators, and one verdict, timed on a CPU.
    """
    problem, accelerators, verdicts = old.get("problem"), [], {}

    def signature(kind: str) -> dict[str, Any]:
        """Parse a `kind`: "real sparse 50", say, or "complex" and then the model's own problem."""
        numbers, name, rest = kind.split(" ", 2)
        if name == "sparse":
            return _signature(None, {"shape": [int(rest)]}, numbers == "complex")
        return _signature(name, old["problem"]["grid"], numbers == "complex")

    if hybrid := old.get("hybrid"):
        target = hybrid["network"]["target"]
        own = _signature(hybrid["problem"], target["grid"], target["channels"] == 2)
        accelerators.append(hybrid | {"name": "hybrid", "signature": own})
    if coarse := old.get("coarse"):
        accelerators.append(coarse | {"name": "coarse", "signature": signature(coarse["kind"])})
    if verdict := old.get("verdict"):
        paths = {
            None: None,
            "mixture": {"guess": "mixture", "method": None},
            "hybrid": {"guess": "mixture", "method": "hybrid"},
            "coarse": {"guess": "coarse", "method": None},
            "routed": {"guess": "coarse", "method": "coarse"},
        }
        winners = [winner | {"path": paths[winner["path"]]} for winner in verdict["winners"]]
        verdicts["cpu"] = {"signature": signature(verdict["kind"]), "winners": winners}
    parts = {"problem": problem, "mixture": old.get("mixture")}
    return parts | {"accelerators": accelerators, "verdicts": verdicts}


def _signature(problem: str | None, grid: dict[str, Any], complex_: bool) -> dict[str, Any]:
    if problem is None:
        size = math.prod(grid["shape"])
        return {"problem": None, "grid": None, "size": size, "complex": complex_}
    size = math.prod(kept.stop - kept.start for kept in Grid(**grid).unknowns)
    return {"problem": problem, "grid": grid, "size": size, "complex": complex_}
