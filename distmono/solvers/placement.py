"""Where a batch is solved, and how one in the host's memory streams through the GPUs."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from distmono.core import devices, memory
from distmono.core.devices import Device
from distmono.solvers import blocks
from distmono.solvers.system import System

AnySystem = TypeVar("AnySystem", bound=System)

Solved = tuple[Tensor, dict[str, Any]]
"""The solutions, samples first, and a dict of the other fields of a `Solution`."""

PIECE_UNKNOWNS = 2**23
_STREAMS = 3  # on a GPU: one piece arrives while another is solved and a third leaves


def devices_for(system: System, device: Device) -> list[torch.device]:
    if system.placed and devices.checked(device) == "auto":
        return [system.device]
    return devices.for_batch(device, system.device, system.is_worth_a_gpu)


def placed(system: AnySystem, device: Device = "auto") -> AnySystem:
    """Move the batch to the device that will solve it. Results return to where it came from."""
    return system.to(devices_for(system, device)[0])


def should_stream(system: System, places: list[torch.device]) -> bool:
    # A batch that one GPU would take whole is still worth sharing among several.
    least = PIECE_UNKNOWNS // (8 if len(places) > 1 else 1)
    large = len(system) > 1 and len(system) * system.unknowns > least
    return large and system.device.type == "cpu" and places[0].type == "cuda"


def streamed(
    system: System, places: list[torch.device], solve: Callable[[System, slice], Solved]
) -> Solved:
    """Upload, assemble, solve and fetch the batch in pieces, on several streams of every GPU."""
    count = max(1, min(PIECE_UNKNOWNS // system.unknowns, math.ceil(len(system) / len(places))))
    starts, lock = iter(range(0, len(system), count)), threading.Lock()
    records: dict[int, dict[str, Any]] = {}
    whole: list[Tensor] = []

    def piece(device: torch.device, rows: slice) -> None:
        u, record = solve(system.select(rows).to(device), rows)
        with lock:
            if not whole:
                like = torch.empty(0, dtype=u.dtype)
                whole.append(memory.empty((len(system), *u.shape[1:]), like))
        whole[0][rows].copy_(u)
        records[rows.start] = {
            name: part.cpu() if isinstance(part, Tensor) else part for name, part in record.items()
        }

    def drain(number: int, device: torch.device) -> None:
        try:
            with (
                torch.inference_mode(inference),
                torch.no_grad(),
                devices.own_stream(device, number),
            ):
                for start in starts:
                    rows = slice(start, min(start + count, len(system)))
                    blocks.halving(lambda some: piece(device, some), rows)
        finally:
            list(starts)  # After a failure the other threads find nothing left to do.

    inference = torch.is_inference_mode_enabled()
    with ThreadPoolExecutor(_STREAMS * len(places), "distmono") as pool:
        try:
            list(pool.map(drain, range(_STREAMS * len(places)), places * _STREAMS))
        finally:
            list(starts)
    return whole[0], joined_records([records[start] for start in sorted(records)])


def joined_records(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate the per-sample records of a batch's pieces."""

    def joined(pieces: list[Any]) -> Any:
        return torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)

    return {name: joined([part[name] for part in parts]) for name in parts[0]}
