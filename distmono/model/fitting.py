"""The public functions that fit a model: in this process, or on Ray inside `with cluster()`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distmono import files
from distmono.core import devices
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import train_hybrid
from distmono.mixture import Experts
from distmono.mixture.training.node import NodeFit, stage_fits
from distmono.mixture.training.pairs import Data, open_pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard, Sharding
from distmono.mixture.training.stages import train
from distmono.mixture.training.survey import grouping_of
from distmono.model.model import Model
from distmono.model.predictors.mixture import MixturePredictor
from distmono.model.verdict import TOLERANCES, batch_size
from distmono.problems import Family, sources
from distmono.reduced.training import SEED_STREAM, CoarseSettings, train_coarse
from distmono.solvers import System
from distmono.trees import Envelopes, bounds
from distmono.work import remote
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner

_VALIDATION = 64
_RETRAINABLE = {"x", "y", "steps", "batch_size", "learning_rate", "weight_decay", "seed"}
_RETRAINABLE |= {"optimiser", "slopes", "emphasis", "effort", "overlap", "picked", "groups"}


def fit(data: Data | os.PathLike[str], *, device: Device = "auto", **settings: Any) -> Model:
    """Fit a mixture to a file, or to named arrays such as `{"x": x, "y": y}`.

    Settings such as `leaves`, `expert` and `seed` are listed in docs/mixture.md.
    """
    chosen = MixtureSettings.of(**settings)
    with _workplace(device) as (runner, work):
        mono = train(_as_data(data), chosen, runner, work)
        contents = [mono.experts.read(leaf) for leaf in range(len(mono.leaves))]
    experts = Experts(mono.experts.blueprint, contents.__getitem__)
    return Model(replace(mono, experts=experts), device=device)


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
    if fixed := sorted(set(settings) - _RETRAINABLE):
        raise InputError(f"retraining a leaf cannot change {', '.join(fixed)}")
    if not 0 <= leaf < len(mono.leaves):
        raise InputError(f"there is no leaf {leaf}; the model has 0 to {len(mono.leaves) - 1}")
    blueprint = mono.experts.blueprint
    with _workplace(device) as (runner, work):
        usual = mono.source.keys, mono.target.key
        with open_pairs(_as_data(data), chosen.x, chosen.y, usual) as pairs:
            pairs.check_extent(mono.source)
            grouping = grouping_of(pairs, chosen, mono.source, mono.target)
            sharding = Sharding(
                folder=work,
                source=mono.source,
                target=mono.target,
                symmetries=mono.symmetries,
                tree=mono.tree,
                probe=mono.probe,
                settings=chosen,
                grouping=grouping,
                only=leaf,
            )
            counts = sharding.write(pairs)
            if not counts[leaf, :, 0].any():
                raise InputError(f"no sample reaches leaf {leaf}")
        shard = Shard.of(work, counts, [leaf], int(counts[leaf].sum()))
        recipe = chosen.recipe(blueprint.kind, blueprint.source)
        schedule = recipe.schedule(shard.count, chosen.seed)
        node = NodeFit(
            work, leaf, shard, blueprint, schedule, recipe.slopes, mono.target, mono.symmetries
        )
        runner.train("Fitting the expert", stage_fits([node]))
        evidence, content = node.evidence(), files.read_bytes(node.expert_file)
    leaves, rows = list(mono.leaves), mono.envelopes.rows.clone()
    level = None if mono.bound is None else bounds.level_alone(mono.bound, evidence.calibration)
    leaves[leaf], rows[leaf] = replace(evidence.leaf, level=level), evidence.envelope
    read = partial(_replaced, mono.experts.read, leaf, content)
    experts = Experts(blueprint, read, mono.experts.memory)
    mono = replace(mono, experts=experts, leaves=leaves, envelopes=Envelopes(rows))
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


def fit_coarse(source: sources.Source, *, device: Device = "auto", **settings: Any) -> Model:
    """Fit coarse spaces and time them, for `solve(system, model=...)`.

    Args:
        source: A `Family` or another problem, whose random inputs give the training systems; or a
            batch of one's own, on a grid or of one pattern. Its last eighth is kept for the timing.
        settings: `rtol`, `leaves`, `rank`, `samples` and `seed`.
    """
    chosen = CoarseSettings.of(**settings)
    sources.check(source)
    problem = sources.problem_of(source)
    if isinstance(source, Family):
        source, judged, _ = source.parts()
        validation = sources.draw(judged, batch_size(source), (chosen.seed, SEED_STREAM), True)
    elif not isinstance(source, System):
        validation = sources.draw(source, _VALIDATION, (chosen.seed, SEED_STREAM), held_out=True)
    elif len(source) < 16:
        raise InputError("coarse spaces need a batch of 16 or more systems")
    else:
        cut = len(source) - min(_VALIDATION, len(source) // 8)
        source, validation = source.select(slice(cut)), source.select(slice(cut, None))
    with _workplace(device) as (runner, work):
        spaces = train_coarse(source, chosen, runner, work)
    if isinstance(source, Family):
        validation = validation.select(slice(batch_size(source, len(spaces.facts))))
    return Model(None, problem, [spaces], device=device).judged(
        validation.to(devices.resolve(device)), sorted({*TOLERANCES, chosen.rtol}, reverse=True)
    )


@contextmanager
def _workplace(device: Device) -> Iterator[tuple[Runner, str]]:
    """A runner, and a folder that its workers reach."""
    with devices.using(device):
        if cluster := remote.current():
            with cluster.folder() as work:
                yield cluster.runner, work
        else:
            with tempfile.TemporaryDirectory() as work:
                yield LocalRunner(), work


def _replaced(read: Callable[[int], bytes], new: int, content: bytes, leaf: int) -> bytes:
    return content if leaf == new else read(leaf)


def _as_data(data: Any) -> Data:
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not hasattr(data, "items") and not isinstance(data, files.Excerpt):
        raise InputError('the data must be a path, or named arrays such as {"x": x, "y": y}')
    return data
