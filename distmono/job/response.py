"""The part of a job's report on its sweep: the response, with the tree's leaves drawn over it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.signal
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, SubFigure

from distmono.job import figures, sweep
from distmono.job.report import Report, Table
from distmono.job.sweep import SweepSection, Swept
from distmono.model.model import Model
from distmono.model.predictors.bases import BasesPredictor
from distmono.model.predictors.predictor import Wanted

_BY_MODEL = {"coarse": "by their leaf", "coarse+ancestor": "by a larger basis"}
_ON_THE_MESH = "on the mesh"
_LISTED = 16  # outputs
_PEAKS = "ABCDEF"
_WIDE = 30  # the ratio of greatest to least above which a scale is logarithmic


class _Plane(NamedTuple):
    """The first output over the one or two parameters with most points, the others held fixed.

    Attributes:
        names: The parameter along x, and then any along y.
        parameters: Every parameter's value at each point. Those, `values` and `leaves` are (y, x).
    """

    names: list[str]
    parameters: dict[str, np.ndarray]
    values: np.ndarray
    leaves: np.ndarray


def section(
    report: Report,
    rows: Table,
    model: Model,
    settings: SweepSection,
    swept: Swept,
    rtol: float,
) -> list[str]:
    count, verified = len(swept.converged), int(swept.converged.sum())
    ways = Counter[str]()
    for method, number in swept.methods.items():
        ways[_BY_MODEL.get(method, _ON_THE_MESH)] += number
    summary = f"sweep: {verified:,} of {count:,} samples verified to {rtol:.0e}"
    summary += f" in {swept.seconds:.1f} s"
    summary += "".join(f", {number:,} {way}" for way, number in ways.most_common())
    report.heading("The sweep")
    report.sentence(summary, f"{sweep.FILE} holds their inputs and outputs.")
    rows.append(
        {"section": "sweep", "samples": count, "converged": verified, "seconds": swept.seconds}
    )
    if not verified:
        return [summary]

    is_complex, several = np.iscomplexobj(swept.outputs), swept.outputs.shape[1] > 1
    shown = swept.outputs[:, :_LISTED]
    shown = np.where(swept.converged[:, None], abs(shown) if is_complex else shown, np.nan)
    label = "output 0" if several else "the output"
    label = f"magnitude of {label}" if is_complex else label
    axes = settings.axes(model.problem)
    if axes and count > 1:
        predictor = BasesPredictor.among(model.problem, model.accelerators)
        assert predictor is not None
        plane = _plane(predictor, axes, shown[:, 0])
        report.figure(_picture(predictor, plane, label), "The response and the leaves", dpi=140)
        held = [name for name in axes if name not in plane.names]
        if fixed := ", ".join(f"{name} = {plane.parameters[name][0, 0]:.3g}" for name in held):
            report.text(f"The picture is for {fixed}.")
    else:
        report.figure(_histogram(shown[:, 0], label), "The distribution of the output")
    measure = "magnitude" if is_complex else "value"
    columns = [f"{rank} {measure}" for rank in ("least", "median", "greatest")]
    quantiles = np.nanquantile(shown, [0, 0.5, 1], 0).T.tolist()
    report.table(
        [
            {"output": number, **dict(zip(columns, own, strict=True))}
            for number, own in enumerate(quantiles)
        ]
    )
    return [summary]


def _plane(predictor: BasesPredictor, axes: Mapping[str, np.ndarray], values: np.ndarray) -> _Plane:
    longest = sorted(axes, key=lambda name: -len(axes[name]))
    names = [name for name in longest[:2] if len(axes[name]) > 1]
    places = {name: np.array([[len(line) // 2]]) for name, line in axes.items()}
    for name, shape in zip(names, [(1, -1), (-1, 1)], strict=False):
        places[name] = np.arange(len(axes[name])).reshape(shape)
    indices = np.broadcast_arrays(*places.values())
    parameters = {name: axes[name][index] for name, index in zip(axes, indices, strict=True)}
    leaves = predictor.assign({name: x.ravel() for name, x in parameters.items()}, "cpu")[0]
    on_grid = values.reshape([len(line) for line in axes.values()])[tuple(indices)]
    return _Plane(names, parameters, on_grid, leaves.numpy().reshape(on_grid.shape))


def _picture(predictor: BasesPredictor, plane: _Plane, label: str) -> Figure:
    """Draw the response and, if the family has `points`, the fields at the peaks of a line."""
    points, row = predictor.family.points, len(plane.values) // 2
    peaks = _peaks(plane.values[row]) if points is not None else []
    figure = Figure((11, 6.9 if peaks else 5), layout="constrained")
    heights = [5, 1.9] if peaks else [5]
    top, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    axes = top.subplots()
    if len(plane.names) == 2:
        _draw_map(top, axes, plane, label)
    else:
        _draw_curve(axes, plane, label)
    if not peaks:
        return figure

    at_peaks = {name: x[row, peaks] for name, x in plane.parameters.items()}
    across = at_peaks[plane.names[0]]
    up = at_peaks[plane.names[1]] if len(plane.names) == 2 else plane.values[row, peaks]
    fields = predictor.answer(at_peaks, Wanted(judged=False, device="cpu")).y
    panels = below[0].subplots(1, len(peaks), squeeze=False)[0]
    circle = {"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": "#1c2024"}
    for letter, x, y, field, panel in zip(_PEAKS, across, up, fields, panels, strict=False):
        axes.text(x, y, letter, ha="center", va="center", size=9, weight="bold", bbox=circle)
        figures.draw_at(panel, points, field, f"{letter}: {plane.names[0]} {x:.4g}")
    return figure


def _draw_map(figure: SubFigure, axes: Axes, plane: _Plane, label: str) -> None:
    x, y = plane.parameters[plane.names[0]][0], plane.parameters[plane.names[1]][:, 0]
    across, up = _edges(x), _edges(y)
    image = axes.pcolormesh(across, up, plane.values, cmap="magma", norm=_scale(plane.values))
    figure.colorbar(image, ax=axes, label=label, pad=0.015, aspect=30)
    i, j = np.nonzero(np.diff(plane.leaves, axis=1))
    upright = np.array([[across[j + 1], up[i]], [across[j + 1], up[i + 1]]])
    i, j = np.nonzero(np.diff(plane.leaves, axis=0))
    level = np.array([[across[j], up[i + 1]], [across[j + 1], up[i + 1]]])
    segments = list(np.concatenate([upright, level], 2).transpose(2, 0, 1))
    axes.add_collection(LineCollection(segments, color="white", linewidth=0.5, snap=False))
    axes.set(xlabel=plane.names[0], ylabel=plane.names[1], xscale=_scale(x), yscale=_scale(y))
    axes.set_title(_title(plane, "white"), loc="left")


def _draw_curve(axes: Axes, plane: _Plane, label: str) -> None:
    x = plane.parameters[plane.names[0]][0]
    for border in _edges(x)[1:-1][np.diff(plane.leaves[0]) != 0]:
        axes.axvline(border, color="#c4c8cc", linewidth=0.6)
    axes.plot(x, plane.values[0], color="#08519c")
    axes.set(xlabel=plane.names[0], ylabel=label, xscale=_scale(x), yscale=_scale(plane.values))
    axes.set_title(_title(plane, "grey"), loc="left")


def _title(plane: _Plane, colour: str) -> str:
    title = "Each point is a verified solve."
    if plane.leaves.min() == plane.leaves.max():
        return title
    return f"{title} The {colour} lines are the borders of the tree's leaves."


def _histogram(values: np.ndarray, label: str) -> Figure:
    figure = Figure((11, 3.6), layout="constrained")
    axes, known = figure.subplots(), values[np.isfinite(values)]
    scale = _scale(known)
    bins = np.geomspace(known.min(), known.max(), 101).tolist() if scale == "log" else 100
    axes.hist(known, bins, color="#08519c")
    axes.set(xlabel=label, ylabel="samples", xscale=scale)
    return figure


def _peaks(line: np.ndarray) -> list[int]:
    """The places of a line's most prominent peaks, from left to right."""
    places, found = scipy.signal.find_peaks(
        np.log(line) if _scale(line) == "log" else line, prominence=0
    )
    return sorted(places[np.argsort(-found["prominences"])[: len(_PEAKS)]].tolist())


def _edges(centres: np.ndarray) -> np.ndarray:
    return np.r_[centres[0], (centres[:-1] + centres[1:]) / 2, centres[-1]]


def _scale(values: np.ndarray) -> str:
    known = values[np.isfinite(values)]
    is_wide = known.size and known.min() > 0 and known.max() > _WIDE * known.min()
    return "log" if is_wide else "linear"
