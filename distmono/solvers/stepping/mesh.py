"""Runs on the mesh: by sparse factors where those pay and are accurate, and else by the router."""

import warnings
from contextlib import suppress
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.errors import ConvergenceWarning
from distmono.core.memory import OutOfMemory
from distmono.solvers.solution import CONVERGED, combined
from distmono.solvers.stepping import factored
from distmono.solvers.stepping.extremes import Extremes
from distmono.solvers.stepping.runs import Runs
from distmono.solvers.stepping.stepper import Stepper

RunRecord = dict[str, Any]
"""Each sample's `status`, `residual`, `steps` and `method`. Its `y` is (samples, times, ...)."""


def on_the_mesh(runs: Runs, rtol: float, field: bool, limited: bool = True) -> RunRecord:
    """Take the steps of `runs`. The result's `y` holds the unknowns, or else only the outputs.

    If `limited`, the steps keep the maximum principle. Otherwise they are linear.
    """
    outputs = runs.system.outputs

    def view(u: Tensor) -> Tensor:
        return u if field or outputs is None else outputs(u)

    def stepped(some: Runs) -> tuple[list[Tensor], RunRecord]:
        stepper = Stepper(some, rtol, Extremes(some) if limited else None)
        return stepper.kept(view), stepper.record

    def start() -> Tensor:
        stepper = Stepper(runs, rtol, None)
        u = stepper.consistent_start()
        record.update(combined(stepper.record, record))
        return view(u)

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = None
        if factored.suits(runs):
            with suppress(OutOfMemory):
                found = _by_factors(runs, rtol, field, limited)
        kept, record = found or stepped(runs)
        if found and (record["status"] != CONVERGED).any():
            rows = torch.from_numpy(record["status"] != CONVERGED).nonzero()[:, 0]
            again, better = stepped(runs.select(rows))
            kept[0][rows], record = torch.cat(again, 1), replaced(record, rows, better)
        y = runs.schedule.at_times(start, kept)
    return record | {"y": y}


def _by_factors(
    runs: Runs, rtol: float, field: bool, limited: bool
) -> tuple[list[Tensor], RunRecord]:
    matrix, outputs = runs.system.matrix, runs.system.outputs
    if field or outputs is None:
        identity = scipy.sparse.eye_array(matrix.size, format="csr")
        (u,), record = factored.kept(runs, rtol, identity, limited)
        return [u.unflatten(2, matrix.shape)], record
    if outputs.matrix.dtype.kind != "c":
        return factored.kept(runs, rtol, outputs.matrix, limited)
    parts = scipy.sparse.vstack([outputs.matrix.real, outputs.matrix.imag], "csr")
    (both,), record = factored.kept(runs, rtol, parts, limited)
    real, imaginary = both.chunk(2, 2)
    return [real + 1j * imaginary], record


def replaced(record: RunRecord, rows: Tensor, new: RunRecord) -> RunRecord:
    """Return `record` with the entries of `new` for the samples `rows`."""

    def merged(old: Any, own: Any) -> Any:
        if isinstance(old, Tensor):
            return old.index_copy(0, rows, own.to(old))
        widened = old.astype(max(old.dtype, own.dtype))
        widened[as_numpy(rows)] = own
        return widened

    return {name: merged(old, new[name]) for name, old in record.items()}
