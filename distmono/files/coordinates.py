"""Inference of a grid's spacing and placement from stored coordinates, and checks of strides."""

from collections.abc import Sequence

import numpy as np
import torch

from distmono.core.errors import InputError
from distmono.core.grid import Grid


def coordinate_spacing(key: str, coordinates: np.ndarray) -> tuple[float, str | None]:
    """Return the spacing of n coordinates, and their placement, or None if it cannot be inferred.

    It is "centres" or "near-end" if n cells make a round length and n - 1 cells do not.
    """
    points = torch.from_numpy(coordinates.astype(float))
    spacing = float(points[-1] - points[0]) / (len(points) - 1)
    if not spacing or not ((points.diff() - spacing).abs() <= 0.01 * abs(spacing)).all():
        raise InputError(f"{key} is not evenly spaced; resample the data to an even grid")

    def is_round(length: float) -> bool:
        return abs(float(f"{length:.2g}") / length - 1) < 1e-5

    if not is_round(len(points) * spacing) or is_round((len(points) - 1) * spacing):
        return abs(spacing), None
    halfway = abs(float(points[0]) / spacing % 1 - 0.5) < 0.05
    return abs(spacing), "centres" if halfway else "near-end"


def check_stride(stride: int, stored: Grid) -> None:
    """Refuse a stride after which the points would no longer span the `stored` grid's domain."""
    cells = [round(length / h) for length, h in zip(stored.extent, stored.spacing, strict=True)]
    if stride > 1 and stored.placement == "centres":
        raise InputError(f"--stride {stride} would move cell centres off centre; leave it out")
    if any(count % stride for count in cells):
        raise InputError(
            f"--stride {stride} would move the boundary; it must divide the cells, {by(cells)}"
        )


def by(counts: Sequence[int]) -> str:
    return " x ".join(map(str, counts))
