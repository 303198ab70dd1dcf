"""Finding, in the data, what a mirror or a swap does to each channel.

Under a mirror, a velocity changes the sign of one component. Changing the other's in its place
leaves the linear part of a flow as it is, so a regression on whole fields, which learns little
more than that from a few hundred samples, cannot tell the two apart. A quadratic regression of the
output at a point on the input round it can, because every point is one more sample.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product

import torch
from torch import Tensor

from distmono.mixture import Encoding
from distmono.mixture.channels import ChannelMap, changed
from distmono.mixture.evidence import beats
from distmono.mixture.training.survey import Survey

_MOST_SAMPLES, _MOST_POINTS = 128, 128
_MOST_STENCIL = 40  # values, which have half their number squared of products
_MOST_MAPS, _MOST_CANDIDATES = 64, 4
_MOST_MEAN = 0.7  # of its root mean square, for a channel to count as taking both signs
_ASYMMETRY = 0.05  # the share by which the regression may do worse on the images

Move = Callable[[Tensor], Tensor]


def channel_maps(
    found: Survey, move: Move, swap: bool, guessing: bool
) -> list[tuple[ChannelMap, ChannelMap]]:
    """The likeliest maps of the input's and the output's channels when `move` moves the points.

    If `guessing`, there are none unless the images look as the data does.
    """
    x_maps = _possible(found.x, _encodings_by_channel(found), swap)
    y_maps = _possible(found.y, [found.target] * found.target.space.channels, swap)
    local = _LocalRegression.of(found)
    if local is None or (len(x_maps), len(y_maps)) == (1, 1):
        # With no evidence on single channels, only all of them together may change sign.
        alike = [(a, b) for a, b in product(x_maps, y_maps) if type(a) is type(b) is int]
        return sorted(alike, key=lambda pair: pair[0] != pair[1])
    x, y, errors = move(local.x), move(local.y), []
    for x_map in x_maps:
        guess = local.predicted(changed(x, x_map))
        errors += [((x_map, one), local.errors(guess, changed(y, one))) for one in y_maps]
    errors.sort(key=lambda entry: float(entry[1].mean()))
    best = errors[0][1]
    if guessing and beats(local.errors(local.predicted(local.x), local.y), best, _ASYMMETRY):
        return []
    return [maps for maps, own in errors[:_MOST_CANDIDATES] if not beats(best, own)]


def _encodings_by_channel(found: Survey) -> list[Encoding | None]:
    """The encoding of each of the joined input's channels, or None for a parameter."""
    fields = [part for part in found.source.parts if part.plain is None]
    own: list[Encoding | None] = [part for part in fields for _ in range(part.space.channels)]
    return own + [None] * (found.source.space.channels - len(own))


def _possible(fields: Tensor, encodings: Sequence[Encoding | None], swap: bool) -> list[ChannelMap]:
    """The channel maps that take values which the data has to others like them, simplest first.

    A channel that keeps its sign, such as a density, cannot change it. Two channels can be
    exchanged only if they have the same scale.
    """
    count, values = len(encodings), fields.transpose(0, 1).flatten(1)
    scales: list[float | None] = []  # None where a channel cannot change
    for channel, part in enumerate(encodings):
        own = list(encodings[:channel]).count(part)
        mean, size = values[channel].mean().abs(), values[channel].square().mean().sqrt()
        free = part is not None and not part.offset[own].any() and mean < _MOST_MEAN * size
        scales.append(float(part.scale[own].mean()) if part and free else None)
    free_channels = [channel for channel, scale in enumerate(scales) if scale is not None]

    def maps() -> Iterator[ChannelMap]:
        yield 1
        if len(free_channels) == count:
            yield -1
        for pairs in _exchanges(free_channels, scales) if swap else [[]]:
            order = list(range(1, count + 1))
            for a, b in pairs:
                order[a], order[b] = order[b], order[a]
            alone = [channel for channel in free_channels if order[channel] == channel + 1]
            for size in range(len(alone) + 1):
                for odd in combinations(alone, size):
                    if pairs or 0 < size < count:
                        yield [-n if channel in odd else n for channel, n in enumerate(order)]

    return list(islice(maps(), _MOST_MAPS))


def _exchanges(
    channels: Sequence[int], scales: Sequence[float | None]
) -> Iterator[list[tuple[int, int]]]:
    """Yield each set of disjoint pairs of `channels` that could be components of one vector."""
    if len(channels) < 2:
        yield []
        return
    first, *rest = channels
    for other in rest:
        if other - first <= 2 and scales[other] == scales[first]:
            for pairs in _exchanges([channel for channel in rest if channel != other], scales):
                yield [(first, other), *pairs]
    yield from _exchanges(rest, scales)


@dataclass(frozen=True, eq=False)
class _LocalRegression:
    """A quadratic regression of the output at a point on a stencil of the input round it.

    `x`, `y` and `points` are of other samples than it was fitted to, so that the data as given has
    no advantage over its images. Other points would not do where a field is constant in pieces.
    """

    x: Tensor
    y: Tensor
    points: Tensor
    weights: Tensor

    @classmethod
    def of(cls, found: Survey) -> "_LocalRegression | None":
        """Fit it to the survey's samples, if the output is on the input's grid."""
        x, y = found.x[: 2 * _MOST_SAMPLES], found.y[: 2 * _MOST_SAMPLES]
        shape = x.shape[2:]
        shared = found.target.plain is None and y.shape[2:][-len(shape) :] == shape
        if not shared or x.shape[1] * (1 + 2 * len(shape)) > _MOST_STENCIL:
            return None
        y = y.reshape(*y.shape[:2], -1, *shape)[:, :, -1]  # the last of any times
        generator = torch.Generator().manual_seed(0)
        points = torch.randint(shape.numel(), (len(x), 1, _MOST_POINTS), generator=generator)
        terms = _products(x[::2], points[::2]).flatten(0, 1).double()
        gram = terms.T @ terms
        gram.diagonal().add_(1e-6 * gram.diagonal().mean())
        labels = _at(y[::2], points[::2]).flatten(0, 1).double()
        weights = torch.linalg.solve(gram, terms.T @ labels)
        return cls(x[1::2], y[1::2], points[1::2], weights.float())

    def predicted(self, x: Tensor) -> Tensor:
        return _products(x, self.points) @ self.weights

    def errors(self, predicted: Tensor, y: Tensor) -> Tensor:
        return (predicted - _at(y, self.points)).flatten(1).norm(dim=1)


def _at(fields: Tensor, points: Tensor) -> Tensor:
    """The values, (samples, points, channels), of each sample's fields at its own points."""
    return fields.flatten(2).take_along_dim(points, dim=2).mT


def _products(x: Tensor, points: Tensor) -> Tensor:
    """The monomials of degree two or less, (samples, points, terms), in each stencil's values."""
    stencil = [x]
    for axis in range(2, x.ndim):
        reach = max(1, x.shape[axis] // 12)
        stencil += [x.roll(reach, axis), x.roll(-reach, axis)]
    values = torch.cat([_at(one, points) for one in stencil], dim=2)
    values = torch.cat([torch.ones_like(values[..., :1]), values], dim=2)
    first, second = torch.triu_indices(values.shape[2], values.shape[2])
    return values[..., first] * values[..., second]
