"""The training solves, made in pieces that are kept, so that a stopped run resumes."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.errors import InputError
from distmono.solvers.newton import ordering
from distmono.solvers.newton.driver import MAX_STEPS
from distmono.solvers.newton.equations import Equations, Fault
from distmono.solvers.newton.kernel import MaternKernel
from distmono.solvers.newton.linearisation import norm
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.steps import SOLVED
from distmono.solvers.newton.sweep import Sweep, SweepOptions
from distmono.solvers.newton.system import Primer
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner

_PIECE = 16  # systems in a task
_GROWTH = 4  # of the number of solved systems, in a round
_PROBES = 2


class TrainingSet(NamedTuple):
    """The solved systems, coarse to fine, their `solutions`, and why any others failed."""

    primer: Primer
    solutions: np.ndarray
    failures: list[str]


@dataclass(frozen=True)
class _PieceSolver:
    equations: Equations
    rtol: float
    primer: Primer | None

    def __call__(self, piece: tuple[str, np.ndarray]) -> None:
        """Solve for a table of parameters, and write the results to a file."""
        file, table = piece
        shape, dtype = (len(table), self.equations.size), self.equations.dtype
        u, start = np.zeros(shape, dtype), np.zeros(shape, dtype)
        residuals, reasons = np.zeros(len(table)), [""] * len(table)
        for one in Sweep(self.equations, table, SweepOptions(self.rtol, MAX_STEPS), self.primer):
            if one.record.status in SOLVED:
                equation = self.equations.at(table[one.row])
                u[one.row], start[one.row] = one.u, equation.start()
                residuals[one.row] = norm(equation.residual(one.u))
            else:
                reasons[one.row] = one.record.reason
        files.write_json(f"{file}.json", reasons)
        files.write_arrays(file, {"u": u, "start": start, "residuals": residuals})


def most_pieces(count: int) -> int:
    """About how many pieces the last round of `count` systems has, which is the largest."""
    return math.ceil(count * (1 - 1 / _GROWTH) / _PIECE)


def solve_all(
    equations: Equations, table: np.ndarray, rtol: float, runner: Runner, folder: str
) -> TrainingSet:
    """Solve the systems of `table` in rounds, each helped by the earlier ones' solutions.

    The pieces do not depend on the runner, so neither do the solutions.
    """
    points = ordering.coordinates(table, equations.ranges)
    order, found, done = ordering.coarse_to_fine(points), None, 0
    pieces: dict[str, np.ndarray] = {}
    while done < len(table):
        rows = order[done : max(_PIECE, _GROWTH * done)]
        count = math.ceil(len(rows) / _PIECE)
        if count > 1:  # An even number, so that the last piece does not run alone.
            count += count % 2
        parts = ordering.compact_pieces(points[rows], count)
        new = {files.join(folder, f"{rows[part[0]]}.npz"): rows[part] for part in parts}
        missing = [(file, table[own]) for file, own in new.items() if not files.exists(file)]
        solver = _PieceSolver(equations, rtol, found.primer if found else None)
        # The first round is one piece, which this process solves while the workers start.
        list((runner if found else LocalRunner()).map("Solving snapshots", solver, missing))
        pieces, done = pieces | new, done + len(rows)
        found = _gathered(equations, table, order, pieces)
    assert found is not None
    return found


def _gathered(
    equations: Equations, table: np.ndarray, order: np.ndarray, pieces: dict[str, np.ndarray]
) -> TrainingSet:
    """Read the finished `pieces`, which give their rows of `table` by their files."""
    ranks = order.argsort()[np.concatenate(list(pieces.values()))]
    reasons = [reason for file in pieces for reason in files.read_json(f"{file}.json")]
    failures = [reason for reason in reasons if reason]
    if 2 * len(failures) > len(reasons):
        # The functions may be mended in a way that `probe` does not see.
        files.each(files.remove, list(pieces))
        raise InputError(
            f"{len(failures)} of {len(reasons)} training systems have no solution, so mend the "
            f"problem or narrow its ranges. The first: {failures[0]}"
        )
    kept = [place for place in ranks.argsort() if not reasons[place]]
    parts = files.each(files.read_arrays, list(pieces))
    u, start, residuals = (
        np.concatenate([part[name] for part in parts])[kept] for name in ("u", "start", "residuals")
    )
    solved, changes = table[order[ranks[kept]]], u - start
    points = ordering.coordinates(solved, equations.ranges)
    kernel = MaternKernel.spanning(points).fitted(points, changes)
    primer = Primer(equations.ranges, solved, changes, residuals, kernel, NewtonRouter())
    return TrainingSet(primer, u, failures)


def probe(equations: Equations, table: np.ndarray) -> Fields:
    """A few values of the user's functions, by which a change in their code is noticed."""
    values: Fields = {}
    noise = np.random.default_rng(0).standard_normal(equations.size)
    for number, row in enumerate(table[:_PROBES]):
        equation = equations.at(row)
        with suppress(Fault):
            start = values[f"start {number}"] = equation.start()
            values[f"residual {number}"] = equation.residual(start)
            u = start + 1e-3 * (abs(start).max() or 1) * noise
            values[f"nearby residual {number}"] = equation.residual(u)
            values[f"jacobian {number}"] = equation.jacobian(u) @ noise
    return {name: vector[None] for name, vector in values.items()}
