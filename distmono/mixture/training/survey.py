"""The first pass over the data: check it, fingerprint it, sample it, and work out its grids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.mixture import Encoding, Inputs, geometry
from distmono.mixture.ranges import Ranges
from distmono.mixture.training import layout
from distmono.mixture.training.groups import find_runs, sketch
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.roles import CALIBRATION, Grouping, roles
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.steps import Steps
from distmono.mixture.units import standardised
from distmono.networks import Space
from distmono.work.fingerprints import fingerprint
from distmono.work.runner import Runner


@dataclass(frozen=True)
class Survey:
    """The result of the first pass over the data: its encodings and a random subset of it.

    `x` and `y` hold the subset in the inside form, (samples, channels, *grid), and `role` each
    sample's role. Calibration samples are left out. `grouping` is None if samples are independent.
    """

    source: Inputs
    target: Encoding
    x: Tensor
    y: Tensor
    role: Tensor
    fingerprint: str
    assumed: list[str]
    ranges: Ranges
    grouping: Grouping | None


def block_bytes(settings: MixtureSettings) -> float:
    """The size in bytes of the blocks in which the data is read.

    A block exists in several forms at once, so it gets a small share of the memory.
    """
    return settings.memory_mb * 2**20 / 16


def survey(
    pairs: Pairs, settings: MixtureSettings, grids: tuple[Grid, Grid] | None, runner: Runner | None
) -> Survey:
    keys, assumed, settings = [*pairs.x, pairs.y], list[str](), settings.for_both_sides()
    if isinstance(pairs.arrays, Steps):
        assumed += [f"{key} changes from step to step." for key in pairs.arrays.forcing]
    if strays := [key for key in settings.parameters if key not in keys]:
        raise InputError(f"parameters names {strays[0]}, but the data used is {', '.join(keys)}")
    sides = [*"x" * len(pairs.x), "y"]
    known = [grids and grids[side == "y"] for side in sides]
    parts = [
        layout.provisional(pairs, key, side, settings, grid, assumed)
        for key, side, grid in zip(keys, sides, known, strict=True)
    ]
    chosen = _chosen(pairs, settings)
    samples, sketches, marks = _sampled(pairs, settings, parts, chosen, runner)
    picked = pairs.picked(settings.picked, range(len(pairs)))
    grouping = _grouping(pairs, settings, sketches, picked)
    del sketches
    if grouping is None:
        role = roles(samples[:-1], settings.seed, picked[chosen])
    else:
        role = grouping.role[chosen]
        assumed.append(grouping.note)
    free = role != CALIBRATION
    if free.any():
        role = role[free]
        for number in range(len(samples)):  # One at a time, so that only one is ever held twice.
            samples[number] = samples[number][free]

    fields = [number for number, part in enumerate(parts) if part.plain is None]
    if fields and not grids:
        named = [(keys[number], samples[number][:512]) for number in fields]
        inferred = layout.infer_grids(pairs, settings, named, assumed)
        for number, grid in zip(fields, inferred, strict=True):
            known[number] = grid
    for number, part in enumerate(parts):
        if (own := known[number]) and part.plain is None:
            part = replace(part, space=Space(own, part.space.channels))
        parts[number] = standardised(part, samples[number], sides[number] == "y")
    if _lacks_its_far_boundary(parts, samples[-1][:512]):
        for number in fields:
            closing = "replicate" if sides[number] == "x" else "circular"
            parts[number] = parts[number].closed(closing)
    source, target = Inputs(parts[:-1]), parts[-1]
    encoded = source.encode_each(samples[:-1])
    x, y = source.joined(encoded), target.encode(samples[-1])
    ranges = Ranges.around(source, encoded)
    groups = None if grouping is None else grouping.group
    content = fingerprint(marks, [part.mask for part in parts], picked, groups)
    return Survey(source, target, x, y, role, content, assumed, ranges, grouping)


def grouping_of(
    pairs: Pairs, settings: MixtureSettings, source: Inputs, target: Encoding
) -> Grouping | None:
    """The `grouping` that a survey would find, for data whose encodings are known."""
    nobody = torch.zeros(len(pairs), dtype=torch.bool)
    sketches = _sampled(pairs, settings, [*source.parts, target], nobody, None)[1]
    return _grouping(pairs, settings, sketches, pairs.picked(settings.picked, range(len(pairs))))


def _grouping(
    pairs: Pairs, settings: MixtureSettings, sketches: Sequence[Tensor], picked: Tensor
) -> Grouping | None:
    """The groups that the settings name, or else the runs that the samples' `sketches` show."""
    if settings.groups is not None:
        group, origin = pairs.groups(settings.groups), f"Groups labelled by {settings.groups}"
    elif isinstance(pairs.arrays, Steps):
        group, origin = torch.arange(len(pairs)) // pairs.arrays.length, "Trajectories"
    elif (runs := find_runs(sketches[:-1], sketches[-1])) is not None:
        group, origin = runs, "Runs of samples that follow from each other"
    else:
        return None
    found = Grouping.of(group, settings.seed, picked)
    return replace(found, note=f"{origin}: {int(group.max()) + 1:,}. {found.note}")


