"""The solver that keeps its set-up, and what it has learned, for the next solve."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array
from distmono.core.devices import Device
from distmono.core.errors import ConvergenceWarning
from distmono.linalg import ALL, Rows
from distmono.solvers import accuracy, adjoint, loans, offers, outputs, placement
from distmono.solvers.batch import Assistance, Batch
from distmono.solvers.begun import Begun, at_the_leaves, from_answers
from distmono.solvers.first_try import KeptFactors
from distmono.solvers.greedy import Leaves
from distmono.solvers.inverse import inverse_operator
from distmono.solvers.learning import (
    FEWEST_BESIDE_A_MODEL,
    Knowledge,
    leaves_room_to_learn,
)
from distmono.solvers.method import Method, Run, for_unfinished
from distmono.solvers.next_system import at_once, next_system
from distmono.solvers.offers import Offer
from distmono.solvers.projection.estimator import Invert
from distmono.solvers.request import (
    Learned,
    Request,
    assistance_for,
    check_kinds,
    rows_of,
    start_of,
)
from distmono.solvers.solution import Origin, Solution, as_given, solution_of, warn_of_failures
from distmono.solvers.state import check_needs
from distmono.solvers.system import System

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_MOST_TO_KEEP_FACTORS = 2**20  # unknowns in all the matrices, for a solver that was not told to


class Solver:
    """A solver whose set-up the first solve makes and later ones reuse.

    It also keeps what it learns: the analysis of a pattern, the rates at which methods converge,
    and a basis for a `Family`. One that is used again and again moves to factors once they repay.

    `model`, `method` and `device` are those of `solve`, but a solver keeps to one GPU. With "auto",
    an `f` on a GPU is solved on that GPU. A solver can be pickled, say to a Ray task, and then
    starts afresh there.
    """

    def __init__(
        self,
        system: System,
        *,
        model: Learned | None = None,
        method: str | Method = "auto",
        device: Device = "auto",
    ) -> None:
        check_kinds(system, model)
        self._given, self._device, system = system, device, placement.placed(system, device)
        self._elsewhere: dict[torch.device, Solver] = {}
        self.system, self._model, self._method = system, model, method
        self._alone = method not in ("auto", "learned")
        self._offered: dict[int, list[Offer]] = {}
        self.knowledge = Knowledge()
        if self._alone:
            self._named = method if isinstance(method, Method) else offers.named(method, system)
            for corrector in self._named.correctors:
                check_needs(corrector, system.matrix)
        # By the method's name and the block's samples, which are empty if all share one matrix.
        self._runs: dict[tuple[str, bytes], Run] = {}
        self.keeps_blocks, self.expected_solves = True, 1
        self._solves = 0
        self._kept: KeptFactors | None = None
        self._transposed: Solver | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        ranked = sorted(
            self._offers_for(self.system, len(self.system)), key=lambda offer: offer.cost(8)
        )
        names = (offer.method.name for offer in ranked)
        return f"Solver({self.system}, by {' then '.join(names)})"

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
        weights: Array | None = None,
        parameters: Any = None,
        matrix: Any = None,
        rtol: float = 1e-8,
        guess: Array | None = None,
        max_steps: int | None = None,
        history: bool = False,
        field: bool = True,
    ) -> Solution:
        """Solve the solver's own system, or one in which the given values replace its own.

        They are given as to the problem's `system`, and hold for this call only. `fixed` must hold
        the same cells as before. `weights` or `parameters` give other systems of a `Family`, and
        `matrix` new values for a SciPy matrix, or for a list of them.
        """
        request = Request(rtol, max_steps, history)
        is_next = weights is not None or parameters is not None
        is_plain = not history and all(one is None for one in (boundary, fixed, matrix, guess))
        if is_plain and is_next and f is None and self.knowledge.sequence:
            family = self._given.problem
            found = at_once(family, weights, parameters, rtol, field, self.knowledge, _respond)
            if found is not None:
                return found
        if is_plain and self._kept and field and not is_next and max_steps is None:
            found = self._kept.solve(self.system, f, rtol, _respond)
            if found is not None:
                return found
        if not is_next and matrix is None:
            solver = self._beside(f)
        else:
            solver = self._alike(next_system(self._given, weights, parameters, matrix, f))
            if is_next:
                self.knowledge.sequence += len(solver.system)
        system = solver.system.with_data(f, boundary, fixed)
        start = start_of(system, guess)

        def fields(part: System, rows: Rows = ALL) -> placement.Solved:
            own = solver if part is system or system.matrix.samples == 1 else solver._alike(part)
            return own.fields(part, request, rows_of(start, rows))

        if not field:
            return solver.output_solution(system, request, fields)
        again = None
        # A solver that has learned a basis would not find the same u again.
        if system.shares is None and request.can_be_repeated(system, guess, self._method):
            known = dict(self.knowledge.rates), solver.expected_solves
            again = partial(_solved_again, system, self._model, self._method, *known, request)
        system.check_room(1 if again else 2)
        return field_solution(system, *fields(system), again)

    def _alike(self, system: System) -> "Solver":
        """Return a solver for one solve of `system`, with this one's options and knowledge."""
        other = Solver(system, model=self._model, method=self._method, device=self._device)
        other.knowledge, other.keeps_blocks = self.knowledge, False
        return other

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
        return inverse_operator(self.system.matrix, self.invert, self._adjoint().invert, rtol)

    def fields(self, system: System, request: Request, start: Tensor | None) -> placement.Solved:
        """Solve a batch with this solver's matrices, for whole fields and a record of the solve."""
        system.check_steady()
        with torch.no_grad():
            whole, u = system.blank()
            assistance = self._assistance(system, start, request.rtol)
            begun = None
            if self._is_free(request) and start is None:
                begun = at_the_leaves(u, assistance, request.rtol) or self.knowledge.fields(
                    system, assistance, request.rtol, u, self._inverse_alike
                )
            if begun is None:
                record = self._fill(u, system, assistance, request)
            else:
                record = self._finished(u, system, begun, request)
        if system.needs_gradient:
            solved = self.differentiable(system, u, request.rtol)
            whole, u = system.blank()
            u.copy_(solved)
        return system.completed(whole), record

    def output_solution(
        self, system: System, request: Request, fields: outputs.SolvePart
    ) -> Solution:
        """Solve for the outputs alone. `fields` solves on the mesh whatever no basis can verify."""
        outputs.check_outputs(system)
        verified = None
        if self._is_free(request) and self._model is not None:
            verified = self._model.outputs(system, request.rtol)
        if self._is_free(request) and outputs.misses_most(verified):
            some = system.select(slice(FEWEST_BESIDE_A_MODEL))
            if leaves_room_to_learn(self._assistance(some, None, request.rtol), some, request.rtol):
                learned = self.knowledge.outputs(system, request.rtol, self._inverse_alike)
                verified = verified if outputs.misses_most(learned) else learned
        record = outputs.solved_outputs(system, verified, fields, request.history)
        kept = record["outputs"].detach().clone()

        def refined(part: System, rows: Rows) -> Tensor:
            return outputs.corrected(part, fields(part, rows)[0].to(part.device), _respond)

        def error() -> Array:
            return system.like_input(outputs.estimated_error(system, kept, verified, refined))

        solution = outputs.OutputSolution(None, **as_given(system, record), _error=error)
        if not solution.converged.all():
            warn_of_failures({"status": solution.status})
        return solution

    def _is_free(self, request: Request) -> bool:
        """Whether a sample may be finished in a basis, with no step on the mesh to record."""
        return not self._alone and not request.history

    def _inverse_alike(self, system: System) -> Invert:
        other = Solver(system, device="cpu")
        if type(system.matrix) is type(self.system.matrix):
            other.knowledge = self.knowledge
        return other.invert

    def _finished(
        self, u: Tensor, system: System, begun: Begun, request: Request
    ) -> dict[str, Any]:
        """Let the router finish the samples that a basis has left, and return the whole record."""
        if begun.converged.all():
            return begun.record
        rest = torch.from_numpy(np.flatnonzero(~begun.converged))
        part, own = system.select(rest).renumbered(), u if len(rest) == len(u) else u[rest]
        if begun.answered is None:
            assistance = self._assistance(part, None, request.rtol)
        else:
            assistance = from_answers(begun.answered[~begun.converged], own)
        new = self._alike(part)._fill(own, part, assistance, request)
        if own is not u:
            u[rest] = own
        return outputs.merged_records(begun.record, rest, new)

    def differentiable(self, system: System, u: Tensor, rtol: float) -> Tensor:
        """Attach adjoint gradients to `u`, which solves `system` with this solver's matrices."""
        transposed = self._adjoint()
        return adjoint.differentiable(system, u, lambda f: transposed.invert(f, rtol))

    def _assistance(self, system: System, start: Tensor | None, rtol: float) -> Assistance:
        model = None if self._alone else self._model
        return assistance_for(system, start, rtol, model, forced=self._method == "learned")

    def _fill(
        self,
        u: Tensor,
        system: System,
        assistance: Assistance,
        request: Request,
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
            rates=self.knowledge.rates,
            rtol=request.rtol,
            max_steps=request.max_steps,
            history=request.history,
        ).solve()
        with self._lock:  # Another `f` may be routed otherwise, and set-ups must not pile up.
            shared = {key: run for key, run in self._runs.items() if key[1] == b""}
            self._runs = shared | used
            self._count_a_solve()
            self._keep_factors(used)
        return record

    def _keep_factors(self, used: dict[tuple[str, bytes], Run]) -> None:
        """Send later loads straight to one plain matrix's factors, if those alone were `used`."""
        system = self.system
        if self._kept is not None or not self.keeps_blocks or self._model is not None:
            return
        is_plain = system.problem is None and system.grid is None and not system.matrix.parts
        if is_plain and system.matrix.samples == 1 and len(used) == 1:
            (((name, _), run),) = used.items()
            if name in ("factors", "direct") and not self._alone:
                self._kept = KeptFactors(offers.named(name, system), run)

    def _count_a_solve(self) -> None:
        """Expect as many solves to come as there have been, so that a dearer set-up may repay.

        The methods are priced again whenever that number has doubled.
        """
        self._solves += 1
        unknowns = self.system.matrix.samples * self.system.unknowns
        if self._solves >= 2 * self.expected_solves and unknowns <= _MOST_TO_KEEP_FACTORS:
            self.expected_solves = self._solves
            self._offered.clear()

    def _offers_for(self, system: System, samples: int) -> list[Offer]:
        if self._alone:
            return [Offer(self._named, setup=0, step=1, digits=1)]
        with self._lock:
            if samples not in self._offered:
                self._offered[samples] = self.knowledge.offers(
                    system, self.expected_solves, samples
                )
            return self._offered[samples]

    def _prepared(
        self, used: dict[tuple[str, bytes], Run], method: Method, samples: np.ndarray, block: System
    ) -> Run:
        shared = self.system.matrix.samples == 1
        if not shared and not self.keeps_blocks:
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
        matrix, home = self.system.matrix, f.device
        f = f.detach().to(matrix.device, torch.promote_types(f.dtype, matrix.dtype)).resolve_conj()
        u, start = torch.empty_like(f), None if start is None else start.to(f.device)
        record = self._fill(
            u, self.system.with_unknowns(f), Assistance(start, leaves=leaves), Request(rtol)
        )
        warn_of_failures(record)
        return u.to(home), record

    def _adjoint(self) -> "Solver":
        matrix = self.system.matrix
        is_own_adjoint = matrix.symmetric and not matrix.dtype.is_complex
        if is_own_adjoint and (not self._alone or matrix.definite):
            return self
        if self._transposed is None:
            self._transposed = Solver(self.system.with_unknowns(self.system.f, matrix.adjoint()))
            self._transposed.expected_solves = self.expected_solves
        return self._transposed


