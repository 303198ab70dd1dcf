"""`solve`, and the solver that keeps its set-up for more right-hand sides."""

import math
import numbers
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array, as_double, as_numpy
from distmono.core.devices import Device
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.linalg import ALL, Rows, take
from distmono.solvers import accuracy, adjoint, loans, offers, outputs, placement, spreading
from distmono.solvers.batch import Assistance, Batch
from distmono.solvers.greedy import Leaves
from distmono.solvers.method import Method, Run, for_unfinished
from distmono.solvers.offers import Offer
from distmono.solvers.solution import Origin, Solution, as_given, complaint, solution_of
from distmono.solvers.state import check_needs
from distmono.solvers.system import System

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class Learned(Protocol):
    def assist(self, system: System, rtol: float | None) -> Assistance | None:
        """Return the model's help with a solve, or None if it has none to give.

        The help is limited to what is known to save time at `rtol`. If `rtol` is None, it is
        everything that the model can do.
        """

    def outputs(self, system: System, rtol: float) -> outputs.Verified | None:
        """Return the outputs that the model can verify without the mesh, or None if it cannot."""


def solve(
    system: System,
    *,
    rtol: float = 1e-8,
    model: Learned | None = None,
    method: str | Method = "auto",
    guess: Array | None = None,
    max_steps: int | None = None,
    history: bool = False,
    device: Device = "auto",
    field: bool = True,
) -> Solution:
    """Solve a batch of systems, each to a relative residual of `rtol`.

    Args:
        model: Gives a first guess and learned corrections, where they were measured to save time.
            Classical methods finish whatever it leaves, so it cannot spoil an answer.
        method: "auto" is the greedy router, which takes what promises the least cost. "learned"
            is the same, but uses the model even where that is slower. "multigrid", "transform",
            "direct", "factors", "mean", "aggregation", "amg", "ilu" or a `Method` is used alone.
        guess: Where to start, shaped like `u`.
        max_steps: For each system, over all methods.
        history: Whether to record each step's residual and corrector, which is slower.
        device: "cpu", "cuda" for every GPU, or "cuda:N". "auto" leaves tensors where they are, and
            takes a large batch of NumPy's arrays to the GPUs. Results come back as they were given.
        field: If false, only a `Family`'s `outputs` are kept, and `u` is None. With a model, they
            are computed and verified at a cost that does not depend on the mesh.

    Tensors that require gradients give a `u` that carries them. If a system misses `rtol`, its
    status says why and there is a `ConvergenceWarning`.
    """
    _check_kinds(system, model)
    check_options(rtol, max_steps)
    start = _start_of(system, guess)
    alone = partial(_solve_once, model, method, rtol, max_steps, history)

    def fields(part: System, rows: Rows = ALL) -> placement.Solved:
        return _solve_fields(part, _rows_of(start, rows), alone, device, history)[1]

    if not field:
        routed = method in ("auto", "learned") and not history
        return _output_solution(system, model if routed else None, rtol, fields, history, device)
    options = {"rtol": rtol, "max_steps": max_steps, "history": history}
    again = _repetition(system, guess, method, model=model, device=device, **options)
    system.check_room(1 if again else 2)
    system, solved = _solve_fields(system, start, alone, device, history)
    return _solution(system, *solved, again)


def _solve_fields(
    system: System, start: Tensor | None, alone: spreading.SolveOnce, device: Device, history: bool
) -> tuple[System, placement.Solved]:
    """Solve on a cluster, through the GPUs or in one place; also return the batch as it lies."""
    places = placement.devices_for(system, device)

    def once(part: System, rows: slice = ALL) -> placement.Solved:
        return alone(part, _rows_of(start, rows))

    if not history and (pieces := spreading.pieces(system)):
        return system, spreading.solved(system, start, pieces, alone, device)
    if placement.should_stream(system, places) and not history and not system.needs_gradient:
        return system, placement.streamed(system, places, once)
    system = system.to(places[0])
    return system, once(system)


def _solve_once(
    model: Learned | None,
    method: str | Method,
    rtol: float,
    max_steps: int | None,
    history: bool,
    system: System,
    start: Tensor | None,
) -> placement.Solved:
    solver = Solver(system, model=model, method=method)
    solver._keeps_blocks = False
    return solver._solve(solver._system, rtol, start, max_steps, history)


