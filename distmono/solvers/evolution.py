"""`evolve`: time stepping for `M du/dt + A u = g(t) f`, by a model or on the mesh."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.arrays import Array
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.core.memory import copied
from distmono.solvers.outputs import check_outputs
from distmono.solvers.placement import joined_records, placed
from distmono.solvers.request import check_options
from distmono.solvers.solution import CONVERGED, Origin, Solution, as_given, complaint
from distmono.solvers.stepping.mesh import RunRecord, on_the_mesh, replaced
from distmono.solvers.stepping.runs import Estimated, Runs
from distmono.solvers.stepping.schedule import Timetable, signal_at
from distmono.solvers.system import System

_WORKING_ARRAYS = 8
_BLOCK_VALUES = 2**23  # in each working array, when only outputs are kept
_MESH_RTOL = 1e-8  # at most, for the runs that a model leaves


class LearnedInTime(Protocol):
    def evolved(self, runs: Runs, rtol: float, field: bool) -> Estimated | None:
        """Return the model's results and their estimated errors, or None if it has none."""


def evolve(
    system: System,
    u0: Array | complex,
    times: Any,
    *,
    dt: float,
    capacity: Any = None,
    signal: Callable[[float], Any] | None = None,
    rtol: float = 1e-8,
    model: LearnedInTime | None = None,
    field: bool = True,
) -> Solution:
    """Follow `capacity du/dt + A u = signal(t) f` from `u0` at time zero; return `u` at `times`.

    The method is Alexander's two-stage SDIRK, which is of second order and L-stable. Both stages
    solve with one matrix, whose set-up is kept.

    No linear method of second order keeps the maximum principle at every step length. So if the
    system has one, a sample whose step would break it takes that step by backward Euler.

    Args:
        u0: Shaped like a solution, or a number. Only `capacity @ u0` matters: what it leaves open
            follows from the rows without mass.
        times: Rising, from zero or later. `u` and `outputs` have their axis after the samples'.
        dt: The longest step. The time up to each of `times` is cut into equal steps.
        capacity: A number, an array shaped like a solution, or a sparse mass matrix or its file.
            Rows may be zero. By default it is a `Family`'s own, or else 1.
        signal: A function of time that gives a number, or one for each term of a `Family`'s `f`.
            On a grid it multiplies the source, and not the boundary's values.
        rtol: For the change of `u` in each stage; with a `model`, for the error of its answer.
        model: From `fit_coarse(family, dt=, duration=)`. It answers the runs whose estimated
            error, against the same steps on the mesh, meets `rtol`. The others run on the mesh.
        field: If false, only a `Family`'s `outputs` are kept, and `u` is None.

    On the mesh, a sample's `residual` is the worst of its stages, and its `steps` are summed over
    them. Where a model answered, `residual` is the estimated `error`.
    """
    if not isinstance(system, System):
        raise InputError("evolve takes a System: use System(matrix, f) or problem.system(...)")
    if model is not None and not hasattr(model, "evolved"):
        raise InputError("model must be a loaded model: use distmono.load(folder)")
    check_options(rtol)
    system, schedule = placed(system), Timetable.of(times, dt)
    runs = Runs.of(system, u0, schedule, capacity, signal)
    _check_room(runs, field)
    if model is None:
        record = _on_the_mesh(runs, torch.arange(len(runs), device=system.device), rtol, field)
    else:
        record = _finished(runs, model.evolved(runs, rtol, field), rtol, field)
    if (record["status"] != CONVERGED).any():
        warnings.warn(complaint(record["status"]), ConvergenceWarning, stacklevel=2)
    return _solution(runs, record, field, signal)


