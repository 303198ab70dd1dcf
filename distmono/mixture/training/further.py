"""Fitting the experts of a mixture again, under its own tree: one afresh, or all of them further.

A model keeps none of its data. So that an expert which is fitted further does not forget, it
rehearses: it is also fitted to its own former answers, at inputs drawn like those of its leaf.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from distmono import files
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.mixture import Experts, MoNO
from distmono.mixture.ranges import Ranges
from distmono.mixture.slides import NOTICEABLE_CUT
from distmono.mixture.training.budget import Budget
from distmono.mixture.training.horizon import as_stepper
from distmono.mixture.training.node import Evidence, NodeFit, stage_fits
from distmono.mixture.training.pairs import Data, Pairs, as_keys, open_pairs
from distmono.mixture.training.roles import BORROWED, Grouping
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard, Sharding
from distmono.mixture.training.survey import block_bytes, grouping_of
from distmono.networks import Interpolant
from distmono.trees import Envelopes, bounds
from distmono.work import progress
from distmono.work.runner import Runner

CHANGEABLE = {"x", "y", "trajectories", "picked", "groups", "overlap", "seed", "steps", "effort"}
CHANGEABLE |= {"batch_size", "learning_rate", "weight_decay", "optimiser", "slopes", "emphasis"}
"""The settings that leave the tree, the encodings and the kind of expert as they are."""

_RATE, _STEPS = 0.15, 0.5  # of those of a first fit
_MOST_REHEARSED = 4096
_FAR_WORSE, _SMALL_ERROR = 5, 0.01


def retrained(
    mono: MoNO, leaf: int, data: Data, settings: MixtureSettings, runner: Runner, work: str
) -> MoNO:
    """The mixture with the expert of `leaf` fitted afresh to the samples that reach it."""
    settings = for_model(settings, mono)
    mono = _with_slides_for(data, mono, settings)
    counts, grouping, _ = _sorted_by_leaf(mono, data, settings, work, leaf)
    if not counts[leaf, :, 0].any():
        raise InputError(f"no sample reaches leaf {leaf}")
    fit = _fit(mono, leaf, counts, settings, work)
    runner.train("Fitting the expert", stage_fits([fit]))
    evidence, rows = fit.evidence(), mono.envelopes.rows.clone()
    leaves = list(mono.leaves)
    level = None if mono.bound is None else bounds.level_alone(mono.bound, evidence.calibration)
    leaves[leaf], rows[leaf] = replace(evidence.leaf, level=level), evidence.envelope
    mono = replace(mono, experts=_experts(mono, [fit]), leaves=leaves, envelopes=Envelopes(rows))
    return as_stepper(mono, data, settings, grouping)


def continued(mono: MoNO, data: Data, settings: MixtureSettings, runner: Runner, work: str) -> MoNO:
    """The mixture with each expert that new samples reach fitted further, to them as well."""
    budget = Budget.of(settings.seconds) if settings.seconds else None
    settings = for_model(settings, mono)
    mono = _with_slides_for(data, mono, settings)
    counts, grouping, ranges = _sorted_by_leaf(mono, data, settings, work, None)
    reached = counts[..., 0].any(1).nonzero()[:, 0].tolist()
    fits = [_further(mono, _fit(mono, leaf, counts, settings, work), settings) for leaf in reached]
    if budget:
        fits = budget.shared_among(fits)
    with progress.counting("Fitting experts", sum(fit.schedule.steps for fit in fits)):
        runner.train("Fitting experts", stage_fits(fits))
    evidence = files.each(NodeFit.evidence, fits)
    leaves, rows = list(mono.leaves), mono.envelopes.rows.clone()
    for leaf, found in zip(reached, evidence, strict=True):
        rows[leaf] = found.envelope
        samples, error = leaves[leaf].samples + found.leaf.samples, found.leaf.error
        error = leaves[leaf].error if error is None else error
        leaves[leaf] = replace(found.leaf, samples=samples, error=error, level=leaves[leaf].level)
    mono = replace(
        mono,
        experts=_experts(mono, fits),
        leaves=leaves,
        assumed=[*mono.assumed, *_warnings(mono, evidence)],
        envelopes=Envelopes(rows),
        ranges=mono.ranges and mono.ranges.joined(ranges),
    )
    return as_stepper(_recalibrated(mono, reached, evidence), data, settings, grouping)


def for_model(settings: MixtureSettings, mono: MoNO) -> MixtureSettings:
    """The settings with the model's own names for whatever arrays they do not name."""
    if mono.stepper is None:
        if settings.trajectories:
            raise InputError("this model was fitted to pairs, so it cannot take trajectories")
        return settings
    state, *others = mono.source.keys
    x = settings.x or others
    named = zip(others, as_keys(x)[-len(others) :], strict=False)
    forcing = [key for own, key in named if own in mono.stepper.forcing]
    names = {"trajectories": settings.trajectories or state, "x": x, "forcing": forcing}
    return settings.model_copy(update=names)