class Solver:
    """A solver for fixed matrices, whose set-up the first solve makes and later ones reuse.

    `model`, `method` and `device` are those of `solve`, but a solver keeps to one GPU. With "auto",
    an `f` on a GPU is solved on that GPU. A solver can be pickled, say to a Ray task; the set-up is
    then made again there, and comes out the same.
    """

    def __init__(
        self,
        system: System,
        *,
        model: Learned | None = None,
        method: str | Method = "auto",
        device: Device = "auto",
    ) -> None:
        _check_kinds(system, model)
        self._given, self._device, system = system, device, placement.placed(system, device)
        self._elsewhere: dict[torch.device, Solver] = {}
        self._system, self._model, self._method = system, model, method
        self._alone = method not in ("auto", "learned")
        self._offered: dict[int, list[Offer]] = {}
        self._methods: dict[str, Method] = {}
        if self._alone:
            self._named = method if isinstance(method, Method) else offers.named(method, system)
            for corrector in self._named.correctors:
                check_needs(corrector, system.matrix)
        self._runs: dict[tuple[str, bytes], Run] = {}
        self._keeps_blocks, self.expected_solves = True, 1
        self._transposed: Solver | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        ranked = sorted(
            self._offers_for(self._system, len(self._system)), key=lambda offer: offer.cost(8)
        )
        names = (offer.method.name for offer in ranked)
        return f"Solver({self._system}, by {' then '.join(names)})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._given, self._model, self._method, self._device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Solver.__init__(self, state[0], model=state[1], method=state[2], device=state[3])

    def solve(
        self,
        f: Array | None = None,
        *,
        boundary: Any = None,
        fixed: Array | None = None,
        rtol: float = 1e-8,
        guess: Array | None = None,
        max_steps: int | None = None,
        history: bool = False,
        field: bool = True,
    ) -> Solution:
        """Solve for the system's own data, or with new `f`, `boundary` or `fixed` values.

        They are given as to the problem's `system`. `fixed` must hold the same cells as before.
        """
        check_options(rtol, max_steps)
        solver = self._beside(f)
        system = solver._system.with_data(f, boundary, fixed)
        start = _start_of(system, guess)

        def fields(part: System, rows: Rows = ALL) -> placement.Solved:
            own = solver
            if part is not system and system.matrix.samples > 1:
                own = Solver(part, model=self._model, method=self._method)
            return own._solve(part, rtol, _rows_of(start, rows), max_steps, history)

        if not field:
            model = None if self._alone or history else self._model
            return _output_solution(system, model, rtol, fields, history, self._device)
        options = {"rtol": rtol, "max_steps": max_steps, "history": history}
        again = _repetition(
            system, guess, self._method, model=self._model, device=self._device, **options
        )
        system.check_room(1 if again else 2)
        return _solution(system, *fields(system), again)

    def _beside(self, f: Any) -> "Solver":
        """Return the solver to use for `f`: this one, or a copy on the GPU that holds `f`.

        A copy is made only if the device is "auto". It is kept, and has a set-up of its own.
        """
        if not isinstance(f, Tensor) or f.is_cpu or self._device != "auto":
            return self
        if f.device == self._given.device:
            return self
        with self._lock:
            if f.device not in self._elsewhere:
                there = self._given.to(f.device, home=f.device)
                self._elsewhere[f.device] = Solver(there, model=self._model, method=self._method)
            return self._elsewhere[f.device]

    def as_operator(self, rtol: float = 1e-8) -> "LinearOperator":
        """Return the inverse of the system's one matrix as a SciPy `LinearOperator`.

        Each product is a solve to `rtol`, on vectors of the unknowns in C order.
        """
        from scipy.sparse.linalg import LinearOperator

        matrix = self._system.matrix
        if matrix.samples > 1:
            raise InputError(f"an operator needs one matrix, but the system has {matrix.samples}")

        def invert(solver: Solver, columns: np.ndarray) -> np.ndarray:
            f = as_double(columns, "the vector").reshape(matrix.size, -1).T
            u = solver.invert(f.reshape(-1, *matrix.shape).to(matrix.device), rtol)
            return as_numpy(u.flatten(1).T)

        transposed = self._adjoint()
        return LinearOperator(
            (matrix.size, matrix.size),
            matvec=lambda columns: invert(self, columns),
            matmat=lambda columns: invert(self, columns),
            rmatvec=lambda columns: invert(transposed, columns),
            dtype=complex if matrix.dtype.is_complex else float,
        )

    def _solve(
        self,
        system: System,
        rtol: float,
        start: Tensor | None,
        max_steps: int | None,
        history: bool,
    ) -> placement.Solved:
        system.check_steady()
        with torch.no_grad():
            whole, u = system.blank()
            assistance = self._assistance(system, start, rtol)
            record = self._fill(u, system, assistance, rtol, max_steps, history)
        if system.needs_gradient:
            solved = self.differentiable(system, u, rtol)
            whole, u = system.blank()
            u.copy_(solved)
        return system.completed(whole), record

    def differentiable(self, system: System, u: Tensor, rtol: float) -> Tensor:
        """Attach adjoint gradients to `u`, which solves `system` with this solver's matrices."""
        transposed = self._adjoint()
        return adjoint.differentiable(system, u, lambda f: transposed.invert(f, rtol))

    def _assistance(self, system: System, start: Tensor | None, rtol: float) -> Assistance:
        forced, found = self._method == "learned", None
        if self._model is not None and not self._alone:
            found = self._model.assist(system, None if forced else rtol)
        if forced and found is None:
            raise InputError('the method "learned" needs a model trained for such systems')
        found = found or Assistance()
        if start is None:
            return found
        if start.is_complex() and not system.f.is_complex():
            raise InputError(f"guess must be shaped like u and of its kind, for {system}")
        return found._replace(start=start.to(system.f), name=None)

    def _fill(
        self,
        u: Tensor,
        system: System,
        assistance: Assistance,
        rtol: float,
        max_steps: int | None = None,
        history: bool = False,
    ) -> dict[str, Any]:
        """Write the solutions into `u`, and return the rest of a `Solution`."""
        used: dict[tuple[str, bytes], Run] = {}
        record = Batch(
            system=system,
            u=u,
            assistance=assistance,
            offers=partial(self._offers_for, system),
            prepared=partial(self._prepared, used),
            alone=self._alone,
            rtol=rtol,
            max_steps=max_steps,
            history=history,
        ).solve()
        with self._lock:  # Another `f` may be routed otherwise, and set-ups must not pile up.
            self._runs = {key: run for key, run in self._runs.items() if not key[1]} | used
        return record

    def _offers_for(self, system: System, samples: int) -> list[Offer]:
        if self._alone:
            return [Offer(self._named, setup=0, step=1, digits=1)]
        with self._lock, torch.no_grad():
            if samples not in self._offered:
                # A method that was set up before stays the same object, and keeps its analysis.
                self._offered[samples] = [
                    one._replace(method=self._methods.setdefault(one.method.name, one.method))
                    for one in offers.offers(system, self.expected_solves, samples)
                ]
            return self._offered[samples]

    def _prepared(
        self, used: dict[tuple[str, bytes], Run], method: Method, samples: np.ndarray, block: System
    ) -> Run:
        shared = self._system.matrix.samples == 1
        if not shared and not self._keeps_blocks:
            return for_unfinished(method, block)
        key = method.name, b"" if shared else samples.tobytes()
        with self._lock:
            if key not in self._runs:
                self._runs[key] = method.prepare(block)
            return used.setdefault(key, self._runs[key])

    def invert(self, f: Tensor, rtol: float) -> Tensor:
        """Solve for right-hand sides over the unknowns, (samples, *matrix.shape)."""
        return self.solve_unknowns(f, rtol)[0]

    def solve_unknowns(
        self, f: Tensor, rtol: float, start: Tensor | None = None, leaves: Leaves | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Solve as `invert` does, from an optional initial guess `start`.

        Returns the solutions, and a record of each sample's status, residual, steps and method.
        """
        matrix, home = self._system.matrix, f.device
        f = f.detach().to(matrix.device, torch.promote_types(f.dtype, matrix.dtype)).resolve_conj()
        u, start = torch.empty_like(f), None if start is None else start.to(f.device)
        record = self._fill(
            u, self._system.with_unknowns(f), Assistance(start, leaves=leaves), rtol
        )
        _warn_of_failures(record)
        return u.to(home), record

    def _adjoint(self) -> "Solver":
        matrix = self._system.matrix
        if (
            matrix.symmetric
            and not matrix.dtype.is_complex
            and (not self._alone or matrix.definite)
        ):
            return self
        if self._transposed is None:
            self._transposed = Solver(self._system.with_unknowns(self._system.f, matrix.adjoint()))
            self._transposed.expected_solves = self.expected_solves
        return self._transposed


def invert(system: System, rtol: float) -> Tensor:
    """Solve a batch for its unknowns, (samples, *matrix.shape), with no model and no learning."""
    return Solver(system).invert(system.f, rtol)


def _check_kinds(system: Any, model: Any) -> None:
    if not isinstance(system, System):
        raise InputError("solve takes a System: use System(matrix, f) or problem.system(...)")
    if model is not None and not hasattr(model, "assist"):
        raise InputError("model must be a loaded model: use distmono.load(folder)")


def _start_of(system: System, guess: Array | None) -> Tensor | None:
    with torch.no_grad():
        start = None if guess is None else system.unknowns_of(guess, "guess")
    if start is not None and len(start) not in (1, len(system)):
        raise InputError(f"guess must be shaped like u and of its kind, for {system}")
    return start


def _rows_of(start: Tensor | None, rows: Rows) -> Tensor | None:
    return None if start is None else take(start, rows)


def _output_solution(
    system: System,
    model: Learned | None,
    rtol: float,
    fields: outputs.SolvePart,
    history: bool,
    device: Device,
) -> Solution:
    outputs.check_outputs(system)
    system = placement.placed(system, device)
    verified = None if model is None else model.outputs(system, rtol)
    record = outputs.solved_outputs(system, verified, fields, history)
    _warn_of_failures(record)
    kept = record["outputs"].detach().clone()

    def refined(part: System, rows: Rows) -> Tensor:
        whole = fields(part, rows)[0].to(part.device)
        lacking = accuracy.correction(part, whole, _respond)
        return (whole + lacking.u).where(lacking.solved[:, None], math.nan)

    def error() -> Array:
        return system.like_input(outputs.estimated_error(system, kept, verified, refined))

    return outputs.OutputSolution(None, **as_given(system, record), _error=error)


def _solution(
    system: System, whole: Tensor, record: dict[str, Any], again: Callable[[], Tensor] | None
) -> Solution:
    _warn_of_failures(record)
    loan = None if again is None else loans.lend(whole, again)
    return solution_of(record, Origin(system, whole, _respond), loan)


def _repetition(
    system: System, guess: Array | None, method: str | Method, **options: Any
) -> Callable[[], Tensor] | None:
    """Return a function that repeats a solve, or None if the caller could change its outcome."""
    if guess is not None or isinstance(method, Method) or system.needs_gradient:
        return None
    return partial(_solved_again, system, method=method, **options)


@torch.no_grad()
def _solved_again(system: System, **options: Any) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        origin = solve(system, **options)._origin
    assert origin is not None
    return origin.whole


def _warn_of_failures(record: dict[str, Any]) -> None:
    if (record["status"] != "converged").any():
        warnings.warn(complaint(record["status"]), ConvergenceWarning, stacklevel=4)


def check_options(rtol: float, max_steps: int | None = None) -> None:
    if not (isinstance(rtol, numbers.Real) and 0 < rtol < math.inf):
        raise InputError(f"rtol must be a positive number, not {rtol!r}")
    if max_steps is not None and not (isinstance(max_steps, numbers.Integral) and max_steps > 0):
        raise InputError(f"max_steps must be a positive whole number, not {max_steps!r}")


def _respond(system: System, f: Tensor) -> accuracy.Response:
    """Solve for `f`, (samples, *matrix.shape), to estimate an error."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        u, record = Solver(system).solve_unknowns(f, accuracy.RTOL)
    solved = np.isin(record["status"], ["converged", "round-off"])
    return accuracy.Response(u, torch.from_numpy(solved).to(u.device))
