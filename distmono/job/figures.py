"""The pictures in a job's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distmono.core.arrays import as_numpy
from distmono.core.plots import draw
from distmono.job.curves import Curves
from distmono.mixture import MoNO


def samples(mono: MoNO, data: Mapping[str, Any]) -> Figure:
    """Plot the first channel of the best, the median and the worst prediction."""
    source, target = mono.source.parts[0], mono.target
    x, y = (side.arrange(data[side.key])[:, 0] for side in (source, target))
    predicted = target.arrange(mono.answer(data).y)[:, 0]
    grids = (source.grid, *[target.grid] * 3)
    errors = grids[1].norm(predicted - y) / grids[1].norm(y)
    ranked = errors.argsort()
    shown = {"best": ranked[0], "median": ranked[len(ranked) // 2], "worst": ranked[-1]}
    figure = Figure((11, 7), layout="constrained")
    for row, (label, i) in zip(figure.subplots(3, 4), shown.items(), strict=True):
        panels = {
            f"input {source.key}": x[i],
            f"true {target.key}": y[i],
            "predicted": predicted[i],
            f"{label} error: {errors[i]:.1%}": predicted[i] - y[i],
        }
        for axes, grid, (title, field) in zip(row, grids, panels.items(), strict=True):
            draw(axes, field, grid, title, signed="error" in title)
    return figure


def horizon(by_step: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure((8, 4), layout="constrained")
    axes, steps = figure.subplots(), [row["step"] for row in by_step]
    for kind in ("worst", "mean", "median"):
        axes.semilogy(steps, [row[f"{kind}_error"] for row in by_step], label=kind)
    axes.set(xlabel="steps from the start", ylabel="relative L2 error")
    axes.legend()
    return figure


def draw_at(axes: Axes, points: np.ndarray, field: torch.Tensor, title: str) -> None:
    """Draw a field over its `points` in the plane: if complex, at the phase of its peak."""
    values = as_numpy(field)
    if np.iscomplexobj(values):
        values = (values * np.exp(-1j * np.angle(values[abs(values).argmax()]))).real
    (x, y), limit = points.T, float(abs(values).max())
    axes.tripcolor(x, y, values, shading="gouraud", cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(aspect="equal", xticks=[], yticks=[])
    axes.margins(0)
    axes.set_title(title, size=10)


def curves(methods: Mapping[str, Curves]) -> Figure:
    figure = Figure((11, 4.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, curve in methods.items():
        median = (curve.residual / curve.residual[:, :1]).median(0).values
        style = {
            "linewidth": 3 if name == "learned" else 1.5,
            "linestyle": "--" if name == "oracle" else "-",
        }
        by_step.plot(median, label=name, **style)
        by_time.plot(1e3 * curve.seconds / len(curve.residual), median, **style)
    by_step.set(yscale="log", ylim=(1e-12, 1e2), xlabel="step", ylabel="median relative residual")
    by_time.set(xscale="log", xlabel="milliseconds a system")
    figure.legend(loc="outside right center")
    return figure


def choices(routers: Mapping[str, Curves], names: Sequence[str]) -> Figure:
    colours = colormaps["tab10"](torch.arange(len(names)).numpy() % 10)
    figure = Figure((11, 3.6), layout="constrained")
    for axes, (name, curve) in zip(figure.subplots(1, 2), routers.items(), strict=True):
        systems, steps = curve.choices.shape
        axes.imshow(
            as_numpy(curve.choices),
            ListedColormap(colours),
            aspect="auto",
            interpolation="nearest",
            vmin=-0.5,
            vmax=len(names) - 0.5,
            extent=(0.5, steps + 0.5, systems, 0),
        )
        axes.set(title=name, xlabel="step", ylabel="system")
    patches = [Patch(color=colour, label=name) for colour, name in zip(colours, names, strict=True)]
    figure.legend(handles=patches, loc="outside right center")
    return figure


def break_even(verdicts: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot total time against the number of solves, at each tolerance where learning pays."""
    figure = Figure((11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(verdicts), squeeze=False, sharey=True)[0]
    for axes, row in zip(panels, verdicts, strict=True):
        even, training = row["breaks even after"], row["training seconds"]
        solves = torch.logspace(-1.5, 2, 100, dtype=torch.float64) * even
        axes.loglog(
            solves,
            training + solves * row["ms with model"] / 1e3,
            label="with the model and its training",
        )
        axes.loglog(solves, solves * row["ms without"] / 1e3, label="without a model")
        axes.loglog(solves, solves * row["ms peer"] / 1e3, label=row["best peer"])
        axes.axvline(even, color="grey", linestyle=":")
        axes.set(title=f"to a relative residual of {row['rtol']:.0e}", xlabel="solves")
    panels[0].set_ylabel("seconds")
    panels[0].legend()
    return figure
