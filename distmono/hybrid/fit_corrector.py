"""Fitting a neural corrector to the residuals that it will meet."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from distmono.core.arrays import norm, per_sample
from distmono.core.devices import moved
from distmono.core.errors import InputError
from distmono.hybrid.corrector import NeuralCorrector, channels, coefficients_of, joined
from distmono.hybrid.examples import ROUND_OFF, Examples
from distmono.hybrid.settings import CorrectorSettings
from distmono.networks import Blueprint, Entries, Schedule, Space, optimise
from distmono.solvers import Corrector, System
from distmono.solvers.routers import error

_KEPT_STEPS = (0, 1, 2, 4, 7, 12, 20, 32)
_NETWORK_SHARE = 0.25  # of a roll-out's steps
_RANDOM_SHARE = 0.3  # of the roll-outs, which start from a random error
_RATE_DECAY = 0.4  # from one gathering to the next


def blueprint_for(system: System, settings: CorrectorSettings) -> Blueprint:
    """The blueprint of a corrector network for systems like `system`."""
    parts = 2 if system.f.is_complex() else 1
    fields = _standardisation(system)
    context = NeuralCorrector(nn.Identity(), coefficients=fields).context(system.select(slice(1)))
    points = system.grid or Entries((system.matrix.size,))
    kind = settings.network
    if kind == "auto":
        kind = "low-rank" if system.grid is None else "green"
    source = Space(points, parts + context.shape[1])
    return Blueprint(kind, source, Space(points, parts), settings.options)


def fit_corrector(
    blueprint: Blueprint,
    classical: Sequence[Corrector],
    training: Examples,
    validation: Examples,
    settings: CorrectorSettings,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> tuple[NeuralCorrector, float]:
    """Fit a network to work beside the `classical` correctors.

    Also returns the median share of the error that it leaves as a first step, on `validation`.
    """
    network = blueprint.build(seed)
    gain = float((norm(training.solution) / norm(training.system.f)).nanmedian())
    if not gain > 0:
        raise InputError("the right-hand sides are all zero, which leaves nothing to learn from")
    corrector = NeuralCorrector(network, 1.0, gain, _standardisation(training.system))
    generator = torch.Generator().manual_seed(seed)
    rounds = max(1, settings.rollouts)
    for done in range(rounds):
        ensemble = [*classical, corrector] if done else classical
        pairs, held_out = [
            _rolled_out(corrector, ensemble, examples, generator)
            if settings.rollouts
            else _pairs(corrector, examples.system, examples.system.f, examples.solution)
            for examples in (training, validation)
        ]
        if not done and callable(adapt := getattr(network, "adapt", None)):
            adapt(*pairs)
        schedule = Schedule(
            max(1, settings.steps // rounds),
            settings.batch_size,
            settings.learning_rate * _RATE_DECAY**done,
            settings.weight_decay,
            checks=2 if settings.rollouts else 20,
            seed=seed + done,
        )
        optimise(network, _loss, pairs, held_out, schedule, device)
    corrector = replace(corrector, network=network.cpu().requires_grad_(False))
    state = validation.start([corrector.prepare(validation.system)])
    state.step(0)
    left = norm(error(state, validation.solution)) / norm(validation.solution)
    return corrector, float(left.nanmedian().nan_to_num())


def _standardisation(system: System) -> dict[str, tuple[float, float]]:
    """The mean and the spread of each coefficient that differs between the systems."""
    varying = {name: values for name, values in coefficients_of(system).items() if len(values) > 1}
    return {
        name: (float(values.real.mean()), float(values.std()) or 1.0)
        for name, values in varying.items()
    }


def _loss(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    # The logarithm keeps rough residuals, whose errors are tiny, from outweighing the rest.
    return (norm(network(x) - y) / norm(y)).log1p()


def _rolled_out(
    corrector: NeuralCorrector,
    ensemble: Sequence[Corrector],
    examples: Examples,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Training pairs from roll-outs in which each sample has one classical corrector.

    The random starts bring in the slow modes that the right-hand sides happen not to excite.
    """
    system, solution = examples.system, examples.solution

    def chance(share: float) -> Tensor:
        return moved(torch.rand(len(system), generator=generator) < share, solution.device)

    noise = torch.randn(solution.shape, dtype=solution.dtype, generator=generator).to(solution)
    start = solution + per_sample(norm(solution) / norm(noise), noise) * noise
    start = per_sample(chance(_RANDOM_SHARE), start) * start
    state = examples.start([one.prepare(system) for one in ensemble], start)
    neural = ensemble[-1] is corrector
    own = torch.arange(len(system), device=solution.device) % (len(ensemble) - neural)
    pairs = []
    for step in _KEPT_STEPS:
        while state.steps < step:
            state.step(torch.where(chance(_NETWORK_SHARE * neural), len(ensemble) - 1, own))
        errors = error(state, solution)
        errors *= per_sample(norm(errors) > ROUND_OFF * norm(solution), errors)
        pairs.append(_pairs(corrector, system, state.residual, errors))
    x, y = zip(*pairs, strict=True)
    return torch.cat(x), torch.cat(y)


def _pairs(
    corrector: NeuralCorrector, system: System, residual: Tensor, errors: Tensor
) -> tuple[Tensor, Tensor]:
    """Training pairs, (samples, channels, *grid) each, for the samples whose error is not zero."""
    x, scale = corrector.scaled(system, residual)
    y = channels(system, errors / per_sample(corrector.gain * scale, errors))
    usable = norm(y).isfinite() & (norm(y) > 0)
    return joined(x, corrector.context(system))[usable].cpu(), y[usable].cpu()