def _check_room(runs: Runs, field: bool) -> None:
    system, times = runs.system, len(runs.schedule.times)
    if field:
        copies = (3 * times + _WORKING_ARRAYS) * (len(runs) // len(system))
        return system.check_room(copies, f"u at {times:,} times")
    check_outputs(system)
    assert system.outputs is not None
    size = 2 * len(runs) * times * system.outputs.count * runs.dtype.itemsize
    return memory.require(size, f"the outputs of {len(runs):,} systems at {times:,} times")


def _on_the_mesh(runs: Runs, rows: Tensor, rtol: float, field: bool) -> RunRecord:
    """Run the samples `rows`: all at once for fields, and otherwise a block at a time."""
    size = len(rows) if field else 8 * max(2, _BLOCK_VALUES // (8 * runs.system.unknowns))
    if len(rows) == len(runs) <= size:
        return on_the_mesh(runs, rtol, field)
    return joined_records([on_the_mesh(runs.select(one), rtol, field) for one in rows.split(size)])


def _finished(runs: Runs, found: Estimated | None, rtol: float, field: bool) -> RunRecord:
    """Accept a model's answers whose estimated error meets `rtol`, and run the rest on the mesh."""
    count, device = len(runs), runs.system.device
    missed = torch.ones(count, dtype=torch.bool, device=device)
    if found is not None:
        missed = ~(found.error <= rtol)
    rest = missed.nonzero()[:, 0]
    if len(rest):
        record = _on_the_mesh(runs, rest, min(rtol, _MESH_RTOL), field)
        failed = torch.from_numpy(record["status"] != CONVERGED).to(device)
        record["error"] = torch.zeros_like(record["residual"]).masked_fill(failed, torch.inf)
        if len(rest) == count:
            return record
    assert found is not None
    answered = {
        "y": found.y,
        "error": found.error,
        "residual": found.error.clone(),
        "status": np.full(count, CONVERGED),
        "steps": torch.zeros(count, dtype=torch.long, device=device),
        "method": found.method,
    }
    return replaced(answered, rest, record) if len(rest) else answered


@dataclass(frozen=True, eq=False, repr=False)
class Evolution(Solution):
    """The result of `evolve`."""

    _error: Array | None = None
    _sources: Tensor | None = None

    @cached_property
    def error(self) -> Array:
        """With a model, the estimated relative error against the same steps on the mesh.

        It is that of the outputs at all the times together, or of `u` if that is kept and larger.
        It is zero for a sample that was run on the mesh.
        """
        if self._error is None:
            raise InputError("the error of evolve is that of its time steps; halve dt and compare")
        return self._error

    @cached_property
    def _fluxes(self) -> dict[str, Tensor]:
        system, whole, _ = self._from()
        systems = [system] * whole.shape[1]
        if self._sources is not None:
            systems = [system.with_data(g * system.fields["f"]) for g in self._sources]
        each = [own.fluxes(u, None) for own, u in zip(systems, whole.unbind(1), strict=True)]
        return {side: torch.stack([one[side] for one in each], 1) for side in each[0]}

    def _from(self) -> Origin:
        if self._origin is None:
            raise InputError("the fields were not kept; evolve again without field=False")
        return self._origin


def _solution(
    runs: Runs, record: RunRecord, field: bool, signal: Callable[[float], Any] | None
) -> Evolution:
    y, error = record.pop("y"), record.pop("error", None)
    system = (
        runs.batch
        if field
        else runs.select(torch.zeros(1, dtype=torch.long, device=y.device)).batch
    )
    rest = as_given(system, record)
    if error is not None:
        rest["_error"] = system.like_input(error)
    if not field:
        return Evolution(None, outputs=system.like_input(y), **rest)
    if system.outputs is not None:
        outputs = system.outputs(y.flatten(0, 1)).unflatten(0, y.shape[:2])
        rest["outputs"] = system.like_input(outputs)
    if system.grid is not None:
        y = torch.stack([_with_known_values(system, u) for u in y.unbind(1)], 1)
        if signal is not None:
            rest["_sources"] = signal_at(signal, runs.schedule.times.tolist(), 1).to(y.device)
    return Evolution(system.present(copied(y)), **rest, _origin=Origin(system, y, None))


def _with_known_values(system: System, u: Tensor) -> Tensor:
    whole, unknowns = system.blank()
    unknowns.copy_(u)
    return system.completed(whole)
