"""What a nonlinear solve returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from distmono.core.arrays import Array
from distmono.core.errors import InputError
from distmono.core.plots import check_sample, draw, figure
from distmono.solvers.newton.sample import SampleRecord
from distmono.solvers.solution import CONVERGED, Origin, Solution

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonlinearSolution(Solution):
    """The solutions of a nonlinear batch. Its `residual` is relative to the one at `start`.

    Attributes:
        reason: For each sample that has not converged, why not; for the others, an empty string.
    """

    reason: np.ndarray
    _error: Callable[[], Array]

    @cached_property
    def error(self) -> Array:
        """An estimate of `|u - exact| / |u|`, or with `field=False` of the outputs' error.

        It is infinite where no solution was found. It costs a Jacobian for each sample, on first
        use, and with `field=False` the solve is repeated.
        """
        return self._error()

    def _from(self) -> Origin:
        raise InputError("a nonlinear problem has no grid, and so no sides or fluxes")

    def plot(self, sample: int = 0) -> "Figure":
        """Plot one sample's `u` against the index of the unknown."""
        check_sample(sample, len(self.status))
        if self.u is None:
            raise InputError("the fields were not kept; solve again without field=False")
        picture, panels = figure(1)
        u = torch.as_tensor(self.u).detach().reshape(len(self.u), -1)[:, sample]
        draw(panels[0], u, None, f"u: {self.status[sample]}")
        return picture


def columns_of(records: Sequence[SampleRecord], history: bool) -> dict[str, Any]:
    """The samples' records as the arrays of a `Solution`. Those of numbers are tensors."""
    columns = {
        "status": np.array([one.status for one in records]),
        "reason": np.array([one.reason for one in records], dtype=object),
        "method": np.array([one.method for one in records]),
        "residual": torch.tensor([one.residual for one in records], dtype=torch.float64),
        "steps": torch.tensor([len(one.choices) for one in records]),
    }
    if not history:
        return columns
    most = max(len(one.choices) for one in records)
    residuals = np.full((len(records), most + 1), np.nan)
    choices = np.full((len(records), most), -1)
    for row, one in enumerate(records):
        residuals[row, : len(one.history)] = one.history
        choices[row, : len(one.choices)] = one.choices
    return columns | {"history": torch.from_numpy(residuals), "choices": torch.from_numpy(choices)}


def complaint(status: np.ndarray, reason: np.ndarray) -> str:
    """Say how many systems missed the tolerance, and why the first of each status did."""
    failed = status != CONVERGED
    kinds = zip(*np.unique(status, return_index=True, return_counts=True), strict=True)
    reasons = [
        f'{count} "{name}", first sample {first}: {reason[first]}'
        for name, first, count in kinds
        if name != CONVERGED
    ]
    return f"{failed.sum()} of {len(status)} systems did not converge. {'. '.join(reasons)}."