def _sorted_by_leaf(
    mono: MoNO, data: Data, settings: MixtureSettings, work: str, only: int | None
) -> tuple[Tensor, Grouping | None, Ranges]:
    """Write the shards of every leaf, or `only` of one; return their counts, groups and ranges."""
    with _opened(mono, data, settings) as pairs:
        pairs.check_extent(mono.source)
        grouping = grouping_of(pairs, settings, mono.source, mono.target)
        sharding = Sharding(
            folder=work,
            source=mono.source,
            target=mono.target,
            symmetries=mono.symmetries,
            tree=mono.tree,
            probe=mono.probe,
            settings=settings,
            grouping=grouping,
            only=only,
        )
        return sharding.write(pairs), grouping, _ranges(mono, pairs, settings)


def _ranges(mono: MoNO, pairs: Pairs, settings: MixtureSettings) -> Ranges:
    def of(rows: range) -> Ranges:
        inputs = pairs.read(rows, mono.source, mono.target)[0]
        return Ranges.around(mono.source, mono.source.encode_each(inputs))

    return reduce(Ranges.joined, map(of, pairs.spans(block_bytes(settings))))


def _with_slides_for(data: Data, mono: MoNO, settings: MixtureSettings) -> MoNO:
    """The mixture with slides that centre the new fronts too, which must lose nothing by that."""
    symmetries = mono.symmetries
    if not symmetries.slides:
        return mono
    with _opened(mono, data, settings) as pairs:
        for rows in pairs.spans(block_bytes(settings)):
            inputs, outputs = pairs.read(rows, mono.source, mono.target)
            x, y = mono.source.encode(inputs), mono.target.encode(outputs)
            symmetries = symmetries.reaching(x)
            if symmetries.cut_from(x, y).max() > NOTICEABLE_CUT:
                raise InputError(
                    "this model shifts each front to the middle, which would cut off part of the "
                    "new samples; fit a new model to the old and the new together"
                )
    return replace(mono, symmetries=symmetries)


def _opened(mono: MoNO, data: Data, settings: MixtureSettings) -> AbstractContextManager[Pairs]:
    usual = mono.source.keys, mono.target.key
    return open_pairs(data, settings.x, settings.y, usual, settings.stepping)


def _fit(mono: MoNO, leaf: int, counts: Tensor, settings: MixtureSettings, work: str) -> NodeFit:
    blueprint = mono.experts.blueprint
    shard = Shard.of(work, counts, [leaf], int(counts[leaf].sum()))
    recipe = settings.recipe(blueprint.kind, blueprint.source)
    schedule = recipe.schedule(shard.count, settings.seed)
    return NodeFit(
        work,
        leaf,
        shard,
        blueprint,
        schedule,
        recipe.slopes,
        mono.target,
        mono.symmetries,
        rolls_out=mono.stepper is not None,
    )