def inverse(system: System) -> Invert:
    """The inverse of a batch's matrices, with no model and no learning."""
    return Solver(system).invert


def field_solution(
    system: System, whole: Tensor, record: dict[str, Any], again: Callable[[], Tensor] | None
) -> Solution:
    """Build the result of a solve. `again` finds the same fields anew, if they can be lent."""
    warn_of_failures(record)
    loan = None if again is None else loans.lend(whole, again)
    return solution_of(record, Origin(system, whole, _respond), loan)


@torch.no_grad()
def _solved_again(
    system: System,
    model: Learned | None,
    method: str | Method,
    rates: dict[str, float],
    expected_solves: int,
    request: Request,
) -> Tensor:
    """Repeat a solve, by a new solver that knows what the first knew then."""
    twin = Solver(system, model=model, method=method)
    twin.knowledge.rates |= rates
    twin.expected_solves = expected_solves
    return twin.fields(twin.system, request, None)[0]


def _respond(system: System, f: Tensor) -> accuracy.Response:
    """Solve for `f`, (samples, *matrix.shape), to estimate an error."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        u, record = Solver(system).solve_unknowns(f, accuracy.RTOL)
    solved = np.isin(record["status"], ["converged", "round-off"])
    return accuracy.Response(u, torch.from_numpy(solved).to(u.device))
