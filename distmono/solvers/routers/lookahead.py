"""Routers that look one step ahead: they try every corrector, and so need no training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.arrays import dot, norm, per_sample, ratio
from distmono.core.devices import resident
from distmono.core.errors import InputError
from distmono.solvers.state import Choose, State
from distmono.solvers.system import System


@dataclass(frozen=True)
class Energy:
    """Tries every corrector, and takes the one that lowers the error's energy norm the most.

    That needs no solution: a correction `d` lowers the squared norm by `2 d.r - d.Ad`. A matrix
    that is not definite has no energy norm, so the residual norm is used instead.
    """

    def start(self, system: System) -> Choose:
        def gain(correction: Tensor, state: State) -> Tensor:
            along, curvature = _line(correction, state)
            if state.update == "plain":
                return 2 * along.real - curvature
            return ratio(along.abs().square(), curvature)

        return lambda state: torch.stack([gain(d, state) for d in state.trials()], 1).argmax(1)


@dataclass(frozen=True, eq=False)
class Oracle:
    """The greedy-router paper's Algorithm 1: takes the corrector that leaves the least error.

    Args:
        solution: The exact solutions, shaped like `system.f`. They belong to one batch, so the
            oracle serves for training and comparison, not for solving.
    """

    solution: Tensor

    def start(self, system: System) -> Choose:
        known = self.solution
        whole = len(known) == len(system)
        if known.shape[1:] != system.f.shape[1:] or not (
            whole or system.numbers.max() < len(known)
        ):
            raise InputError(
                f"the oracle knows solutions of shape {tuple(known.shape)}, "
                f"which are not those of systems of shape {tuple(system.f.shape)}"
            )
        solution = known if whole else known[system.numbers]  # a solver works block by block
        return lambda state: costs(state, error(state, solution)).argmin(1)


def error(state: State, solution: Tensor) -> Tensor:
    """The iterates' errors, (samples, *matrix.shape), without any part in the null space."""
    return state.system.matrix.project(resident(solution, state.u.device) - state.u)


def costs(state: State, error: Tensor) -> Tensor:
    """The squared Euclidean error that each corrector would leave, (samples, correctors).

    A Krylov update is judged by its line search alone.
    """

    def change(correction: Tensor) -> Tensor:
        if state.update == "plain":
            return correction
        return per_sample(ratio(*_line(correction, state)), correction) * correction

    return torch.stack([norm(error - change(d)) for d in state.trials()], dim=1).square()


def _line(correction: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """Return the slope and curvature of the line search along a correction d, each (samples,).

    They are `d.r` and `d.Ad` for a definite matrix, and otherwise `Ad.r` and `Ad.Ad`.
    """
    matrix = state.system.matrix
    image = matrix.apply(correction)
    test = correction if matrix.definite else image
    return dot(test, state.residual), dot(test, image).real
