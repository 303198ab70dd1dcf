"""The part of a job's report on coarse spaces: the leaves, and the router's choices."""

import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.errors import ConvergenceWarning
from distmono.core.plots import draw
from distmono.job.report import Report, Table
from distmono.job.verdict import TEST_SEED
from distmono.model.model import Model
from distmono.model.paths import Forced, Path
from distmono.pipelines.prediction import evaluate
from distmono.reduced.bases import ReducedBases
from distmono.solvers import Solution, System, solve

_GUESS = "the guess alone"
# Cool for what was learned, and warm for what is classical.
_COLOURS = {_GUESS: "#9ecae1", "centre": "#08519c", "basis": "#31a354", "factors": "#e6550d"}
_OTHER = "#a50f15"


def section(
    report: Report,
    rows: Table,
    model: Model,
    spaces: ReducedBases,
    problem: Any,
    count: int,
    rtol: float,
) -> list[str]:
    fields = problem.draw(count, TEST_SEED)
    system, routed = problem.system(**fields), Forced([spaces], Path(spaces.name, spaces.name))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        solution = solve(system, rtol=rtol, model=routed)
        traced = solve(system.select(slice(128)), rtol=rtol, model=routed, history=True)
    # The method that finished each system.
    last = np.array([m.rpartition("+")[2].replace(spaces.name, _GUESS) for m in solution.method])
    evidence, ranks = spaces.evidence or {}, spaces.leaf_ranks
    gain = evidence["one leaf"]["cost"] / evidence["tree"]["cost"]
    summary = [
        f"tree: {len(ranks)} leaves of rank {min(ranks)} to {max(ranks)}; by modelled cost, "
        f"{gain:.1f} times as fast as one leaf at its best rank"
        if len(ranks) > 1
        else f"tree: one leaf of rank {ranks[0]}, since no split made solves cheaper"
    ]
    report.heading("The tree")
    report.text(
        f"{summary[0]}. Each point is one of {count} unseen systems, placed by the two weights "
        f"that change the solution most. On the right is what brought it to {rtol:.0e}."
    )
    report.figure(_over_the_weights(spaces, system, last), "Leaves and methods over the weights")
    report.figure(_fields(problem, system, solution, last), "Solutions of unseen systems")

    shares = Counter(last.tolist()).most_common()
    summary.append(
        f"router ({'trained' if spaces.router else 'untrained'}), to {rtol:.0e}: "
        + ", ".join(f"{number / count:.0%} by {name}" for name, number in shares)
    )
    report.heading("The router's choices")
    report.text(
        f'{summary[-1]}. "centre" takes Krylov steps around the factors of the matrix at the '
        f'centre of the leaf, and "basis" projects on its basis again. The others are classical. '
        + _training(evidence.get("router"), spaces.router is not None)
    )
    report.figure(_histories(traced), "Residuals against steps, by the corrector chosen")
    steps = as_numpy(torch.as_tensor(solution.steps))
    table: Table = [
        {
            "methods": name,
            "systems": number,
            "mean steps": float(steps[solution.method == name].mean()),
        }
        for name, number in Counter(solution.method.tolist()).most_common()
    ]
    report.table(table)
    rows += [{"section": "router", **row} for row in table]
    if model.reduced:
        summary += _predictions(report, rows, model, problem.sample(count, TEST_SEED))
    return summary


def _training(met: dict[str, float] | None, kept: bool) -> str:
    if met is None:
        return "The guesses left nothing to train a router on."
    return (
        f"On validation systems the trained router's modelled cost is "
        f"{met['trained'] / met['untrained']:.0%} of the untrained one's, and that of the best "
        f"choices in hindsight is {met['in hindsight'] / met['untrained']:.0%}. "
        f"It is {'kept' if kept else 'left out'}."
    )


