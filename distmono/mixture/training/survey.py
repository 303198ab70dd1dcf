"""The first pass over the data: check it, fingerprint it, sample it, and work out its grids."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from distmono.core.grid import Grid
from distmono.core.runner import Runner
from distmono.files.coordinates import coordinate_spacing
from distmono.mixture import Encoding, geometry
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.networks import Space


@dataclass(frozen=True)
class Survey:
    """`sample` holds some of the inputs, encoded."""

    source: Encoding
    target: Encoding
    sample: Tensor
    fingerprint: str
    assumed: list[str]


def block_bytes(settings: MixtureSettings) -> float:
    """A block exists in several forms at once, so it gets a small share of the memory."""
    return settings.memory_mb * 2**20 / 16


def survey(
    pairs: Pairs, settings: MixtureSettings, grids: tuple[Grid, Grid] | None, runner: Runner | None
) -> Survey:
    dimensions = (
        [g.ndim for g in grids] if grids else [settings.x_dimensions, settings.y_dimensions]
    )
    source = _provisional(pairs, pairs.x, dimensions[0], settings.x_mask)
    target = _provisional(pairs, pairs.y, dimensions[1], settings.y_mask)
    assumed = [
        f"{encoding.key} has {encoding.space.channels} channels, on axis {encoding.channel_axis}."
        for encoding, told in zip((source, target), dimensions, strict=True)
        if told is None and encoding.space.channels > 1
    ]
    room = int(4 * block_bytes(settings) // pairs.sample_bytes)
    count = min(max(4096, 64 * settings.leaves), max(room, 8 * settings.leaves, 64))
    generator = torch.Generator().manual_seed(settings.seed)
    chosen = torch.randperm(len(pairs), generator=generator) < count

    # Allocated at once: small pieces kept from every block would pin the heap between them.
    size, digest, filled = int(chosen.sum()), hashlib.sha256(), 0
    x, y = (torch.empty(size, *side.space.shape, dtype=torch.float64) for side in (source, target))
    look = partial(_look, source, target, chosen)
    for mark, *some in pairs.map("Checking the data", look, block_bytes(settings), runner):
        digest.update(mark)
        start, filled = filled, filled + len(some[0])
        x[start:filled], y[start:filled] = some
    for encoding in (source, target):
        digest.update(b"" if encoding.mask is None else encoding.mask.contiguous().numpy().data)

    grids = grids or _infer_grids(pairs, settings, x[:512], y[:512], assumed)
    # Channels in different units then count alike, in distances and in the loss.
    source = replace(source, space=Space(grids[0], x.shape[1]), scale=_sizes(x - x.mean(0), x))
    target = replace(target, space=Space(grids[1], y.shape[1]), scale=_sizes(y, y))
    return Survey(source, target, source.encode(x), digest.hexdigest(), assumed)


def _look(
    source: Encoding, target: Encoding, chosen: Tensor, pairs: Pairs, rows: range
) -> tuple[bytes, Tensor, Tensor]:
    """A block's fingerprint, and those of its pairs that are `chosen`."""
    x, y = pairs.read(rows, source, target)
    digest, kept = hashlib.sha256(), chosen[rows.start : rows.stop]
    for fields in (x, y):
        digest.update(fields.contiguous().numpy().data)
    return digest.digest(), x[kept], y[kept]


def _provisional(pairs: Pairs, key: str, dimensions: int | None, mask: str | None) -> Encoding:
    """A encoding that can arrange the data, before its grid and scale are known."""
    shape = list(pairs.arrays.shapes[key])
    axis = geometry.channel_axis(key, shape, dimensions)
    channels = 1 if axis is None else shape.pop(axis)
    space = Space(Grid(shape[1:]), channels)
    return Encoding(key, space, axis, (1.0,) * channels, pairs.mask(mask, space.grid.shape))


def _sizes(varying: Tensor, whole: Tensor) -> tuple[float, ...]:
    """Each channel's root mean square: of `varying`, unless that is only round-off of `whole`."""
    sizes, wholes = (f.transpose(0, 1).flatten(1).square().mean(1).sqrt() for f in (varying, whole))
    return tuple(size or 1.0 for size in sizes.where(sizes > 1e-6 * wholes, wholes).tolist())


def _infer_grids(
    pairs: Pairs, settings: MixtureSettings, x: Tensor, y: Tensor, assumed: list[str]
) -> tuple[Grid, Grid]:
    """Axes count from the last, since x and y are taken to share those that both have."""
    shared = min(x.ndim, y.ndim) - 2
    periodic = {
        axis: axis >= -shared and settings.periodic
        if settings.periodic is not None
        else all(geometry.looks_periodic(f, axis) for f in (x, y) if f.ndim - 2 >= -axis)
        for axis in range(2 - max(x.ndim, y.ndim), 0)
    }
    if settings.periodic is None and any(periodic.values()):
        which = ", ".join(str(axis) for axis, wraps in periodic.items() if wraps)
        assumed.append(f"Periodic along axis {which}: the data joins up smoothly there.")

    spacings, placement, reason = {}, None, ""
    for axis, name in zip(range(2 - x.ndim, 0), "xyz", strict=False):
        key = f"{name}-coordinate"
        if pairs.arrays.shapes.get(key) == (x.shape[axis],):
            spacings[axis], placement = coordinate_spacing(key, pairs.arrays.read(key))
            reason = "the file's coordinates say so"
    bounded = [axis for axis in range(-shared, 0) if not periodic[axis]]
    for key, fields in ((pairs.y, y), (pairs.x, x)):
        if not placement and (placement := geometry.vanishing_placement(fields, bounded)):
            reason = f"{key} dies away just where that puts the boundary"
    if not placement:
        placement, reason = "ends", "nothing in the data says otherwise"
    if bounded and not settings.placement:
        assumed.append(geometry.placement_note(placement, reason))
    placement = settings.placement or placement

    def grid(fields: Tensor) -> Grid:
        axes = range(2 - fields.ndim, 0)
        cells = {a: x.shape[a] - (placement == "ends" and not periodic[a]) for a in spacings}
        extent = [float(f"{spacings[a] * cells[a]:.6g}") if a in spacings else 1.0 for a in axes]
        boundary = ["periodic" if periodic[axis] else "dirichlet" for axis in axes]
        return Grid(fields.shape[2:], boundary, extent, placement)

    return grid(x), grid(y)
