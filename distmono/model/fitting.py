"""The public functions that fit a model: in this process, or on Ray inside `with cluster()`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distmono import files
from distmono.core import devices
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import train_hybrid
from distmono.mixture import Experts, MoNO
from distmono.mixture.training.further import CHANGEABLE, continued, retrained
from distmono.mixture.training.pairs import Data
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.model.model import Model
from distmono.model.predictors.mixture import MixturePredictor
from distmono.model.predictors.nonlinear import NonlinearPredictor
from distmono.model.verdict import TOLERANCES, batch_size
from distmono.nonlinear.training import train_nonlinear
from distmono.problems import Family, Nonlinear, sources
from distmono.reduced.training import SEED_STREAM, CoarseSettings, train_coarse
from distmono.reduced.transient.training import check_in_time, train_transient
from distmono.solvers import System
from distmono.work import progress, remote
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner

_VALIDATION = 64


def fit(
    data: Data | os.PathLike[str],
    *,
    start: Model | None = None,
    device: Device = "auto",
    **settings: Any,
) -> Model:
    """Fit a mixture to a file, or to named arrays such as `{"x": x, "y": y}`.

    Settings such as `leaves`, `expert` and `seed` are listed in docs/mixture.md. Given the model
    `start`, its experts are fitted further to the data, and keep what they knew. A fit that takes
    over a few seconds shows its progress on standard error.
    """
    chosen = MixtureSettings.of(**settings)
    if start is not None:
        if not isinstance(start, Model):
            raise InputError("start must be a model, as `load` gives")
        _check_changeable(set(settings) - {"seconds"}, "fitting a model further")
        with _workplace(device) as (runner, work):
            mono = continued(start.mixture(), _as_data(data), chosen, runner, work)
        return replace(start, predictor=MixturePredictor(_in_memory(mono)))
    with _workplace(device) as (runner, work):
        return Model(_in_memory(train(_as_data(data), chosen, runner, work)), device=device)


def retrain(
    model: Model,
    leaf: int,
    data: Data | os.PathLike[str],
    *,
    device: Device = "auto",
    **settings: Any,
) -> Model:
    """A model whose expert at `leaf` is fitted afresh to the samples of `data` that reach it.

    The tree and the other experts are those of `model`.
    """
    mono, chosen = model.mixture(), MixtureSettings.of(**settings)
    _check_changeable(set(settings), "retraining a leaf")
    if not 0 <= leaf < len(mono.leaves):
        raise InputError(f"there is no leaf {leaf}; the model has 0 to {len(mono.leaves) - 1}")
    with _workplace(device) as (runner, work):
        mono = retrained(mono, leaf, _as_data(data), chosen, runner, work)
    return replace(model, predictor=MixturePredictor(mono))


def fit_solver(source: sources.Source, *, device: Device = "auto", **settings: Any) -> Model:
    """Fit a neural corrector and its router and time them, for `solve`.

    Args:
        source: A problem, whose random fields give the training systems, or a `System` of one's
            own: a matrix or a family of them, with some right-hand sides.
        settings: Such as `classical`, `corrector` and `router`; docs/routing.md lists them.
    """
    chosen = HybridSettings.of(**settings)
    with _workplace(device) as (runner, work):
        hybrid = train_hybrid(source, chosen, runner, work)
    validation = sources.draw(source, chosen.router.validation, (chosen.seed, 2), held_out=True)
    return Model(None, sources.problem_of(source), [hybrid], device=device).judged(
        validation.to(devices.resolve(device))
    )


def fit_coarse(
    source: sources.Source | Nonlinear, *, device: Device = "auto", **settings: Any
) -> Model:
    """Fit reduced bases and time them, for `solve(system, model=...)`.

    Args:
        source: A `Family` or another problem, whose random inputs give the training systems; or a
            batch of one's own, on a grid or of one pattern. Its last eighth is kept for the timing.
            A `Nonlinear` problem gets solved snapshots and a router in place of reduced bases.
        settings: `rtol`, `leaves`, `rank`, `samples` and `seed`. With `dt` and `duration`, the
            model of a `Family` that has a capacity also serves `evolve`, from zero, a steady state
            or, with `uniform_start`, any one value.
    """
    chosen = CoarseSettings.of(**settings)
    if isinstance(source, Nonlinear):
        with _workplace(device) as (runner, work):
            return replace(nonlinear_model(source, chosen, runner, work), device=device)
    sources.check(source)
    check_in_time(source, chosen)
    problem = sources.problem_of(source)
    if isinstance(source, Family):
        source, judged, _ = source.parts()
        validation = sources.draw(judged, batch_size(source), (chosen.seed, SEED_STREAM), True)
    elif not isinstance(source, System):
        validation = sources.draw(source, _VALIDATION, (chosen.seed, SEED_STREAM), held_out=True)
    elif len(source) < 16:
        raise InputError("reduced bases need a batch of 16 or more systems")
    else:
        cut = len(source) - min(_VALIDATION, len(source) // 8)
        source, validation = source.select(slice(cut)), source.select(slice(cut, None))
    with _workplace(device) as (runner, work):
        bases = train_coarse(source, chosen, runner, work)
        in_time = [train_transient(source, chosen, runner, work)] if chosen.dt else []
    if isinstance(source, Family):
        validation = validation.select(slice(batch_size(source, len(bases.facts))))
    return Model(None, problem, [bases, *in_time], device=device).judged(
        validation.to(devices.resolve(device)), sorted({*TOLERANCES, chosen.rtol}, reverse=True)
    )


def nonlinear_model(
    problem: Nonlinear, settings: CoarseSettings, runner: Runner, work: str
) -> Model:
    """Train a nonlinear problem's model. It keeps no `problem`, since that is the user's code."""
    snapshots, mixtures = train_nonlinear(problem, settings, runner, work)
    predictors = (MixturePredictor(_in_memory(mono)) for mono in mixtures)
    return Model(NonlinearPredictor(problem.inputs, *predictors), None, [snapshots])


@contextmanager
def _workplace(device: Device) -> Iterator[tuple[Runner, str]]:
    """A runner, and a folder that its workers reach."""
    with devices.using(device):
        if cluster := remote.current():
            with cluster.folder() as work:
                yield cluster.runner, work
        else:
            with tempfile.TemporaryDirectory() as work, progress.when_slow():
                yield LocalRunner(), work


def _check_changeable(names: set[str], task: str) -> None:
    if fixed := sorted(names - CHANGEABLE):
        raise InputError(f"{task} cannot change {', '.join(fixed)}")


def _in_memory(mono: MoNO) -> MoNO:
    """The mixture with its experts' files read, so that it outlives their folder."""
    contents = [mono.experts.read(leaf) for leaf in range(len(mono.leaves))]
    return replace(mono, experts=Experts(mono.experts.blueprint, contents.__getitem__))


def _as_data(data: Any) -> Data:
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not hasattr(data, "items") and not isinstance(data, files.Excerpt):
        raise InputError('the data must be a path, or named arrays such as {"x": x, "y": y}')
    return data