def _predictions(report: Report, rows: Table, model: Model, unseen: Any) -> list[str]:
    errors = evaluate(model, unseen)
    report.heading("Instant answers: the bases alone")
    summary = (
        f"predict: median error {errors['median_error']:.1e} and worst {errors['worst_error']:.1e} "
        f"on {errors['samples']} unseen inputs"
    )
    if "coverage" in errors:
        summary += f"; {errors['coverage']:.0%} lie within their error bound"
    report.text(f"{summary}.")
    report.table(
        [{k.replace("_", " "): v for k, v in row.items()} for row in errors.pop("by_leaf")]
    )
    rows.append({"section": "predict", **errors})
    return [summary]


def _over_the_weights(spaces: ReducedBases, system: System, last: np.ndarray) -> Figure:
    chart, weights = spaces.chart, spaces.weights_of(system)[0].cpu()
    effects = ((chart.high - chart.low) * chart.metric.norm(dim=1)).view(-1, 2)
    terms = effects.amax(1).argsort(descending=True)[[0, min(1, len(effects) - 1)]].tolist()
    parts = [int(effects[term].argmax()) for term in terms]
    (x, x_label, x_scale), (y, y_label, y_scale) = (
        _axis(weights[:, t].imag, f"the imaginary part of weight {t}")
        if p
        else _axis(weights[:, t].real, f"weight {t}")
        for t, p in zip(terms, parts, strict=True)
    )
    figure = Figure((11, 4.4), layout="constrained")
    by_leaf, by_method = figure.subplots(1, 2, sharex=True, sharey=True)
    leaves = spaces.tree.assign(chart.points(weights)).numpy()
    by_leaf.scatter(x, y, 10, colormaps["tab20"](leaves % 20))
    for name in dict.fromkeys(last.tolist()):
        by_method.scatter(
            x[last == name], y[last == name], 10, _COLOURS.get(name, _OTHER), label=name
        )
    by_leaf.set(title="leaf", xlabel=x_label, ylabel=y_label, xscale=x_scale, yscale=y_scale)
    by_method.set(title="finished by", xlabel=x_label)
    figure.legend(loc="outside right center", markerscale=2)
    return figure


def _axis(values: Tensor, name: str) -> tuple[Tensor, str, str]:
    """The values, label and scale of an axis. It is logarithmic where points would crowd."""
    if (values < 0).all():
        values, name = -values, f"minus {name}"
    crowded = values.min() > 0 and values.max() > 4 * values.median()
    return values, name, "log" if crowded else "linear"


def _fields(problem: Any, system: System, solution: Solution, last: np.ndarray) -> Figure:
    """Plot the real parts of up to four solutions, starting with one for each finishing method."""
    shown = list(dict.fromkeys([*np.unique(last, return_index=True)[1], *range(len(last))]))[:4]
    figure, u = Figure((11, 2.9), layout="constrained"), torch.as_tensor(solution.u).cpu()
    for axes, sample in zip(figure.subplots(1, 4), shown, strict=False):
        field, title = u[sample] if system.grid else u[:, sample], f"by {last[sample]}"
        if (points := getattr(problem, "points", None)) is None:
            draw(axes, field, system.grid, title)
            continue
        limit = float(field.real.abs().max())
        axes.tripcolor(*points.T, field.real, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    return figure


def _histories(solution: Solution) -> Figure:
    figure = Figure((11, 4), layout="constrained")
    axes = figure.subplots()
    used: set[str] = set()
    history, choices = (as_numpy(torch.as_tensor(x)) for x in (solution.history, solution.choices))
    for residuals, chosen, method in zip(history, choices, solution.method, strict=True):
        axes.plot(0, residuals[0], ".", color=_COLOURS[_GUESS])
        for number, name in enumerate(method.removeprefix("coarse+").split("+")):
            if (steps := np.flatnonzero(chosen == number)).size:
                span = np.arange(steps[0], steps[-1] + 2)
                axes.plot(span, residuals[span], color=_COLOURS.get(name, _OTHER), linewidth=0.8)
                used.add(name)
    axes.set(yscale="log", xlabel="step after the guess", ylabel="relative residual")
    keys = [Line2D([], [], color=_COLOURS.get(name, _OTHER), label=name) for name in sorted(used)]
    guess = Line2D([], [], color=_COLOURS[_GUESS], marker=".", linestyle="", label="guess")
    figure.legend(handles=[guess, *keys], loc="outside right center")
    return figure
