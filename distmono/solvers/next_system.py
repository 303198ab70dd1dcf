"""The next system of a sampler or an optimiser, and its answer in NumPy by a learned basis.

That answer takes less time than building a batch would, so the batch is put off until the caller
asks for an error or a plot. Anything unusual is left to the general solve, which reports mistakes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array
from distmono.core.errors import InputError
from distmono.solvers import accuracy, outputs
from distmono.solvers.begun import ONLINE
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.learning import Knowledge
from distmono.solvers.solution import CONVERGED, Origin, Solution
from distmono.solvers.system import System


@dataclass(frozen=True, eq=False, repr=False)
class _Deferred(Solution):
    """A solution whose `Origin` is made on first use."""

    _origin_of: Callable[[], Origin] | None = None

    def _from(self) -> Origin:
        return self._made

    @cached_property
    def _made(self) -> Origin:
        assert self._origin_of is not None
        return self._origin_of()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": self._made, "_origin_of": None}


def next_system(
    given: System, weights: Any, parameters: Any, matrix: Any, f: Array | None
) -> System:
    """Return the batch that takes the place of a solver's `given` one, for `Solver.solve`."""
    if matrix is None:
        if given.loads is None:
            raise InputError("weights and parameters need a solver of a Family's systems")
        return given.problem.system(weights, parameters=parameters)
    if weights is not None or parameters is not None or given.problem is not None:
        raise InputError("a new matrix needs a solver of System(matrix, f), and no weights")
    system = System(matrix, given.present(given.f) if f is None else f)
    if system.unknowns != given.unknowns:
        raise InputError(
            f"the solver's matrix has {given.unknowns} rows, but the new one {system.unknowns}"
        )
    return system


def at_once(
    family: Any,
    weights: Any,
    parameters: Any,
    rtol: float,
    field: bool,
    knowledge: Knowledge,
    respond: accuracy.Respond,
) -> Solution | None:
    """Return the solution for a few samples of `family`, or None if they need the general solve."""
    given = _plain_weights(family, weights, parameters)
    if given is None or (family.outputs is None and not field):
        return None
    rows = table = given.reshape(-1, family.count)
    if family.count == len(family.terms):  # The one load has no weight.
        table = np.ones((len(rows), family.count + 1), rows.dtype)
        table[:, :-1] = rows
    if (found := knowledge.at_once(table, rtol)) is None:
        return None

    def origin() -> Origin:
        return Origin(family.system(given), torch.from_numpy(found.fields()), respond)

    def output_error() -> Array:
        system, whole, _ = origin()
        better = outputs.corrected(system, whole, respond)
        return outputs.relative_gap(family.observer(whole), family.observer(better)).numpy()

    record: dict[str, Any] = {
        "status": np.array([CONVERGED] * len(rows)),
        "residual": found.residual,
        "steps": np.zeros(len(rows), np.int64),
        "method": np.array([ONLINE] * len(rows)),
        "outputs": None if family.outputs is None else found.x @ found.outputs.numpy().T,
    }
    if not field:
        return outputs.OutputSolution(None, **record, _error=output_error)
    u = found.fields()
    return _Deferred(u[0] if given.ndim == 1 else u.T, **record, _origin_of=origin)


def _plain_weights(family: Any, weights: Any, parameters: Any) -> np.ndarray | None:
    """A copy of the weights, if they are few, of the usual shape, not tensors, and none is zero."""
    if weights is None:
        values = parameters.values() if isinstance(parameters, Mapping) else [parameters]
        if family.parameters is None or any(isinstance(one, Tensor) for one in values):
            return None
        weights = family.weighting.weights(family.weighting.table(parameters)).numpy()
        weights = weights[0] if family.weighting.is_single(parameters) else weights
    elif parameters is not None:
        return None
    elif isinstance(weights, list | tuple) and all(type(w) in (int, float) for w in weights):
        weights = np.array(weights)
    if type(weights) is not np.ndarray or weights.dtype.kind not in "ifc":
        return None
    if weights.shape[-1:] != (family.count,) or weights.ndim > 2:
        return None
    if not 0 < weights.size <= LANES * family.count or not weights.all():
        return None
    is_complex = weights.dtype.kind == "c" or family.terms.is_complex or family.loads.is_complex()
    return weights.astype(complex if is_complex else float, order="C")
