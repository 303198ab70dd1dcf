"""A batch of runs in time: `M du/dt + A u = g(t) f` from a start, through a schedule of steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_double, needs_gradient
from distmono.core.devices import resident
from distmono.linalg import take
from distmono.solvers.stepping.capacity import Capacity
from distmono.solvers.stepping.schedule import Signal, Timetable
from distmono.solvers.system import System, sample_count


@dataclass(frozen=True, eq=False)
class Runs:
    """All that defines a batch of runs. It holds no vector of the mesh for each sample.

    Attributes:
        system: The steady systems, one for each sample or one for all.
        u0: (samples or 1, *matrix.shape).
        given: What the caller gave for `u0` and any array of capacities, which decides the form
            of the results.
        has_own_capacity: Whether `capacity` is the one that came with the system.
    """

    system: System
    capacity: Capacity
    u0: Tensor
    schedule: Timetable
    signal: Signal
    count: int
    given: dict[str, Any]
    has_signal: bool
    has_own_capacity: bool

    @classmethod
    def of(
        cls,
        system: System,
        u0: Any,
        schedule: Timetable,
        capacity: Any,
        signal: Callable[[float], Any] | None,
    ) -> "Runs":
        """Check a caller's arguments to `evolve`."""
        usual = 1 if system.capacity is None else system.capacity
        mass = Capacity.of(system, usual if capacity is None else capacity)
        start = as_double(u0, "u0")
        if start.ndim:
            start = system.unknowns_of(start, "u0")
        else:
            start = start.to(system.device).expand(1, *system.matrix.shape)
        count = sample_count({"u0": start, "capacity": mass.diagonal, "f": system.numbers})
        terms = 1 if system.shares is None else system.shares.shape[1]
        values = Signal(*(one.to(system.device) for one in Signal.of(signal, schedule, terms)))
        is_array = isinstance(capacity, Tensor | list | tuple) or hasattr(capacity, "__array__")
        given = {"u0": u0, "capacity": capacity if is_array else 1}
        if values.stages.requires_grad:
            given["signal"] = torch.ones(())
        return cls(
            system=system,
            capacity=mass,
            u0=start,
            schedule=schedule,
            signal=values,
            count=count,
            given=given,
            has_signal=signal is not None,
            has_own_capacity=capacity is None or _is_same(capacity, system.capacity),
        )

    def __len__(self) -> int:
        return self.count

    @property
    def dtype(self) -> torch.dtype:
        kinds = self.system.dtype, self.u0.dtype, self.signal.stages.dtype
        return reduce(torch.promote_types, kinds)

    @property
    def needs_gradient(self) -> bool:
        own = self.u0, self.capacity.diagonal, self.signal.stages
        return self.system.needs_gradient or needs_gradient(*own)

    def select(self, rows: Tensor) -> "Runs":
        system = self.system if len(self.system) == 1 else self.system.select(rows)
        capacity, u0 = self.capacity.select(rows), take(self.u0, rows)
        return replace(self, system=system, capacity=capacity, u0=u0, count=len(rows))

    @cached_property
    def batch(self) -> System:
        """The systems, with one for every sample, and results of the caller's kind."""
        start = self.u0.to(self.dtype).expand(self.count, *self.u0.shape[1:])
        return self.system.broadcast(self.given, *[start] * len(self.given))

    @cached_property
    def forcing(self) -> "Forcing":
        system, (stages, start) = self.system, self.signal
        if system.grid is not None and self.has_signal:
            # The signal drives the source. What the boundary and fixed values add to f stays.
            held = system.with_data(np.zeros(())).f
            loads = torch.stack(torch.broadcast_tensors(held, system.f - held))
            stages, start = (torch.nn.functional.pad(x, (1, 0), value=1) for x in self.signal)
        elif len(start) > 1:
            assert system.shares is not None
            terms = resident(system.problem.loads, system.device)
            loads = system.shares.T[:, :, None] * terms[:, None]
        else:
            loads = system.f[None]
        loads = loads.to(self.dtype).expand(-1, self.count, *loads.shape[2:])
        return Forcing(loads, stages.to(self.dtype), start.to(self.dtype))

    @cached_property
    def start(self) -> Tensor:
        """`u0` for every sample, and zero at the cells that are held or outside the domain."""
        u = self.u0
        if self.system.grid is not None:
            u = u * (self.system.weighted(1.0, "capacity") != 0)
        return u.to(self.dtype).expand(self.count, *u.shape[1:])


def _is_same(given: Any, own: scipy.sparse.csr_array | None) -> bool:
    return own is not None and scipy.sparse.issparse(given) and not (own != given).nnz


class Estimated(NamedTuple):
    """A model's results for some `Runs`.

    Attributes:
        y: The outputs or the fields, (samples, times, ...).
        error: Their estimated relative error, (samples,). It is infinite if there is no answer.
        method: The name of what answered each sample.
    """

    y: Tensor
    error: Tensor
    method: np.ndarray


class Forcing(NamedTuple):
    """The right-hand side in time: `loads`, (loads, samples, *shape), and their `Signal`."""

    loads: Tensor
    stages: Tensor
    start: Tensor

    def at(self, factors: Tensor) -> Tensor:
        """The right-hand sides, (samples, *shape), for one factor on each load."""
        total = factors[0] * self.loads[0]
        for factor, load in zip(factors[1:], self.loads[1:], strict=True):
            total = total + factor * load
        return total
