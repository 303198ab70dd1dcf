"""Coordinates for the parameters, and the order in which a batch is solved."""

import numpy as np

_MOST_SPREAD = 2048  # samples; by then any other lies among solved ones


def coordinates(table: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Map parameters, (samples, parameters), to points at which each range has a length of one.

    A range on one side of zero is taken in its logarithm, as it is drawn. That is continued
    through zero by the inverse hyperbolic sine.
    """
    one_signed = np.sign(ranges).prod(1) > 0
    small = np.where(one_signed, abs(ranges).min(1) / 100, 1)
    values, ends = (np.where(one_signed, np.arcsinh(x / small), x) for x in (table, ranges.T))
    widths = ends[1] - ends[0]
    return (values - ends[0]) / np.where(widths > 0, widths, 1)


def coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """Order points from the most central, each as far as possible from all those before it.

    The first few then span the batch, so the others are interpolated and not extrapolated.
    """
    extents = np.ptp(points, axis=0)
    points = (points - points.min(0)) / np.where(extents > 0, extents, 1)
    order = [int(np.square(points - points.mean(0)).sum(1).argmin())]
    gaps = np.full(len(points), np.inf)
    for _ in range(min(len(points), _MOST_SPREAD) - 1):
        np.minimum(gaps, np.square(points - points[order[-1]]).sum(1), out=gaps)
        gaps[order[-1]] = -1
        order.append(int(gaps.argmax()))
    return np.concatenate([order, np.setdiff1d(np.arange(len(points)), order)])


def compact_pieces(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Split the rows of `points` into `count` equal pieces of neighbours, by bisection."""
    if count < 2:
        return [np.arange(len(points))]
    order = points[:, np.ptp(points, axis=0).argmax()].argsort(kind="stable")
    halves = np.split(order, [len(order) * (count // 2) // count])
    counts = count // 2, count - count // 2
    return [
        np.sort(half[piece])
        for half, own in zip(halves, counts, strict=True)
        for piece in compact_pieces(points[half], own)
    ]