def _lacks_its_far_boundary(parts: Sequence[Encoding], y: Tensor) -> bool:
    """Whether points lie at i/n and the output vanishes on the unstored far boundary."""
    grid = parts[-1].grid
    alike = all(p.mask is None and (p.plain is not None or p.grid == grid) for p in parts)
    bounded = [axis for axis in range(-grid.ndim, 0) if not grid.periodic[axis]]
    return alike and grid.placement == "near-end" == geometry.vanishing_placement(y, bounded)


def _chosen(pairs: Pairs, settings: MixtureSettings) -> Tensor:
    """Flags, (samples,), for the survey's random subset."""
    room = int(4 * block_bytes(settings) // pairs.sample_bytes)
    count = min(max(4096, 64 * settings.leaves), max(room, 8 * settings.leaves, 64))
    generator = torch.Generator().manual_seed(settings.seed)
    return torch.randperm(len(pairs), generator=generator) < count


def _sampled(
    pairs: Pairs,
    settings: MixtureSettings,
    parts: Sequence[Encoding],
    chosen: Tensor,
    runner: Runner | None,
) -> tuple[list[Tensor], list[Tensor], list[str]]:
    """Each part's `chosen` samples, arranged; each part's sketches; each block's fingerprint."""
    seen, filled = 0, 0
    samples, sketches, marks = list[Tensor](), list[Tensor](), list[str]()
    look = partial(_look, Inputs(parts[:-1]), parts[-1], chosen)
    for mark, some, brief in pairs.map("Checking the data", look, block_bytes(settings), runner):
        if not seen:
            # Allocated at once: small pieces kept from every block would pin the heap between them.
            samples = [piece.new_empty(int(chosen.sum()), *piece.shape[1:]) for piece in some]
            sketches = [piece.new_empty(len(pairs), piece.shape[1]) for piece in brief]
        marks.append(mark)
        for sample, piece in zip(samples, some, strict=True):
            sample[filled : filled + len(piece)] = piece
        for whole, piece in zip(sketches, brief, strict=True):
            whole[seen : seen + len(piece)] = piece
        seen, filled = seen + len(brief[0]), filled + len(some[0])
    return samples, sketches, marks


def _look(
    source: Inputs, target: Encoding, chosen: Tensor, pairs: Pairs, rows: range
) -> tuple[str, list[Tensor], list[Tensor]]:
    """A block's fingerprint, those of its samples that are `chosen`, and sketches of them all."""
    x, y = pairs.read(rows, source, target)
    batches, kept = [*x, y], chosen[rows.start : rows.stop]
    return fingerprint(batches), [batch[kept] for batch in batches], list(map(sketch, batches))
