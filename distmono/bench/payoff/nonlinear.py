"""The cases on nonlinear problems: a batch with and without a model, against Newton's method."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from distmono.bench.payoff import nonlinear_problems
from distmono.bench.payoff.case import (
    PayoffCase,
    Tables,
    UnavailableError,
    Workbench,
    require,
    target,
)
from distmono.job.nonlinear import counting
from distmono.job.report import Table
from distmono.job.verdict import TEST_SEED
from distmono.model.fitting import nonlinear_model
from distmono.model.model import Model
from distmono.problems import Nonlinear
from distmono.reduced.training import CoarseSettings
from distmono.solvers import solve
from distmono.solvers.correctors.direct import superlu
from distmono.solvers.newton.driver import MAX_STEPS
from distmono.solvers.newton.equations import Fault, SampleEquation
from distmono.solvers.newton.kriging import Kriging
from distmono.solvers.newton.ordering import coarse_to_fine, coordinates
from distmono.solvers.newton.sweep import MOST_KEPT, Sweep, SweepOptions
from distmono.solvers.newton.system import Primer
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import CPU, Stopwatch

_RTOL = 1e-8
_SYSTEMS, _UNAIDED_SYSTEMS = 1000, 256
_PEER_SYSTEMS, _ONE_LEAF_SYSTEMS = 6, 32
_OVER_NEWTON = {"heat": 10, "cavity": 15, "solid": 15}
# A bent beam's residual rises on the way, so a search for its descent would cripple the peer.
_FULL_STEPS = {"solid"}
_PEER_STEPS = 30


def _scipys_factors(matrix: scipy.sparse.csr_array) -> Any:
    return splu(matrix.tocsc())


class Spent(NamedTuple):
    """The CPU milliseconds and the calls of the user's two functions, for each system."""

    ms: float
    residuals: float
    jacobians: float

    def __str__(self) -> str:
        return f"{self.ms:,.0f} ms, {self.residuals:.1f} residuals, {self.jacobians:.2f} Jacobians"


