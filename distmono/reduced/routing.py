"""The last stage of training reduced bases: roll-outs, the router and the conformal bounds."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distmono import files
from distmono.core import devices
from distmono.core.errors import ConvergenceWarning
from distmono.files import tensors
from distmono.problems.family import Family
from distmono.reduced import prediction
from distmono.reduced.bases import ReducedBases
from distmono.reduced.roll_outs import roll_out
from distmono.reduced.router import (
    CostAwareRouter,
    RollOuts,
    fit_cost_aware,
    untrained_cost,
)
from distmono.reduced.samples import Samples
from distmono.solvers import offers
from distmono.work.runner import Runner, StagedFit

_MOST = 2048, 1024, 512  # samples of each set
_FOR_BOUNDS = 0, 64, 256  # and of each if there is no router to train
_MOST_VALUES = 2**24  # in the solutions of a set
_AT_ONCE = 128
_TIGHTER = 1e-2  # Half the roll-outs ask for this much less, so that the router meets more digits.
_SELDOM = 0.01
_GAIN = 0.99  # The trained router must leave less than this share of the untrained one's cost.


class Sets(NamedTuple):
    """The three sets of samples that no basis was fitted to.

    `training` trains the router. `calibration` sets the conformal bounds and affects nothing else.
    """

    training: Samples
    validation: Samples
    calibration: Samples


class _Piece(NamedTuple):
    """Some samples of the set `which` that reach one leaf, and that leaf's share of all."""

    which: int
    leaf: int
    share: float
    samples: Samples


def finish(
    bases: ReducedBases, sets: Sets, rtol: float, seed: int, runner: Runner, folder: str
) -> ReducedBases:
    """A copy of `bases` with conformal bounds and a trained router.

    Only a `Family` gets bounds. The router is kept only if it beats the untrained one.
    """
    routes = not _needs_no_router(bases, sets.validation, rtol)
    pieces = _pieces(bases, sets, _MOST if routes else _FOR_BOUNDS)
    usual = sets.training.select(slice(64)).system(devices.CPU)
    names = [one.method.name for one in offers.offers(usual) if one.method.name != "mean"]
    names.append("basis")
    if any(facts.digits for facts in bases.facts):
        names.append("centre")
    work = partial(_examine, bases, names if routes else [], rtol)
    found = list(
        zip(pieces, runner.map("Rolling out the correctors", work, pieces, gpu=True), strict=True)
    )
    if isinstance(sets.training.origin, Family):
        validation, calibration = (
            _joined([e for p, (_, e) in found if p.which == k]) for k in (1, 2)
        )
        bases = prediction.calibrated(bases, validation, calibration)
    if not routes:
        return bases
    training, judging = (
        RollOuts(*_joined([one for p, (states, _) in found if p.which == k for one in states]))
        for k in (0, 1)
    )
    if not len(training.met) or not len(judging.met):
        return bases
    output = files.join(folder, "router.safetensors")
    runner.train(
        "Training the router", [StagedFit(output, partial(_fit, names, training, seed, output))]
    )
    router = CostAwareRouter(names, tensors.decoded(files.read_bytes(output)))
    met = {"untrained": untrained_cost(judging), "trained": router.mean_cost(judging)}
    met["in hindsight"] = float(judging.met.amin(1).mean())
    kept = router if met["trained"] < _GAIN * met["untrained"] else None
    return replace(bases, router=kept, evidence={**(bases.evidence or {}), "router": met})


def _needs_no_router(bases: ReducedBases, validation: Samples, rtol: float) -> bool:
    """Whether the guesses of a `Family` so seldom miss `rtol` that no choice is worth learning."""
    if not all(facts.inner_ranks for facts in bases.facts):
        return False
    some, missed = validation.select(slice(_MOST[1])), 0
    for number, rows in bases.grouped(some.matrix_weights):
        own = some.select(rows)
        found = bases.inner.get(number, devices.CPU).answer(
            own.matrix_weights, own.shares, rtol, False
        )
        missed += int((~(found.judged <= rtol)).sum())
    return missed < _SELDOM * len(some)


def _pieces(bases: ReducedBases, sets: Sets, sizes: Sequence[int]) -> list[_Piece]:
    pieces, shares = [], None
    for which, (whole, most) in enumerate(zip(sets, sizes, strict=True)):
        if not most:
            continue
        some = whole.select(slice(max(32, min(most, _MOST_VALUES // whole.terms.size))))
        leaves = bases.tree.assign(bases.chart.points(some.matrix_weights))
        counts = leaves.bincount(minlength=len(bases.facts)).clamp_min(1)
        shares = shares or (counts / len(leaves)).tolist()
        for leaf in leaves.unique().tolist():
            rows = (leaves == leaf).nonzero()[:, 0].split(_AT_ONCE)
            pieces += [_Piece(which, leaf, shares[leaf], some.select(own)) for own in rows]
    return pieces


def _examine(
    bases: ReducedBases, names: list[str], rtol: float, piece: _Piece
) -> tuple[list[RollOuts], tuple[Tensor, ...]]:
    """A piece's roll-outs and its `prediction.errors`; either is empty if its set needs none."""
    which, leaf, share, samples = piece
    device, states, errors = devices.resolve(), [], tuple[Tensor, ...]()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for half, tolerance in enumerate([rtol, max(1e-11, rtol * _TIGHTER)][: len(samples)]):
            if which < 2 and names:
                system = samples.select(slice(half, None, 2)).system(device)
                states.append(roll_out(bases, names, system, leaf, share, tolerance))
        if which and isinstance(samples.origin, Family):
            errors = prediction.errors(bases, samples.origin, samples.weights.to(device))
    return states, errors


def _fit(names: list[str], states: RollOuts, seed: int, output: str, device: torch.device) -> None:
    """Fit the router and write its weights to `output`.

    It runs on the CPU whatever the `device`, since the network is too small to gain from a GPU.
    """
    files.write_bytes(output, tensors.encoded(fit_cost_aware(names, states, seed).layers))


def _joined(parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*parts, strict=True)))