def _further(mono: MoNO, fit: NodeFit, settings: MixtureSettings) -> NodeFit:
    """A fit that starts from its leaf's expert, and rehearses what that knows."""
    start, rehearsed = (
        files.join(fit.folder, name, f"{fit.node}.safetensors") for name in ("starts", "rehearsed")
    )
    files.write_bytes(start, mono.experts.read(fit.node))
    room = int(block_bytes(settings) // (mono.source.space.size + mono.target.space.size))
    count = min(max(mono.leaves[fit.node].samples, 1024), _MOST_REHEARSED, max(room, 64))
    x, y = _rehearsal(mono, fit, count)
    borrowed = torch.full((len(x),), BORROWED)
    columns = {"x": x, "y": y, "readings": mono.probe.read(x), "role": borrowed}
    files.write_tensors(rehearsed, columns | {"number": -borrowed, "group": -2 * borrowed})
    shard = fit.shard
    shard = Shard(
        [*shard.paths, rehearsed], shard.count, shard.most + len(x), shard.borrowed + len(x)
    )
    recipe = settings.recipe(fit.blueprint.kind, fit.blueprint.source)
    if settings.learning_rate is None:
        recipe = replace(recipe, learning_rate=_RATE * recipe.learning_rate)
    if settings.steps is None:
        recipe = replace(recipe, effort=_STEPS * recipe.effort)
    schedule = recipe.schedule(shard.size, settings.seed)
    familiar = mono.envelopes.rows[fit.node].tolist()
    return replace(fit, shard=shard, schedule=schedule, start=start, familiar=familiar)


@torch.no_grad()
def _rehearsal(mono: MoNO, fit: NodeFit, count: int) -> tuple[Tensor, Tensor]:
    """Aligned inputs like those that a leaf was fitted to, and its expert's outputs for them.

    Their leading POD coordinates are drawn within the leaf's envelope, and the rest varies as it
    does among the new inputs. An interpolant has no need of that, since it knows its samples.
    """
    expert = mono.experts.get(fit.node, CPU)
    if isinstance(expert, Interpolant):
        return expert.samples()
    generator, probe = torch.Generator().manual_seed(fit.schedule.seed), mono.probe
    new = fit.shard.load()["x"][:_MOST_REHEARSED].flatten(1) * probe.root
    rest = (new - new.mean(0))[torch.randint(len(new), (count,), generator=generator)]
    along = mono.envelopes.draw(fit.node, count, generator) - rest @ probe.basis.T
    drawn = probe.mean * probe.root + rest + along @ probe.basis
    # Among the new samples, their labels are better than the former answers.
    spacing = torch.cdist(new, new).fill_diagonal_(torch.inf).amin(1).nan_to_num(posinf=0)
    apart = torch.cdist(drawn, new).amin(1) >= spacing.quantile(0.9)
    x = (drawn / probe.root.clamp_min(1e-30)).view(-1, *mono.source.space.shape)
    y = torch.cat([mono.symmetries.ask(expert, some) for some in x.split(256)])
    return x[apart], y[apart]


def _warnings(before: MoNO, evidence: Sequence[Evidence]) -> list[str]:
    """A sentence for the user, if the new samples are answered far worse than the old were."""
    old = before.info()["held_out_error"]
    new = float(torch.cat([one.validation.errors for one in evidence]).nanmean())
    if old is not None and new > max(_FAR_WORSE * old, _SMALL_ERROR):
        return [
            f"warning: the held-out error is {new:.2g} on the new samples, but was {old:.2g} on "
            "the old. The bases stay, and may not hold them; fit a new model to all the samples."
        ]
    return []


def _recalibrated(mono: MoNO, reached: Sequence[int], evidence: Sequence[Evidence]) -> MoNO:
    """The mixture with its bounds widened to cover the new samples too, or with none."""
    if mono.bound is None:
        return mono
    levels = [mono.leaves[leaf].level for leaf in reached]
    excess = bounds.excess(mono.bound, levels, [one.calibration for one in evidence])
    if excess is None:
        note = "There are no error bounds: too few samples were added to calibrate them again."
        return replace(mono, bound=None, assumed=[*mono.assumed, note])
    leaves = list(mono.leaves)
    for leaf, level in zip(reached, levels, strict=True):
        if level is not None:
            leaves[leaf] = replace(leaves[leaf], level=level + max(excess, 0))
    return replace(mono, leaves=leaves)


def _experts(mono: MoNO, fits: Sequence[NodeFit]) -> Experts:
    new = {fit.node: files.read_bytes(fit.expert_file) for fit in fits}
    read = partial(_replaced, mono.experts.read, new)
    return Experts(mono.experts.blueprint, read, mono.experts.memory)


def _replaced(read: Callable[[int], bytes], new: Mapping[int, bytes], leaf: int) -> bytes:
    return new[leaf] if leaf in new else read(leaf)