@dataclass
class NonlinearStudy:
    """A problem, its test systems, and the measurements on them, each made when first needed."""

    problem: Nonlinear
    calls: Counter[str]
    table: np.ndarray
    work: str
    descends: bool

    @classmethod
    def named(cls, name: str, bench: Workbench) -> "NonlinearStudy":
        def make() -> NonlinearStudy:
            require("skfem", "scikit-fem")
            calls = Counter[str]()
            problem = counting(getattr(nonlinear_problems, name)(bench.fineness), calls)
            low, high = problem.equations.ranges.T
            rng = np.random.default_rng(TEST_SEED)
            table = rng.uniform(low, high, (bench.systems or _SYSTEMS, len(low)))
            solve(problem.system(table[0]), rtol=0.5)  # It loads the kernels.
            return cls(problem, calls, table, bench.work, name not in _FULL_STEPS)

        return bench.once(("nonlinear", name), make)

    def spent(self, work: Callable[[], Any], systems: int) -> tuple[Spent, Any]:
        self.calls.clear()
        with Stopwatch(CPU) as watch:
            result = work()
        totals = 1e3 * watch.seconds, self.calls["residual"], self.calls["jacobian"]
        return Spent(*(total / systems for total in totals)), result

    def solved(self, table: np.ndarray, model: Model | None) -> tuple[Spent, np.ndarray]:
        system = self.problem.system(table)
        method = "auto" if model is None else "learned"
        spent, solution = self.spent(
            partial(solve, system, rtol=_RTOL, model=model, method=method), len(table)
        )
        if not solution.converged.all():
            raise RuntimeError(f"a system was not solved: {solution}")
        return spent, solution.u.T

    @cached_property
    def trained(self) -> tuple[Spent, Model]:
        settings = CoarseSettings(rtol=_RTOL)
        return self.spent(
            partial(nonlinear_model, self.problem, settings, LocalRunner(), self.work), 1
        )

    @cached_property
    def primer(self) -> Primer:
        primer = self.trained[1].primer(self.problem.equations)
        assert primer is not None
        return primer

    @cached_property
    def with_model(self) -> tuple[Spent, np.ndarray]:
        return self.solved(self.table, self.trained[1])

    @cached_property
    def from_start(self) -> Spent:
        return self.by_newton(lambda equation: equation.start())

    def nearest_solution(self, equation: SampleEquation) -> np.ndarray:
        primer = self.primer
        offsets = coordinates(primer.table, primer.ranges) - coordinates(
            equation.values, primer.ranges
        )
        return equation.start() + primer.changes[np.linalg.norm(offsets, axis=1).argmin()]

    def by_newton(
        self,
        first: Callable[[SampleEquation], np.ndarray],
        factorise: Callable[[Any], Any] = _scipys_factors,
    ) -> Spent:
        """Time the peer on the first few test systems, which are random ones."""
        equations = [self.problem.equations.at(row) for row in self.table[:_PEER_SYSTEMS]]
        newton = partial(_newton, factorise=factorise, descends=self.descends)
        runs = (newton(one, first(one)) for one in equations)
        spent, converged = self.spent(partial(all, runs), len(equations))
        if not converged:
            raise UnavailableError("Newton's method, the peer, fails on this mesh")
        return spent

    def with_one_leaf(self) -> Spent:
        """Time systems from all along the batch's order with one leaf, whose Jacobian is free.

        Each is given the guess that it had in the batch, and that is free too.
        """
        primer, equations, u = self.primer, self.problem.equations, self.with_model[1]
        points = coordinates(self.table, primer.ranges)
        order, room = coarse_to_fine(points), len(primer.table) + min(len(points), MOST_KEPT)
        known = Kriging(primer.kernel, room, equations.size, equations.dtype)
        known.extend(coordinates(primer.table, primer.ranges), primer.changes)
        stride, guesses = max(1, len(order) // _ONE_LEAF_SYSTEMS), {}
        for place, row in enumerate(order):
            if place % stride == stride // 2:
                guesses[row] = self.problem.start + known(points[row])
            if not known.is_full:
                known.add(points[row], u[row] - self.problem.start)
        # A central system is solved first, and becomes the leaf's centre.
        guesses[order[0]] = u[order[0]]
        primer = primer._replace(router=replace(primer.router, leaves=1))
        options, table = SweepOptions(_RTOL, MAX_STEPS), self.table[list(guesses)]
        samples = iter(Sweep(equations, table, options, primer, np.array([*guesses.values()])))
        next(samples)
        return self.spent(partial(list, samples), len(table) - 1)[0]


def _newton(
    equation: SampleEquation, u: np.ndarray, factorise: Callable[[Any], Any], descends: bool
) -> bool:
    """Run Newton's method, and return whether it converged.

    A step is halved until the residual is defined and, if `descends`, until its norm falls.
    """
    start = equation.start()
    r = at_start = equation.residual(start)
    if not np.array_equal(u, start):
        r = equation.residual(u)
    for _ in range(_PEER_STEPS):
        if np.linalg.norm(r) <= _RTOL * np.linalg.norm(at_start):
            return True
        step = factorise(equation.jacobian(u)).solve(r[:, None])[:, 0]
        for length in 0.5 ** np.arange(12):
            with suppress(Fault):
                new = equation.residual(u - length * step)
                if not descends or np.linalg.norm(new) < np.linalg.norm(r):
                    u, r = u - length * step, new
                    break
    return False


def _with_model(name: str, study: NonlinearStudy) -> Table:
    (training, _), (ours, _), newton = study.trained, study.with_model, study.from_start
    nearest = study.by_newton(study.nearest_solution)
    tuned = study.by_newton(lambda equation: equation.start(), superlu)
    size = f"{len(study.table):,} systems of {study.problem.equations.size:,} unknowns"
    return [
        target("ms a system", ours.ms, note=size),
        target("over Newton from the start", newton.ms / ours.ms, _OVER_NEWTON[name], str(newton)),
        target("the same, if it has distmono's factorisation", tuned.ms / ours.ms, note=str(tuned)),
        target("over Newton from the nearest snapshot", nearest.ms / ours.ms, 5, str(nearest)),
        target("residuals a system", ours.residuals, 7, at_most=True),
        target("Jacobians a system", ours.jacobians, 0.3, at_most=True),
        target("CPU seconds to train", training.ms / 1e3),
    ]


def _over_one_leaf(name: str, study: NonlinearStudy) -> Table:
    one_leaf = study.with_one_leaf()
    return [target("over one leaf", one_leaf.ms / study.with_model[0].ms, 2, str(one_leaf))]


def _with_no_model(name: str, study: NonlinearStudy) -> Table:
    table = study.table[:_UNAIDED_SYSTEMS]
    ours, _ = study.solved(table, None)
    note = f"{len(table)} systems, each {ours}"
    return [target("with no model, over Newton", study.from_start.ms / ours.ms, 5, note)]


def _case(name: str, measure: Callable[[str, NonlinearStudy], Table], bench: Workbench) -> Tables:
    return {"targets": measure(name, NonlinearStudy.named(name, bench))}


_MEASURES = {"model": _with_model, "leaves": _over_one_leaf, "no-model": _with_no_model}

CASES = [
    PayoffCase(f"{name}/{kind}", partial(_case, name, measure), ("nonlinear",))
    for name in _OVER_NEWTON
    for kind, measure in _MEASURES.items()
]
