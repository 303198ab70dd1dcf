"""Bring a model of an earlier format up to date as it is read. Its folder is left as it is."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from distmono.core.grid import Grid

VERSION = 4

Read = Callable[[str], bytes]

_BASES_TREE = "coarse/tree.safetensors"


def migrated(manifest: dict[str, Any], read: Read) -> tuple[dict[str, Any], Read]:
    """The manifest in the present format, and a reader that gives the files in that format."""
    version = manifest["version"]
    if version == VERSION:
        return manifest, read
    if version == 1:
        manifest = _from_version_1(manifest)
    predictor = None
    if manifest["mixture"]:
        predictor = {"name": "mixture"} | _from_version_3(_completed(manifest["mixture"]))
    accelerators = []
    for record in manifest["accelerators"]:
        if record["name"] == "coarse":
            if "facts" not in record:
                record, read = _bases_from_version_2(record, read), partial(_with_a_chart, read)
            record = _bases_from_version_3(record)
        accelerators.append(record)
    return manifest | {"predictor": predictor, "accelerators": accelerators}, read


def _bases_from_version_3(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of bases that have no leaves inside them, and no outputs."""
    facts = [{k: v for k, v in one.items() if k != "residual"} for one in record["facts"]]
    return record | {"facts": facts, "family": None, "output_power": None}


def _bases_from_version_2(record: dict[str, Any], read: Read) -> dict[str, Any]:
    """Convert a record of bases that has no facts about them.

    Its router was a fixed table of turns, whose place the greedy router takes.
    """
    from distmono.files import tensors  # It needs torch, which reading a manifest does not.

    facts = []
    for leaf in range(record["leaves"]):
        vectors = tensors.decoded(read(f"coarse/{leaf}.safetensors"))["vectors"]
        facts.append({"rank": len(vectors), "digits": None})
    return record | {"facts": facts, "terms": None, "router": None, "power": None, "evidence": None}


def _with_a_chart(read: Read, name: str) -> bytes:
    """Read a file, and give the identity chart to a tree that clustered the weights themselves."""
    if name != _BASES_TREE:
        return read(name)
    from distmono.files import tensors
    from distmono.reduced.chart import Chart

    parts = tensors.decoded(read(name))
    return tensors.encoded(parts | Chart.plain(len(parts["terms"])).tensors())


def _from_version_3(mixture: dict[str, Any]) -> dict[str, Any]:
    """Convert a mixture's record of version 3, which has no ranges and takes no logarithms.

    It shifts an input by its lowest modes however faint they are. To give the same answers it goes
    on doing so, except where those modes are round-off.
    """
    symmetries = mixture["symmetries"]
    swaps = [[*axes, 1, 1] for axes in symmetries.get("swaps", [])]  # They change no channel.
    converted = {
        "input": _encoding_from_version_3(mixture["input"]),
        "more_inputs": list(map(_encoding_from_version_3, mixture["more_inputs"])),
        "output": _encoding_from_version_3(mixture["output"]),
        "symmetries": {"faint_mode": 1e-6} | symmetries | {"swaps": swaps},
    }
    return {"ranges": None, "stepper": None} | mixture | converted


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
