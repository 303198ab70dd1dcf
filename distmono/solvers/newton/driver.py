"""`solve` for a nonlinear batch: its options, its pieces on a cluster, and its result."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.arrays import Array, as_double, as_numpy, needs_gradient
from distmono.core.devices import Device
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.solvers.newton import ordering, sensitivity
from distmono.solvers.newton.equations import Equations
from distmono.solvers.newton.result import NonlinearSolution, columns_of, complaint
from distmono.solvers.newton.sample import SampleRecord
from distmono.solvers.newton.steps import SOLVED
from distmono.solvers.newton.sweep import Sweep, SweepOptions, is_current
from distmono.solvers.newton.system import NonlinearSystem, Primer
from distmono.solvers.request import Request
from distmono.solvers.solution import CONVERGED
from distmono.work import remote

MAX_STEPS = 1000
"""The default limit on a sample's steps, those of continuation included."""

_METHODS = "auto", "learned", "newton"
_WORTH_A_TASK = 4  # samples; each piece pays for a start with no solved neighbour


class SolvedPiece(NamedTuple):
    """For each sample, its unknowns or else its outputs, and its record."""

    kept: np.ndarray
    records: list[SampleRecord]


@dataclass(frozen=True)
class SweepTask:
    """A picklable function that solves for a table of parameters, with any guesses.

    Given the matrix `outputs`, it keeps only those.
    """

    equations: Equations
    options: SweepOptions
    primer: Primer | None = None
    outputs: scipy.sparse.csr_array | None = None

    def __call__(self, piece: tuple[np.ndarray, np.ndarray | None]) -> SolvedPiece:
        table, guesses = piece
        kept, records = self.blank(len(table)), {}
        for row, u, record in Sweep(self.equations, table, self.options, self.primer, guesses):
            kept[row] = u if self.outputs is None else self.outputs @ u
            records[row] = record
        return SolvedPiece(kept, [records[row] for row in range(len(table))])

    def blank(self, samples: int) -> np.ndarray:
        size, dtype = self.equations.size, self.equations.dtype
        if self.outputs is not None:
            size, dtype = self.outputs.shape[0], np.result_type(dtype, self.outputs.dtype)
        memory.require(2 * samples * size * dtype.itemsize, f"solving {samples:,} systems")
        return np.empty((samples, size), dtype)


def solve_nonlinear(
    system: NonlinearSystem,
    request: Request,
    model: Any,
    method: Any,
    guess: Array | None,
    device: Device,
    field: bool,
) -> NonlinearSolution:
    """Do the work of `solve`, whose options these are."""
    if method not in _METHODS:
        raise InputError(f"a nonlinear problem's methods are {', '.join(_METHODS)}, not {method!r}")
    if str(device) not in ("auto", "cpu"):
        raise InputError(f"a nonlinear problem is solved on the CPU, not on {device}")
    if not field and system.outputs is None:
        raise InputError("field=False keeps only outputs, so it needs a Nonlinear with outputs=")
    guesses, table = _guesses(system, guess), as_numpy(system.table)
    options = SweepOptions(request.rtol, request.max_steps or MAX_STEPS, alone=method == "newton")
    task = SweepTask(system.equations, options, _primer(system, model, method))
    keeps_u = field or needs_gradient(system.table)

    outputs = None if system.outputs is None else system.outputs.matrix
    kept, records = _spread(task if keeps_u else replace(task, outputs=outputs), table, guesses)
    columns = columns_of(records, request.history)
    solved = np.isin(columns["status"], SOLVED)
    if (columns["status"] != CONVERGED).any():
        message = complaint(columns["status"], columns["reason"])
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def error() -> Array:
        u = kept if keeps_u else _spread(task, table, guesses).kept
        return system.like_input(_errors(system, u, solved, None if field else outputs))

    u = None
    if keeps_u:
        values = _returned(system, kept, solved)
        u = system.like_input(values[0] if system.single else values.T) if field else None
        if system.outputs is not None:
            columns["outputs"] = system.outputs(values)
    else:
        columns["outputs"] = torch.from_numpy(kept)
    columns |= {name: system.like_input(x) for name, x in columns.items() if isinstance(x, Tensor)}
    return NonlinearSolution(u, **columns, _error=error)


def _primer(system: NonlinearSystem, model: Any, method: str) -> Primer | None:
    """The model's primer, if it has one for these equations as they now are."""
    if model is not None and not hasattr(model, "primer"):
        raise InputError("model must be a loaded model: use distmono.load(folder)")
    primer = None if model is None or method == "newton" else model.primer(system.equations)
    if primer is not None and is_current(primer, system.equations):
        return primer
    if method == "learned":
        raise InputError(
            'the method "learned" needs a model trained for this problem: with its parameters\' '
            "names and its size, and with solutions that satisfy its residual"
        )
    return None


def _guesses(system: NonlinearSystem, guess: Array | None) -> np.ndarray | None:
    """The caller's guess as (samples, unknowns)."""
    if guess is None:
        return None
    n, dtype = system.equations.size, system.equations.dtype
    columns = as_numpy(as_double(guess, "guess"))
    has_the_shape = columns.shape in ((n,), (n, 1), (n, len(system)))
    if not (has_the_shape and np.can_cast(columns.dtype, dtype)):
        raise InputError(f"guess must be shaped like u and of its kind, for {system}")
    return np.broadcast_to(columns.reshape(n, -1).T.astype(dtype, order="C"), (len(system), n))


def _spread(task: SweepTask, table: np.ndarray, guesses: np.ndarray | None) -> SolvedPiece:
    """Solve here or, inside a `cluster`, as a task for each compact piece of the batch."""
    cluster = remote.current()
    count = 1 if cluster is None else min(cluster.room(), len(table) // _WORTH_A_TASK)
    if cluster is None or count < 2:
        return task((table, guesses))
    pieces = ordering.compact_pieces(ordering.coordinates(table, task.equations.ranges), count)
    items = [(table[rows], None if guesses is None else guesses[rows]) for rows in pieces]
    kept, records = task.blank(len(table)), dict[int, SampleRecord]()
    for rows, piece in zip(pieces, cluster.runner.map("Solving", task, items), strict=True):
        kept[rows] = piece.kept
        records.update(zip(rows.tolist(), piece.records, strict=True))
    return SolvedPiece(kept, [records[row] for row in range(len(table))])


def _returned(system: NonlinearSystem, u: np.ndarray, solved: np.ndarray) -> Tensor:
    """A copy of `u` that the caller may change, with gradients if the parameters need them."""
    if needs_gradient(system.table):
        return sensitivity.differentiable(
            system.equations, system.table, torch.from_numpy(u), solved
        )
    return torch.from_numpy(u.copy())


def _errors(
    system: NonlinearSystem,
    u: np.ndarray,
    solved: np.ndarray,
    outputs: scipy.sparse.csr_array | None,
) -> Tensor:
    """The relative error of each `u`, or of its `outputs`, by the size of one more Newton step."""
    errors, table = np.full(len(u), math.inf), as_numpy(system.table)
    for row in np.flatnonzero(solved):
        lacking = sensitivity.newton_step(system.equations.at(table[row]), u[row])
        if lacking is not None:
            pair = (u[row], lacking) if outputs is None else (outputs @ u[row], outputs @ lacking)
            errors[row] = sensitivity.relative_error(*pair)
    return torch.from_numpy(errors)
