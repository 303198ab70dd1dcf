"""A large batch solved in pieces by the workers of an open `cluster`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono.core import devices, memory
from distmono.linalg import take
from distmono.solvers import placement
from distmono.solvers.system import System
from distmono.work import remote

SolveOnce = Callable[[System, Tensor | None], placement.Solved]

WORTH_A_TASK = 2**20  # unknowns; fewer are solved sooner than they are sent


def pieces(system: System) -> list[slice]:
    """Split the batch into a slice for each remote task; none if it is best solved locally."""
    cluster, unknowns = remote.current(), len(system) * system.unknowns
    if cluster is None or min(len(system), unknowns // WORTH_A_TASK) < 2:
        return []
    if system.needs_gradient or system.device.type != "cpu":
        return []
    # Each piece repeats the set-up of whatever the samples share, so there are as few as will do.
    count = max(min(cluster.room(), unknowns // WORTH_A_TASK), unknowns // placement.PIECE_UNKNOWNS)
    step = math.ceil(len(system) / count)
    return [slice(start, start + step) for start in range(0, len(system), step)]


def solved(
    system: System, start: Tensor | None, rows: list[slice], once: SolveOnce, device: devices.Device
) -> placement.Solved:
    """Solve each slice of `rows` by `once` in a task on the cluster, and join the results."""
    cluster, records = remote.current(), list[dict[str, Any]]()
    assert cluster is not None
    tasks = [(system.select(own), None if start is None else take(start, own)) for own in rows]
    with devices.using(device):
        results = cluster.runner.map("Solving", partial(_solve_piece, once), tasks, gpu=True)
        for own, (u, record) in zip(rows, results, strict=True):
            if not records:
                whole = memory.empty((len(system), *u.shape[1:]), u)
            whole[own] = u
            records.append(record)
    return whole, placement.joined_records(records)


def _solve_piece(once: SolveOnce, task: tuple[System, Tensor | None]) -> placement.Solved:
    system, start = task
    u, record = once(system.to(devices.resolve()), start)
    return u.cpu(), {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in record.items()}
