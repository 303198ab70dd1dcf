"""Working out a grid from the data on it, since most files do not say."""

from collections.abc import Sequence

from torch import Tensor

from distmono.core.errors import InputError
from distmono.files.excerpts import MOST_CHANNELS

_PLACES = {
    "ends": "include both boundaries",
    "near-end": "lie at i/n, without the far boundary",
    "centres": "lie at cell centres",
}


def channel_axis(
    key: str,
    shape: Sequence[int],
    dimensions: int | None,
    mixed: Sequence[int] = (),
    points: Sequence[int] | None = None,
) -> int | None:
    """The axis of an array that holds channels: 1, -1 or None.

    If the grid's shape `points` is known, it is the axis left over. Otherwise it is a very short
    axis, or else one of the axes `mixed`, along which the units seem to change.
    """
    axes = len(shape) - 1
    first = axes > 1 and shape[1] <= MOST_CHANNELS
    last = axes > 1 and shape[-1] <= MOST_CHANNELS
    if points is not None and shape[1:-1] != shape[2:]:
        first, last = tuple(shape[2:]) == points, tuple(shape[1:-1]) == points
    elif not (first or last):
        first, last = 1 in mixed, -1 in mixed
    if dimensions is None:
        has_channels = first or last or axes == 4
        dimensions = axes - 1 if has_channels else axes
    if not 1 <= dimensions <= 3 or axes - dimensions not in (0, 1):
        wanted = dimensions if 1 <= dimensions <= 3 else "1 to 3"
        raise InputError(
            f"{key} has shape {tuple(shape)}; it needs an axis of samples, "
            f"perhaps one of channels, and {wanted} of points"
        )
    if axes == dimensions:
        return None
    return -1 if last and not first else 1


def neighbours_are_unrelated(rows: Tensor) -> bool:
    """Whether nearby entries of `rows`, (samples, entries), differ as much as any two do.

    That is true of a list of parameters, and false of any field that its grid resolves.
    """
    centred = rows - rows.mean(0)
    sizes = centred.abs().mean(0)
    varying = sizes > 1e-12 * rows.abs().amax(0)
    if len(rows) < 8 or varying.sum() < 3:
        return False
    scores = centred[:, varying] / sizes[varying]
    any_two = 2 * scores.var(1).mean()
    nearby = [(scores[:, lag:] - scores[:, :-lag]).square().mean() for lag in (1, 2)]
    return bool(any_two > 1e-6) and all(abs(mean / any_two - 1) < 0.4 for mean in nearby)


def looks_periodic(fields: Tensor, axis: int) -> bool:
    """Whether the fields curve about as much across the two ends of an axis as inside it."""
    along = fields.movedim(axis, -1).flatten(0, -2)
    curvature = (along.roll(1, 1) - 2 * along + along.roll(-1, 1)).abs().mean(0)
    if len(curvature) < 8:
        return False
    seam, beside = curvature[[0, -1]].mean(), curvature[[1, 2, -3, -2]].mean()
    return bool(beside / 2 < seam < 1.5 * beside)


def vanishing_placement(fields: Tensor, axes: Sequence[int]) -> str | None:
    """Infer the placement of grid points from where the fields extrapolate to zero.

    Returns None unless all `axes` show the same placement.
    """
    found = set()
    for axis in axes:
        size = fields.movedim(axis, -1).flatten(0, -2).square().mean(0).sqrt()
        # How many cells beyond each end point a straight line reaches zero.
        near, far = (size[[0, -1]] / (size[[1, -2]] - size[[0, -1]])).tolist()
        if 0 <= near < 0.2 and 0 <= far < 0.2:
            found.add("ends")
        elif 0 <= near < 0.2 and 0.6 < far < 2.5:
            found.add("near-end")
        elif 0.3 < near < 0.9 and 0.3 < far < 0.9:
            found.add("centres")
        else:
            return None
    return found.pop() if len(found) == 1 else None


def placement_note(placement: str, reason: str) -> str:
    return f"Points {_PLACES[placement]} (placement {placement}): {reason}."
