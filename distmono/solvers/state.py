"""Correctors, routers, and the one step that solving, training and benchmarks share."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, cast

import torch
from torch import Tensor

from distmono.core.arrays import norm, per_sample
from distmono.core.errors import InputError
from distmono.linalg import ALL, Matrix, Product, Rows, Stencil
from distmono.linalg.matrix import PROPERTIES
from distmono.solvers.system import System
from distmono.solvers.updates import UPDATES

Correct: TypeAlias = Product
"""`correct(residual, rows)`: the corrections for the residuals of the samples `rows`."""

Choice: TypeAlias = int | Tensor
"""A corrector's index in its ensemble: an int for all samples, or a tensor, (samples,)."""


Choose: TypeAlias = Callable[["State"], Choice]


class Corrector(Protocol):
    """Turns a residual into a correction. An attribute `needs` may list `matrix.PROPERTIES`."""

    def prepare(self, system: System) -> Correct:
        """Do the set-up. It may use the matrices and the coefficients, but not `f`."""


class Router(Protocol):
    """Chooses a corrector for each sample at each step."""

    def start(self, system: System) -> Choose:
        """Return `choose(state)`, which may remember the earlier steps of this one solve."""


def check_needs(corrector: Corrector, matrix: Matrix) -> None:
    for name in getattr(corrector, "needs", ()):
        if not getattr(matrix, name):
            raise InputError(
                f"{type(corrector).__name__} needs {PROPERTIES[name]}; "
                'the methods "auto", "amg" and "direct" take any system'
            )


def stencil_for(corrector: Corrector, system: System) -> Stencil:
    """Check the `needs` of a corrector for grids, and return the system's matrix as a `Stencil`."""
    check_needs(corrector, system.matrix)
    return cast(Stencil, system.matrix)


def by_parts(correct: Correct) -> Correct:
    """Extend a real linear corrector to complex residuals, by their real and imaginary parts."""

    def either(residual: Tensor, rows: Rows) -> Tensor:
        if residual.is_complex():
            return torch.complex(correct(residual.real, rows), correct(residual.imag, rows))
        return correct(residual, rows)

    return either


class State:
    """The state of an iteration. Vectors are (samples, *matrix.shape).

    Attributes:
        u: The iterates. `residual` is `f - A u`.
        steps: How many steps have been taken.
        choice: The correctors of the last step, if there was one.
        active: Marks the samples that a step changes; None for all.
    """

    def __init__(
        self,
        system: System,
        ensemble: Sequence[Correct],
        update: str = "plain",
        u: Tensor | None = None,
    ) -> None:
        if update == "auto":
            update = "cg" if system.matrix.sign else "gmres"
        self.system, self.ensemble, self.update = system, ensemble, update
        self.u = system.f.new_zeros(system.f.shape) if u is None else u
        self.residual = system.f.contiguous() if u is None else system.residual(u)
        self.steps = 0
        self.choice: Tensor | None = None
        self.active: Tensor | None = None
        self._update = UPDATES[update](system.matrix)
        self._trials: Tensor | None = None

    def trials(self) -> Tensor:
        """Every corrector's correction, (correctors, samples, ...). The next step reuses them."""
        if self._trials is None:
            source = self._source()
            self._trials = torch.stack([self._run(one, source, ALL) for one in self.ensemble])
        return self._trials

    def step(self, choice: Choice) -> None:
        """Improve each active sample with the corrector chosen for it."""
        each = self._for_each(choice)
        if self._trials is not None:
            correction = self._trials[each, torch.arange(len(each), device=each.device)]
        else:
            correction = self._run_chosen(choice)
        if self.active is not None:
            correction = correction * per_sample(self.active, correction)
        change, image = self._update.step(self.residual, correction)
        self.u = self.u + change
        self.residual = self.system.residual(self.u) if image is None else self.residual - image
        self.steps, self.choice, self._trials = self.steps + 1, each, None

    def _source(self) -> Tensor:
        # In an ensemble, the way out of stagnation is another corrector on the same residual.
        return self._update.source(self.residual) if len(self.ensemble) == 1 else self.residual

    def _for_each(self, choice: Choice) -> Tensor:
        if isinstance(choice, int):  # filled on the device, since a copy to it would wait
            return torch.full((len(self.u),), choice, device=self.u.device)
        return torch.as_tensor(choice, device=self.u.device).expand(len(self.u))

    def _run_chosen(self, choice: Choice) -> Tensor:
        source = self._source()
        # Leaving out finished samples means finding them, for which a GPU would have to wait.
        if isinstance(choice, int) and (self.active is None or self.system.backend.asynchronous):
            return self._run(self.ensemble[choice], source, ALL)
        each = self._for_each(choice)
        if self.active is not None:
            each = torch.where(self.active, each, -1)
        correction = None
        for index, correct in enumerate(self.ensemble):
            rows = (each == index).nonzero()[:, 0]
            if len(rows) == len(source):
                return self._run(correct, source, ALL)
            if len(rows):
                correction = torch.zeros_like(source) if correction is None else correction
                correction[rows] = self._run(correct, source[rows], rows)
        return torch.zeros_like(source) if correction is None else correction

    def _run(self, correct: Correct, residual: Tensor, rows: Rows) -> Tensor:
        correction = torch.as_tensor(correct(residual, rows)).to(residual)
        if correction.shape != residual.shape:
            raise InputError(
                f"a corrector returned shape {tuple(correction.shape)} "
                f"for residuals of shape {tuple(residual.shape)}"
            )
        # A correction with NaN or infinity in it is dropped, for its own sample alone.
        usable = per_sample(norm(correction).isfinite(), correction)
        return self.system.matrix.project(torch.where(usable, correction, 0), rows)
