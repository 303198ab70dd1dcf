"""What a solve returns."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from distmono.core.arrays import Array
from distmono.core.grid import Grid
from distmono.core.plots import check_sample, draw, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONVERGED = "converged"
FAILURES = {
    "max-steps": "the steps ran out; allow more, or use another method",
    "round-off": "double precision cannot reach this rtol on this matrix; ask for less",
    "inconsistent": "the matrix is singular and f lies outside its range; u is a least-squares fit",
    "overflow": "f or u is beyond the range of double precision; change the units",
    "diverged": "the method made the residual grow; use another",
    "stalled": "no method made further progress; the matrix may be nearly singular",
}


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The solutions of a batch. Every attribute after `u` has an entry for each sample.

    Attributes:
        u: In the shape of the fields, boundary points included, or of the right-hand sides.
        status: "converged" exactly when `residual` meets the tolerance, and otherwise why not.
        residual: `|f - A u| / |f|` over the unknowns, recomputed from `u` in double precision.
        steps: How many corrections it took.
        method: What was used. "multigrid+direct" says that the second took over from the first.
        history: On request, the relative residual at the start and after each step, then NaN.
        choices: On request, each step's corrector, then -1. Those of a method that takes over are
            numbered on from the last method's.
    """

    u: Array
    status: np.ndarray
    residual: Array
    steps: Array
    method: np.ndarray
    history: Array | None = None
    choices: Array | None = None
    _grid: Grid | None = None

    @property
    def converged(self) -> np.ndarray:
        return self.status == CONVERGED

    def plot(self, sample: int = 0) -> "Figure":
        """One sample's `u`, beside its residuals if they were recorded."""
        check_sample(sample, len(self.status))
        picture, panels = figure(1 + (self.history is not None))
        if self._grid is None:
            u = self.u.reshape(len(self.u), -1)[:, sample]
        else:
            u = self.u.reshape(-1, *self._grid.shape)[sample]
        draw(panels[0], u, self._grid, f"u: {self.status[sample]}")
        if self.history is not None:
            panels[1].semilogy(self.history[sample].tolist(), marker=".")
            panels[1].set(title=self.method[sample], xlabel="step", ylabel="relative residual")
        return picture

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {status}" for status, n in Counter(self.status).most_common())
        return (
            f"Solution({counts}; residual at most {float(self.residual.max()):.1e} after at most "
            f"{int(self.steps.max())} steps of {', '.join(sorted(set(self.method)))})"
        )


def complaint(status: np.ndarray) -> str:
    """Say which systems missed the tolerance, why, and what to do."""
    reasons = [
        f'{len(found)} "{name}", first sample {found[0]}: {advice}'
        for name, advice in FAILURES.items()
        if len(found := np.flatnonzero(status == name))
    ]
    failed = (status != CONVERGED).sum()
    return f"{failed} of {len(status)} systems did not converge. {'. '.join(reasons)}."
