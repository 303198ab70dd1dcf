"""The ways in which a model's parts can help a solve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from distmono.solvers import Method, System
from distmono.solvers.solver import Assistance
from distmono.solvers.updates import Guarded

if TYPE_CHECKING:
    from distmono.model.model import Model

PATHS = {
    "mixture": "the mixture's first guess, then the classical method",
    "hybrid": "the LSTM router with the neural corrector, after any mixture's guess",
    "coarse": "a leaf's coarse space gives the first guess, then the classical method",
    "routed": "the same guess, then the cost-aware router over both correctors",
}


@dataclass(frozen=True)
class Forced:
    """A model that takes one path, whatever its verdict says."""

    model: "Model"
    path: str

    def assist(self, system: System, rtol: float | None) -> Assistance | None:
        return follow(self.model, self.path, system)


def follow(model: "Model", path: str, system: System) -> Assistance | None:
    """What one of the `PATHS` adds to a solve, if the model has it for `system`."""
    if path in ("coarse", "routed"):
        if model.coarse is None or (start := model.coarse.guess(system)) is None:
            return None
        if path == "coarse":
            return Assistance(start, "coarse")
        correctors = model.coarse.correctors(system)
        routed = Method(correctors, model.coarse.router, max_steps=40, name="routed")
        return Assistance(start, "coarse", routed)
    method = model.hybrid.method(system) if model.hybrid and path == "hybrid" else None
    if path == "hybrid" and method is None:
        return None
    if (guess := mixture_guess(model, system)) is None:
        return None if method is None else Assistance(method=method)
    start = system.unknowns_of(guess.nan_to_num(0, 0, 0), "the guess").to(system.f)
    # A line search scales the guess to this `f`, and to nothing if it is rubbish.
    start = Guarded(system.matrix).step(system.f, start.expand_as(system.f))[0]
    return Assistance(start, "mixture", method)


def mixture_guess(model: "Model", system: System) -> Tensor | None:
    """A first guess, (samples or 1, *grid.shape), if the mixture learned `system`'s problem."""
    mono, ours, theirs = model.mono, model.problem, system.problem
    if mono is None or ours is None or theirs is None or ours.name != theirs.name:
        return None
    grid, source, target = theirs.grid, mono.source.space, mono.target.space
    x = system.fields.get(theirs.pair[0])
    same_domain = (ours.grid.boundary, ours.grid.extent) == (grid.boundary, grid.extent)
    scalar = all(s.channels == 1 and s.grid.ndim == grid.ndim for s in (source, target))
    if x is None or x.is_complex() or not same_domain or not scalar:
        return None
    # The training data's points may have been placed otherwise than a solver's.
    y = mono.answer(grid.resample(x.detach(), source.grid), judged=False).y
    return target.grid.resample(y.reshape(-1, *target.grid.shape).double(), grid)
