"""The first pass over the data: check it, fingerprint it, sample it, and work out its grids."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.mixture import Encoding, Inputs, geometry
from distmono.mixture.training import layout
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.roles import CALIBRATION, roles
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.units import standardised
from distmono.networks import Space
from distmono.work.runner import Runner


@dataclass(frozen=True)
class Survey:
    """The result of the first pass over the data: its encodings and a random subset of it.

    `x` and `y` hold the subset in the inside form, (samples, channels, *grid), and `role` each
    sample's role. Calibration samples are left out.
    """

    source: Inputs
    target: Encoding
    x: Tensor
    y: Tensor
    role: Tensor
    fingerprint: str
    assumed: list[str]


def block_bytes(settings: MixtureSettings) -> float:
    """The size in bytes of the blocks in which the data is read.

    A block exists in several forms at once, so it gets a small share of the memory.
    """
    return settings.memory_mb * 2**20 / 16


def survey(
    pairs: Pairs, settings: MixtureSettings, grids: tuple[Grid, Grid] | None, runner: Runner | None
) -> Survey:
    keys, assumed = [*pairs.x, pairs.y], list[str]()
    if strays := [key for key in settings.parameters if key not in keys]:
        raise InputError(f"parameters names {strays[0]}, but the data used is {', '.join(keys)}")
    sides = [*"x" * len(pairs.x), "y"]
    known = [grids and grids[side == "y"] for side in sides]
    parts = [
        layout.provisional(pairs, key, side, settings, grid, assumed)
        for key, side, grid in zip(keys, sides, known, strict=True)
    ]
    samples, picked, fingerprint = _sampled(pairs, settings, parts, runner)
    role = roles(samples[:-1], settings.seed, picked)
    if (free := role != CALIBRATION).any():
        role, samples = role[free], [samples.pop(0)[free] for _ in parts]

    fields = [number for number, part in enumerate(parts) if part.plain is None]
    if fields and not grids:
        named = [(keys[number], samples[number][:512]) for number in fields]
        for number, grid in zip(
            fields, layout.infer_grids(pairs, settings, named, assumed), strict=True
        ):
            known[number] = grid
    for number, part in enumerate(parts):
        if (own := known[number]) and part.plain is None:
            part = replace(part, space=Space(own, part.space.channels))
        parts[number] = standardised(part, samples[number], sides[number] == "y")
    if _lacks_its_far_boundary(parts, samples[-1][:512]):
        for number in fields:
            parts[number] = parts[number].closed(
                "replicate" if sides[number] == "x" else "circular"
            )
    source, target = Inputs(parts[:-1]), parts[-1]
    x, y = source.encode(samples[:-1]), target.encode(samples[-1])
    return Survey(source, target, x, y, role, fingerprint, assumed)


def _lacks_its_far_boundary(parts: Sequence[Encoding], y: Tensor) -> bool:
    """Whether points lie at i/n and the output vanishes on the unstored far boundary."""
    grid = parts[-1].grid
    alike = all(p.mask is None and (p.plain is not None or p.grid == grid) for p in parts)
    bounded = [axis for axis in range(-grid.ndim, 0) if not grid.periodic[axis]]
    return alike and grid.placement == "near-end" == geometry.vanishing_placement(y, bounded)


def _sampled(
    pairs: Pairs, settings: MixtureSettings, parts: Sequence[Encoding], runner: Runner | None
) -> tuple[list[Tensor], Tensor, str]:
    """Some samples of each part, arranged; which were picked; and a fingerprint of all the data."""
    room = int(4 * block_bytes(settings) // pairs.sample_bytes)
    count = min(max(4096, 64 * settings.leaves), max(room, 8 * settings.leaves, 64))
    generator = torch.Generator().manual_seed(settings.seed)
    chosen = torch.randperm(len(pairs), generator=generator) < count
    picked = pairs.picked(settings.picked, range(len(pairs)))

    # Allocated at once: small pieces kept from every block would pin the heap between them.
    size, digest, filled = int(chosen.sum()), hashlib.sha256(picked.numpy().data), 0
    samples = [torch.empty(size, *part.space.shape, dtype=torch.float64) for part in parts]
    look = partial(_look, Inputs(parts[:-1]), parts[-1], chosen)
    for mark, some in pairs.map("Checking the data", look, block_bytes(settings), runner):
        digest.update(mark)
        start, filled = filled, filled + len(some[0])
        for sample, piece in zip(samples, some, strict=True):
            sample[start:filled] = piece
    for part in parts:
        digest.update(b"" if part.mask is None else part.mask.contiguous().numpy().data)
    return samples, picked[chosen], digest.hexdigest()


def _look(
    source: Inputs, target: Encoding, chosen: Tensor, pairs: Pairs, rows: range
) -> tuple[bytes, list[Tensor]]:
    """A block's fingerprint, and those of its samples that are `chosen`."""
    x, y = pairs.read(rows, source, target)
    digest, kept = hashlib.sha256(), chosen[rows.start : rows.stop]
    for fields in (*x, y):
        digest.update(fields.contiguous().numpy().data)
    return digest.digest(), [fields[kept] for fields in (*x, y)]
