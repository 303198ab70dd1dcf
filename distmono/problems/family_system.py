"""A batch of a `Family`'s systems, which holds only their weights until more is needed."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from distmono import backends
from distmono.core import devices, memory
from distmono.linalg import Affine, Rows, take
from distmono.solvers import System


class FamilySystem(System):
    """The systems of `family` for `weights`, (samples, terms and then loads).

    The right-hand sides are formed on first use, so a million systems take a few megabytes.
    """

    matrix: Affine

    def __init__(self, family: Any, weights: Tensor) -> None:
        self.problem, self.outputs, self.loads = family, family.observer, family.loads
        self.capacity = family.capacity
        self.backend = backends.for_device(weights.device)
        self.matrix = Affine(family.terms, weights[:, : len(family.terms)], self.backend)
        kind = torch.promote_types(self.matrix.dtype, family.loads.dtype)
        self.shares = family.load_weights(weights).to(kind)
        self._f: Tensor | None = None

    def __len__(self) -> int:
        return self.matrix.samples if self._f is None else len(self._f)

    @property
    def f(self) -> Tensor:
        if self._f is None:
            self._f = self._loads()
        return self._f

    @f.setter
    def f(self, values: Tensor) -> None:
        self._f, self.shares = values, None

    def _loads(self) -> Tensor:
        shares = self.shares
        assert shares is not None
        loads = devices.resident(self.problem.loads, self.device).to(shares.dtype)
        memory.require(len(shares) * loads[0].nbytes, "the right-hand sides")
        # The first use may come in a step that needs no gradient, and a later one need it.
        with torch.inference_mode(False), torch.set_grad_enabled(shares.requires_grad):
            # Term by term, since a product of matrices would round a sample by its place.
            f = shares[:, :1] * loads[0]
            for term in range(1, len(loads)):
                f.addcmul_(shares[:, term, None], loads[term])
            return f.expand(self.matrix.samples, -1)

    @property
    def dtype(self) -> torch.dtype:
        return self.f.dtype if self.shares is None else self.shares.dtype

    @property
    def needs_gradient(self) -> bool:
        if self.shares is None:
            return super().needs_gradient
        return torch.is_grad_enabled() and self.matrix.weights.requires_grad

    def select(self, rows: Rows) -> Self:
        if self.shares is None:
            return super().select(rows)
        part = copy.copy(self)
        part._numbers, part.matrix = self.numbers[rows], self.matrix.select(rows)
        part.shares, part._f = take(self.shares, rows), None
        if self._f is not None and len(self.shares) == 1:
            part._f = self._f[:1].expand(len(part._numbers), -1)
        return part

    def _move(self, device: torch.device) -> None:
        if self.shares is None:
            return super()._move(device)
        self.matrix, self._f = self.matrix.to(device, self.backend), None
        self.shares = self.shares.to(device)
        self._numbers = None if self._numbers is None else self._numbers.to(device)
