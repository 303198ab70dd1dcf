"""A solve that keeps only its outputs: from a model where it verifies them, else on the mesh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.core import memory
from distmono.core.arrays import Array, as_numpy, norm
from distmono.core.errors import InputError
from distmono.linalg import ALL, Rows
from distmono.linalg.outputs import NO_OUTPUTS
from distmono.solvers import accuracy
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.labels import Labels, TextOnDemand
from distmono.solvers.placement import Solved, joined_records
from distmono.solvers.solution import CONVERGED, Origin, Solution
from distmono.solvers.system import System

_BLOCK_VALUES = 2**23  # of the fields that exist at a time
_RECORD_BYTES = 160  # for a sample's status, method, residual and steps

SolvePart = Callable[[System, Rows], Solved]
"""`solve(part, rows)` solves for the whole fields of `part`, which is those rows of the batch."""


class Verified(NamedTuple):
    """A model's outputs for a batch, with the residuals that it computed without the mesh.

    Attributes:
        outputs: (samples, outputs). Only the samples that are `converged` count.
        method: For each sample, an index into `names`.
        refined: Gives better outputs for some rows, by which their error is estimated.
    """

    outputs: Tensor
    residual: Tensor
    converged: Tensor
    method: Tensor
    names: tuple[str, ...]
    refined: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class OutputSolution(Solution):
    """The result of a solve with `field=False`. Its `u` is None."""

    _error: Callable[[], Array] | None = None

    if not TYPE_CHECKING:  # To a caller, and so to mypy, they are the arrays of any `Solution`.
        status = TextOnDemand()
        method = TextOnDemand()

    @property
    def converged(self) -> np.ndarray:
        status = vars(self)["status"]
        return status.are(CONVERGED) if isinstance(status, Labels) else status == CONVERGED

    @cached_property
    def error(self) -> Array:
        """An estimate of `|outputs - exact| / |exact|`, for each sample, made on first use.

        Where a model answered, it is the adjoint-weighted residual, which needs no mesh. Any other
        sample is solved again, with a correction.
        """
        if self._error is None:
            raise InputError("this solution was pickled without its error; read the error first")
        return self._error()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the solver and the model behind. An `error` that has been read goes along."""
        return vars(self) | {"status": self.status, "method": self.method, "_error": None}

    def _from(self) -> Origin:
        raise InputError("the fields were not kept; solve again without field=False")


def check_outputs(system: System) -> None:
    """Raise `InputError` unless the batch has outputs, and there is room for them."""
    if system.outputs is None:
        raise InputError(NO_OUTPUTS)
    size = len(system) * (2 * system.outputs.count * system.dtype.itemsize + _RECORD_BYTES)
    memory.require(size, f"the outputs of {len(system):,} systems")


def misses_most(verified: Verified | None) -> bool:
    """Whether more than half of a batch would be left to the mesh."""
    return verified is None or 2 * int(verified.converged.sum()) < len(verified.converged)


def solved_outputs(
    system: System, verified: Verified | None, solve: SolvePart, whole: bool
) -> dict[str, Any]:
    """Return the record of a solve, with `outputs`. `solve` finishes what is not `verified`.

    The fields are formed a block at a time, or all at once if `whole` is true.
    """
    assert system.outputs is not None
    rest = _unverified(system, verified)
    records = []
    for part, rows in _parts(system, rest, whole):
        part.check_room(1)
        u, record = solve(part, rows)
        records.append(record | {"outputs": system.outputs(u).to(system.device)})
    if verified is None:
        return joined_records(records)
    record = {
        "status": Labels.repeated(CONVERGED, len(system)),
        "residual": verified.residual,
        "steps": verified.residual.new_zeros(len(system), dtype=torch.long),
        "method": Labels(np.array(verified.names), verified.method),
        "outputs": verified.outputs,
    }
    return merged_records(record, rest, joined_records(records)) if records else record


def verified_record(residual: Tensor, method: np.ndarray) -> dict[str, Any]:
    """The record of samples that converged with no step on the mesh."""
    return {
        "status": np.full(len(method), CONVERGED),
        "residual": residual,
        "steps": residual.new_zeros(len(method), dtype=torch.long),
        "method": method,
    }


def merged_records(old: dict[str, Any], rows: Tensor, new: dict[str, Any]) -> dict[str, Any]:
    """Put the record `new` of some `rows` into that of the whole batch."""
    return {name: _merged(old[name], rows, new[name]) for name in old}


@torch.no_grad()
def estimated_error(
    system: System,
    outputs: Tensor,
    verified: Verified | None,
    refine: Callable[[System, Rows], Tensor],
) -> Tensor:
    """Compare `outputs` with better ones: the model's, or those of the fields from `refine`."""
    assert system.outputs is not None
    better = torch.empty_like(outputs)
    if verified is not None and len(rows := verified.converged.nonzero()[:, 0]):
        better[rows] = verified.refined(rows)
    for part, own in _parts(system, _unverified(system, verified), False):
        better[own] = system.outputs(refine(part, own)).to(better.device)
    return relative_gap(outputs, better)


def relative_gap(outputs: Tensor, better: Tensor) -> Tensor:
    """Return `|outputs - better| / |better|`, which is infinite where `better` is not known."""
    largest = better.abs().amax(1, keepdim=True)
    unit = largest.where(largest > 0, 1)  # It keeps the squares in range.
    gap = norm((outputs - better) / unit)
    return torch.where(gap == 0, 0, gap / norm(better / unit)).nan_to_num(torch.inf, torch.inf)


def corrected(system: System, whole: Tensor, respond: accuracy.Respond) -> Tensor:
    """Add to the fields `whole` what they lack. One whose correction fails becomes NaN."""
    lacking = accuracy.correction(system, whole, respond)
    return (whole + lacking.u).where(lacking.solved[:, None], torch.nan)


def _unverified(system: System, verified: Verified | None) -> Tensor:
    if verified is None:
        return torch.arange(len(system), device=system.device)
    return (~verified.converged).nonzero()[:, 0]


def _parts(system: System, rows: Tensor, whole: bool) -> Iterator[tuple[System, Rows]]:
    """Yield the samples `rows` a block at a time, or together if `whole` is true."""
    groups = max(1, _BLOCK_VALUES // (LANES * system.unknowns))
    count = len(system) if whole else LANES * groups
    if len(rows) == len(system) and len(rows) <= count:
        yield system, ALL
    elif len(rows):
        yield from ((system.select(some), some) for some in rows.split(count))


def _merged(old: Any, rows: Tensor, new: Any) -> Any:
    if isinstance(old, Tensor):
        return old.index_copy(0, rows, new.to(old))
    if isinstance(old, Labels):
        return old.replaced(rows, new)
    merged = old.astype(np.result_type(old, new), copy=False)
    merged[as_numpy(rows)] = new
    return merged
