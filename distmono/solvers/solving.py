"""`solve`: one batch, in this process, through the GPUs or on a cluster."""

from functools import partial

import torch
from torch import Tensor

from distmono.core.arrays import Array
from distmono.core.devices import Device
from distmono.linalg import ALL
from distmono.solvers import placement, spreading
from distmono.solvers.learning import Knowledge
from distmono.solvers.method import Method
from distmono.solvers.newton.driver import solve_nonlinear
from distmono.solvers.newton.system import NonlinearSystem
from distmono.solvers.request import Learned, Request, check_kinds, rows_of, start_of
from distmono.solvers.solution import Solution
from distmono.solvers.solver import Solver, field_solution
from distmono.solvers.system import System


def solve(
    system: System | NonlinearSystem,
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

    With no model, a large batch of a `Family` learns a basis from its first solves, if that
    promises to pay, and answers the rest in it. A `Nonlinear` batch learns from its first solves
    too. Its methods are "auto", "learned", and "newton", which solves each system on its own.

    Tensors that require gradients give a `u` that carries them. If a system misses `rtol`, its
    status says why and there is a `ConvergenceWarning`.
    """
    request = Request(rtol, max_steps, history)
    if isinstance(system, NonlinearSystem):
        return solve_nonlinear(system, request, model, method, guess, device, field)
    check_kinds(system, model)
    start = start_of(system, guess)
    alone = partial(_solve_once, model, method, request)

    def on_the_mesh(part: System, own_start: Tensor | None) -> tuple[System, placement.Solved]:
        return _solve_fields(part, own_start, alone, device, history)

    if not field:
        solver = Solver(system, model=model, method=method, device=device)
        alone = partial(alone, knowledge=solver.knowledge)
        return solver.output_solution(
            solver.system, request, lambda part, rows: on_the_mesh(part, rows_of(start, rows))[1]
        )
    again = None
    if request.can_be_repeated(system, guess, method):
        again = partial(_solved_again, system, alone, device, history)
    system.check_room(1 if again else 2)
    system, solved = on_the_mesh(system, start)
    return field_solution(system, *solved, again)


def _solve_fields(
    system: System, start: Tensor | None, alone: spreading.SolveOnce, device: Device, history: bool
) -> tuple[System, placement.Solved]:
    """Solve on a cluster, through the GPUs or in one place; also return the batch as it lies."""
    places = placement.devices_for(system, device)

    def once(part: System, rows: slice = ALL) -> placement.Solved:
        return alone(part, rows_of(start, rows))

    if not history and (pieces := spreading.pieces(system)):
        return system, spreading.solved(system, start, pieces, alone, device)
    if placement.should_stream(system, places) and not history and not system.needs_gradient:
        return system, placement.streamed(system, places, once)
    system = system.to(places[0])
    return system, once(system)


def _solve_once(
    model: Learned | None,
    method: str | Method,
    request: Request,
    system: System,
    start: Tensor | None,
    knowledge: Knowledge | None = None,
) -> placement.Solved:
    solver = Solver(system, model=model, method=method)
    if knowledge is not None and solver.system.device.type == "cpu":
        solver.knowledge = knowledge
    solver.keeps_blocks = False
    return solver.fields(solver.system, request, start)


@torch.no_grad()
def _solved_again(
    system: System, alone: spreading.SolveOnce, device: Device, history: bool
) -> Tensor:
    return _solve_fields(system, None, alone, device, history)[1][0]
