"""What a solve returns."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import Array, per_sample
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.core.memory import copied
from distmono.core.plots import check_sample, draw, figure
from distmono.solvers import accuracy
from distmono.solvers.loans import Loan
from distmono.solvers.system import System

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONVERGED = "converged"
FAILURES = {
    "max-steps": "the steps ran out; allow more, or use another method",
    "round-off": "double precision cannot reach this rtol on this matrix; ask for less",
    "inconsistent": "the matrix is singular and f lies outside its range; u is a least-squares fit",
    "overflow": "f or u is beyond the range of double precision; change the units",
    "diverged": "the method made the residual grow; use another",
    "stalled": "no method gained more; the matrix may be nearly singular or too large to factorise",
}


class Origin(NamedTuple):
    """What a `Solution` keeps in order to compute errors, fluxes and plots on demand.

    Attributes:
        system: The systems that were solved.
        whole: The solutions, samples first, boundary points included.
        respond: Solves for other right-hand sides; None after `evolve`.
    """

    system: System
    whole: Tensor
    respond: accuracy.Respond | None


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The solutions of a batch. Every attribute after `u` has an entry for each sample.

    Attributes:
        u: In the shape of the fields, boundary points included, or of the right-hand sides.
        status: "converged" when `residual` meets the tolerance, and so does a residual that is
            free of any datum and of the matrix's scales; otherwise why not. If those scales keep
            one of the two above it, it is enough that the error of `u` meets the tolerance.
        residual: `|f - A u| / |f|` over the unknowns, recomputed from `u` in double precision.
        steps: How many corrections it took.
        method: What was used. "multigrid+direct" says that the second took over from the first.
        history: On request, the relative residual at the start and after each step, then NaN.
        choices: On request, each step's corrector, then -1. Those of a method that takes over are
            numbered on from the last method's.
        outputs: Those of a `Family` that has any, with the samples first even for one sample.
    """

    u: Any
    status: np.ndarray
    residual: Array
    steps: Array
    method: np.ndarray
    history: Array | None = None
    choices: Array | None = None
    outputs: Array | None = None
    _origin: Origin | None = None
    _loan: Loan | None = None

    @property
    def converged(self) -> np.ndarray:
        return self.status == CONVERGED

    @cached_property
    def error(self) -> Array:
        """An estimate of `|u - exact| / |u|`, where `exact` solves the discrete system.

        It is infinite if there is no such solution, or if the matrix is too nearly singular to
        tell. It costs two more solves, which are made on first use. The fluxes share one of them.
        """
        system, whole, _ = self._from()
        error = accuracy.relative_error(system, whole, self._correction, self._respond)
        unsolvable = torch.from_numpy(np.isin(self.status, ["inconsistent", "overflow"]))
        return system.like_input(error.masked_fill(unsolvable.to(error.device), math.inf))

    @cached_property
    def _correction(self) -> accuracy.Response:
        system, whole, _ = self._from()
        return accuracy.correction(system, system.unknowns_in(whole), self._respond)

    @property
    def _respond(self) -> accuracy.Respond:
        respond = self._from().respond
        assert respond is not None
        return respond

    def flux(self, side: str) -> Array:
        """Return the total outflow through a side such as "x0", or through the "fixed" cells.

        It has an entry for each sample, and after `evolve` for each sample and time.
        """
        if side not in self._fluxes:
            raise InputError(f"there is no side {side!r}; use {', '.join(self._fluxes)}")
        return self._from().system.like_input(self._fluxes[side].clone())

    @property
    def sides(self) -> list[str]:
        """The names that `flux` takes."""
        return list(self._fluxes)

    @cached_property
    def _fluxes(self) -> dict[str, Tensor]:
        system, whole, _ = self._from()
        # Behind a seal the flow is far less than `f`, and so is not known to `rtol` from `u`.
        converged = torch.from_numpy(self.converged).to(whole.device)
        correction = system.on_grid(self._correction.u)
        return system.fluxes(whole + correction.where(per_sample(converged, whole), 0), converged)

    def _from(self) -> Origin:
        assert self._origin is not None
        return self._origin if self._loan is None else self._origin._replace(whole=self._recalled)

    @cached_property
    def _recalled(self) -> Tensor:
        assert self._origin is not None
        assert self._loan is not None
        return self._loan.recalled(self._origin.whole)

    def plot(self, sample: int = 0) -> "Figure":
        """Plot one sample's `u`, beside its residual history if that was recorded.

        After `evolve` it shows the last time.
        """
        check_sample(sample, len(self.status))
        picture, panels = figure(1 + (self.history is not None))
        system, whole, steady = self._from()
        u = whole[sample] if steady else whole[sample, -1]
        draw(panels[0], u, system.grid, f"u: {self.status[sample]}")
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


def warn_of_failures(record: Mapping[str, Any]) -> None:
    if (record["status"] != CONVERGED).any():
        warnings.warn(complaint(record["status"]), ConvergenceWarning, stacklevel=4)


def combined(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two solves' records, keeping the first failure, worst residual and total steps."""
    sound = old["status"] == CONVERGED
    return {
        "status": np.where(sound, new["status"], old["status"]),
        "method": np.where(sound & (new["method"] != "none"), new["method"], old["method"]),
        "residual": old["residual"].maximum(new["residual"]),
        "steps": old["steps"] + new["steps"],
    }


def solution_of(record: Mapping[str, Any], origin: Origin, loan: Loan | None = None) -> Solution:
    """Build a `Solution` from a solve's record, in the kind of arrays that the caller gave.

    The caller may change `u`, so it is a copy unless there is a `loan` of it.
    """
    system, whole, _ = origin
    if system.outputs is not None:
        outputs = system.outputs(whole.flatten(0, -2)).unflatten(0, whole.shape[:-1])
        record = {**record, "outputs": outputs}
    u = system.present(copied(whole) if loan is None else whole)
    return Solution(u, **as_given(system, record), _origin=origin, _loan=loan)


def as_given(system: System, record: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a record's tensors to the kind of arrays that the caller gave."""
    return {k: system.like_input(v) if isinstance(v, Tensor) else v for k, v in record.items()}
