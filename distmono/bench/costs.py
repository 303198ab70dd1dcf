"""Fit the table of costs in `solvers.costs` to timings on this machine.

Every modelled cost is linear in the table. So pricing a piece of work by a table with a single
entry of one gives that entry's count, and no formula is written twice.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, fields
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch

from distmono.bench.payoff import families
from distmono.core.errors import ConvergenceWarning
from distmono.core.grid import Grid
from distmono.core.threads import threads
from distmono.job.report import Report, Row
from distmono.linalg import Affine
from distmono.problems import Darcy, Helmholtz, Poisson, Transport
from distmono.solvers import System, offers, solve
from distmono.solvers.costs import COMPLEX, COSTS, Costs
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.costs import projection, verification
from distmono.solvers.projection.projected import Projected
from distmono.work.progress import Progress
from distmono.work.timing import Stopwatch

_TURNS = 3
_HOPELESS = 10  # A method that is modelled as so many times dearer than the best is not timed.
_PULL = 0.5  # Changing an entry by its own size weighs as much as this relative error in a timing.
_RANKS = (16, 48, 128)

_ENTRIES = fields(Costs)
_UNIT_TABLES = [Costs(*row) for row in np.eye(len(_ENTRIES)).tolist()]
# What any solve costs for its call and for each unknown. It sways no choice, and so has no entry.
_OVERHEADS = (2e6, 20.0)


class Measurement(NamedTuple):
    """The time of a piece of work, and its `counts` of the table's units and of the overheads."""

    case: str
    work: str
    is_complex: bool
    counts: np.ndarray
    nanoseconds: float


