"""SDIRK steps with sparse factors, in which one kernel takes all the steps of one length."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.backends import Host
from distmono.backends.steps import PrincipleRows, Rule, StepMatrices
from distmono.core import memory
from distmono.core.arrays import as_numpy
from distmono.linalg import Affine
from distmono.linalg.matrix import Compressed
from distmono.solvers import blocks, offers
from distmono.solvers.correctors.fill import analysis_of, fill
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.costs import COSTS, arithmetic
from distmono.solvers.rounding import EPSILON
from distmono.solvers.solution import CONVERGED
from distmono.solvers.stepping.extremes import Extremes
from distmono.solvers.stepping.runs import Runs
from distmono.solvers.stepping.schedule import GAMMA
from distmono.solvers.stepping.stepper import NOISE

_ALWAYS = 5000  # unknowns; the Python around any other method takes longer than the factors


def suits(runs: Runs) -> bool:
    """Whether the kernel can take these steps, and is expected to be the fastest way."""
    matrix, schedule = runs.system.matrix, runs.schedule
    if matrix.device.type != "cpu" or runs.needs_gradient or not matrix.shares_pattern:
        return False
    if matrix.size <= _ALWAYS or not schedule.steps:
        return bool(schedule.steps)
    first, stretches = runs.select(torch.arange(min(LANES, len(runs)))), list(schedule.stretches())
    solves = 2 * schedule.steps // len(stretches)
    stage = first.capacity.added_to(first.system.matrix, stretches[0].rate)
    entries, operations = fill(stage.select(slice(1)))
    if _bytes(entries, runs) > memory.available():
        return False
    setup = COSTS.analysis_unknown * matrix.size + COSTS.factors_operation * operations
    solve = COSTS.factors_solve * entries / LANES
    own = arithmetic(runs.dtype) * (setup / solves / len(first) + solve)
    others = offers.offers(first.batch.with_unknowns(first.batch.f, stage), solves)
    return own < min(offer.cost(8) for offer in others) + COSTS.gmres_call / len(runs)


def _bytes(entries: float, runs: Runs) -> float:
    """The memory of the factors that all the threads hold."""
    threads = min(torch.get_num_threads(), -(-len(runs) // LANES))
    return 2.5 * entries * LANES * runs.dtype.itemsize * threads


def kept(
    runs: Runs, rtol: float, view: scipy.sparse.csr_array, limited: bool
) -> tuple[list[Tensor], dict[str, Any]]:
    """Take every step. Returns `view @ u` as (samples, kept steps, rows), and a record.

    The factors have no pivots, so the status of a sample is "stalled" if some stage misses `rtol`.
    `view` must be real. If `limited`, the steps keep the maximum principle.
    """
    pattern = _Pattern.of(runs)
    memory.require(_bytes(pattern.analysis.entries, runs), "the factors of eight matrices")
    count = int(np.count_nonzero(runs.schedule.counts))
    frames = torch.empty(len(runs), count, view.shape[0], dtype=runs.dtype)
    residual, solves = np.zeros(len(runs)), np.zeros(len(runs), np.int64)

    def take_steps(rows: slice) -> None:
        group = runs.select(torch.arange(len(runs))[rows])
        loads, stages, _ = group.forcing
        march = Host.march(
            pattern.analysis,
            pattern.equations(group, view),
            as_numpy(loads.flatten(2)),
            as_numpy(group.start.flatten(1)),
            _limits(group) if limited else None,
            Rule(GAMMA, rtol, NOISE * rtol, NOISE * EPSILON),
        )
        first = 0
        for stretch in runs.schedule.stretches():
            signal = as_numpy(stages[stretch.steps].contiguous())
            march.advance(stretch.length, signal, stretch.kept, frames[rows].numpy(), first)
            first += int(stretch.kept.sum())
        residual[rows], solves[rows] = march.residuals, march.solves

    groups = [slice(at, at + LANES) for at in range(0, len(runs), LANES)]
    blocks.run_all(take_steps, groups, False)
    return [frames], {
        "residual": torch.from_numpy(residual),
        "steps": torch.from_numpy(solves),
        "status": np.where(residual <= rtol, CONVERGED, "stalled"),
        "method": np.full(len(runs), "factors"),
    }


def _limits(runs: Runs) -> PrincipleRows | None:
    extremes = Extremes(runs)
    if not extremes.applies.any():
        return None
    rows = extremes.sums, extremes.slowness, extremes.present
    each = (as_numpy(one.flatten(1).expand(len(runs), -1)) for one in rows)
    return PrincipleRows(as_numpy(extremes.applies), *each)


class _Pattern(NamedTuple):
    """The pattern of the stage matrices, which has the whole diagonal, with its analysis."""

    union: scipy.sparse.csr_array
    analysis: Any

    @classmethod
    def of(cls, runs: Runs) -> "_Pattern":
        matrix, mass = runs.system.matrix, runs.capacity.matrix
        own = _marks(matrix.select(slice(1)).compressed())
        union = own + scipy.sparse.eye_array(matrix.size, format="csr")
        if mass is not None:
            union += _marks(mass.compressed())
        union.sort_indices()
        if isinstance(matrix, Affine) and union.nnz == own.nnz:
            return cls(union, analysis_of(matrix.terms))
        return cls(union, Host.analyse(union.indptr, union.indices))

    def equations(self, runs: Runs, view: scipy.sparse.csr_array) -> StepMatrices:
        matrix, capacity, n = runs.system.matrix, runs.capacity, runs.system.unknowns
        mass = Compressed(np.arange(n + 1), np.arange(n), capacity.diagonal.flatten(1))
        if capacity.matrix is not None:
            mass = capacity.matrix.compressed()
        own, inertia = [
            (starts, columns, as_numpy(values.to(runs.dtype).expand(len(runs), -1)))
            for starts, columns, values in (matrix.compressed(), mass)
        ]
        symmetric = matrix.symmetric and (capacity.matrix is None or capacity.matrix.symmetric)
        return StepMatrices(own, inertia, self.union, view, symmetric)


def _marks(matrix: Compressed) -> scipy.sparse.csr_array:
    starts, columns, _ = matrix
    shape = (len(starts) - 1,) * 2
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), shape)
