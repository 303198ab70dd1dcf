"""Plots of fields."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from distmono.core.arrays import as_numpy
from distmono.core.errors import InputError
from distmono.core.grid import Grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def check_sample(sample: int, count: int) -> None:
    if not -count <= sample < count:
        raise InputError(f"there is no sample {sample} to plot, among {count}")


def figure(panels: int) -> "tuple[Figure, list[Axes]]":
    """A row of panels, made by pyplot so that a notebook shows it and `pyplot.show` finds it."""
    from matplotlib import pyplot

    picture, axes = pyplot.subplots(
        1, panels, figsize=(4.5 * panels, 3.6), layout="constrained", squeeze=False
    )
    return picture, list(axes[0])


def draw(axes: "Axes", field: Any, grid: Grid | None, title: str, signed: bool = False) -> None:
    """Draw a field's real part: as a line, an image, or the middle slice of a box."""
    values = as_numpy(torch.as_tensor(field)).real
    if values.ndim == 3:
        values, title = values[:, :, values.shape[2] // 2], f"{title}, middle slice"
    axes.set_title(title)
    if values.ndim == 1:
        axes.plot(np.arange(len(values)) if grid is None else grid.points(0), values)
        return
    width, height = values.shape if grid is None else grid.extent[:2]
    limit = float(np.abs(values).max()) if signed else None
    image = axes.imshow(
        values.T,
        "RdBu_r" if signed else "viridis",
        origin="lower",
        extent=(0, width, 0, height),
        vmin=None if limit is None else -limit,
        vmax=limit,
    )
    axes.figure.colorbar(image, ax=axes, shrink=0.8)