def run(out: str, progress: Progress, sizes: int) -> list[Row]:
    """Measure, fit, write the report to `out`, and return a row for each entry of the table.

    `sizes` is how many sizes of each case to time, from the smallest up.
    """
    cases, measured = dict(_cases(sizes)), list[Measurement]()
    with threads(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for done, (case, system) in enumerate(cases.items()):
            progress("Timing", done, len(cases))
            measured += [*_solves(case, system), *_guesses(case, system)]
    progress("Timing", len(cases), len(cases))

    table = np.array([*astuple(COSTS), *_OVERHEADS])
    real = [one for one in measured if not one.is_complex]
    found = fit(real, table)
    slowness = COMPLEX * _best_factor([one for one in measured if one.is_complex], found)
    rows: list[Row] = [
        {"cost": entry.name, "unit": f"ns / {entry.metadata['unit']}", "table": old, "fitted": new}
        for entry, old, new in zip(_ENTRIES, table.tolist(), found.tolist(), strict=False)
    ]
    rows.append({"cost": "COMPLEX", "unit": "factor", "table": COMPLEX, "fitted": slowness})

    report = Report("Costs")
    report.text(
        f"Each timing is the least CPU time of {_TURNS} runs on one thread. Only the ratios of the "
        "costs matter, and one that the timings do not determine keeps its ratio to the others."
    )
    report.table(rows)
    report.heading("Timings")
    report.table(
        [
            {
                "case": one.case,
                "work": one.work,
                "measured ms": one.nanoseconds / 1e6,
                "by the table": float(one.counts @ table) / 1e6,
                "by the fit": float(one.counts @ found) / 1e6,
            }
            for one in measured
        ]
    )
    report.write(out, rows)
    return rows


def fit(measured: Sequence[Measurement], table: np.ndarray, pull: float = _PULL) -> np.ndarray:
    """Return the non-negative costs with the least squared relative error in the timings.

    Counts such as the unknowns and the entries rise together, so timings leave some combinations of
    costs open. A weak `pull` towards `table`, scaled to this machine's speed, settles those.
    """
    prior = table * _best_factor(measured, table)
    shares = np.array([one.counts * prior / one.nanoseconds for one in measured])
    equations = np.vstack([shares, pull * np.eye(len(prior))])
    wanted = np.concatenate([np.ones(len(shares)), np.full(len(prior), pull)])
    return prior * scipy.optimize.nnls(equations, wanted)[0]


def _best_factor(measured: Sequence[Measurement], table: np.ndarray) -> float:
    """Return the one factor on all of `table` that gives the least squared relative error."""
    ratios = np.array([one.counts @ table / one.nanoseconds for one in measured])
    return float(ratios.sum() / np.square(ratios).sum())


def _solves(case: str, system: System) -> Iterator[Measurement]:
    """Time each method on offer. Two tolerances tell an iteration's set-up from its steps."""
    offered = offers.offers(system)
    priced = [offers.offers(system, costs=table) for table in _UNIT_TABLES]
    cheapest, samples = min(offer.cost(8) for offer in offered), len(system)
    for place, offer in enumerate(offered):
        if offer.cost(8) > _HOPELESS * cheapest:
            continue
        setup, step = np.array([(one[place].setup, one[place].step) for one in priced]).T
        for rtol in [1e-8] if offer.exact else [1e-2, 1e-8]:
            # By its name a method is made anew, and so keeps no set-up from the last run.
            work = partial(solve, system, method=offer.method.name, rtol=rtol, device="cpu")
            steps = float(work().steps.sum())
            counts = np.array([*(samples * setup + steps * step), 1, samples * system.unknowns])
            name = f"{offer.method.name} to {rtol:.0e}"
            yield Measurement(case, name, system.f.is_complex(), counts, _nanoseconds(work))


def _guesses(case: str, system: System) -> Iterator[Measurement]:
    """Time the check of a guess and, for a family, solves in bases of a few ranks."""
    matrix, samples, f = system.matrix, len(system), system.f.contiguous()
    if samples < 8 or not (matrix.grid or isinstance(matrix, Affine)):
        return

    def measured(name: str, price: Callable[..., float], work: Callable[[], object]) -> Measurement:
        counts = [samples * price(costs=table) for table in _UNIT_TABLES]
        work()
        return Measurement(
            case, name, f.is_complex(), np.array([*counts, 0, 0]), _nanoseconds(work)
        )

    def check() -> None:
        matrix.best_constant(f)
        matrix.measure(f, f)

    yield measured("check", partial(verification, matrix), check)
    if isinstance(matrix, Affine):
        for rank in _RANKS:
            price = partial(projection, matrix, len(matrix.terms), rank, samples)
            yield measured(f"rank {rank}", price, _solve_in_a_random_basis(matrix, rank))


def _solve_in_a_random_basis(matrix: Affine, rank: int) -> Callable[[], object]:
    random = partial(torch.randn, dtype=matrix.dtype, generator=torch.Generator().manual_seed(0))
    halves, loads = random(len(matrix.terms), rank, rank), random(matrix.samples, rank)
    equations = Projected(halves + halves.mT + rank * torch.eye(rank), loads[:1])
    basis = Basis(random(rank, matrix.size), equations)
    return lambda: basis.expand(equations.solve(matrix.weights, loads))


def _nanoseconds(work: Callable[[], object]) -> float:
    watch = Stopwatch(time.thread_time)
    for _ in range(_TURNS):
        with watch:
            work()
    return 1e9 * min(watch.laps)


def _cases(sizes: int) -> Iterator[tuple[str, System]]:
    rng = np.random.default_rng(0)
    for level in range(sizes):
        side, edge = 48 * 2**level + 1, round(13 * 1.6**level)
        for shape in [(side, side), (edge, edge, edge)]:
            grid, size = Grid(shape), "x".join(map(str, shape))
            a = rng.uniform(1, 10, (8, *shape))
            yield f"Darcy {size}", Darcy(grid).system(a, 1.0)
            yield f"Poisson {size}", Poisson(grid).system(f=a)
            yield f"transport {size}", Transport(grid).system(a / 100, {"x": 1.0}, f=1.0)
            yield f"Helmholtz {size}", Helmholtz(grid).system(k=side / 6 + a / 10, f=1.0)
            network = Darcy(grid).system(a[0], 1.0).matrix.to_scipy()
            yield f"network {size}", System(network, np.ones(network.shape[0]))
        disc, sweep = families.sectors(3, 4 + level), families.sweep(4 + level)
        batch = disc.system(**disc.draw(64, 0))
        yield f"discs of {batch.unknowns}", batch
        yield f"one disc of {batch.unknowns}", System(batch.matrix.to_scipy(), batch.f[0].numpy())
        yield f"sweep of {batch.unknowns}", sweep.system(**sweep.draw(16, 0))
