"""The part of a job's report on reduced bases: the leaves, and what finishes each solve."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from distmono.core.arrays import as_numpy
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.core.plots import draw
from distmono.job import figures
from distmono.job.report import Report, Table
from distmono.job.verdict import TEST_SEED
from distmono.model.model import Model
from distmono.model.paths import Forced, Path
from distmono.pipelines.prediction import evaluate
from distmono.problems import Family
from distmono.reduced import prediction
from distmono.reduced.bases import ReducedBases
from distmono.solvers import Solution, System, solve

# Each method's description and colour: cool for what was learned, and warm for what is classical.
_METHODS = {
    "coarse": ("a reduced basis alone", "#9ecae1"),
    "ancestor": ("a larger basis", "#6baed6"),
    "basis": ("a second projection on the basis", "#31a354"),
    "centre": ("Krylov steps with the leaf's factors", "#08519c"),
    "mean": ("Krylov steps with the mean's factors", "#fdae6b"),
    "factors": ("its own sparse factors", "#e6550d"),
    "direct": ("SuperLU", "#fd8d3c"),
}
_OTHER = "#a50f15"
_TRACED = 128  # systems whose residuals are drawn


def section(
    report: Report,
    rows: Table,
    bases: ReducedBases,
    problem: Any,
    count: int,
    rtol: float,
    pictures: bool = True,
) -> list[str]:
    """Describe the bases. `pictures` of the leaves and fields are left out if a sweep has them."""
    inputs = problem.draw(count, TEST_SEED)
    system, routed = problem.system(**inputs), Forced([bases], Path(bases.name, bases.name))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        solution = solve(system, rtol=rtol, model=routed)
        steps = as_numpy(torch.as_tensor(solution.steps))
        unfinished = torch.from_numpy(np.flatnonzero(steps)[:_TRACED])
        traced = None
        if len(unfinished):
            traced = solve(system.select(unfinished), rtol=rtol, model=routed, history=True)
    last = np.array([method.rpartition("+")[2] for method in solution.method])

    summary = [f"model: {_sizes(bases)}"]
    report.heading("The reduced model")
    report.sentence(
        summary[0], "A tree sends each system to a leaf, where it is solved in a few vectors."
    )
    if not isinstance(problem, Family):
        report.text("Its weights are those of the terms that training found in the systems.")
    if pictures:
        report.figure(
            _over_the_inputs(bases, problem, inputs, system, last),
            "The leaf of each unseen system, and what finished it",
        )
        report.figure(_fields(problem, system, solution), "Solutions of unseen systems")

    report.heading("Whole fields, verified on the mesh")
    report.text(
        f"What brought {count} unseen systems to a relative residual of {rtol:.0e}, with the model "
        "in use whether or not that saves time. Where a reduced basis falls short, the "
        f"{'trained' if bases.router else 'untrained'} router chooses how to go on."
    )
    table: Table = [
        {
            "finished by": _description(name),
            "systems": number,
            "mean further steps": float(steps[last == name].mean()),
        }
        for name, number in Counter(last.tolist()).most_common()
    ]
    report.table(table)
    rows += [{"section": "router", **row} for row in table]
    shares = (f"{row['systems'] / count:.0%} by {row['finished by']}" for row in table)
    summary.append(f"whole fields to {rtol:.0e}: {', '.join(shares)}")
    if traced is not None:
        report.figure(_histories(traced), "Residuals of the systems that took further steps")
    return summary


def _sizes(bases: ReducedBases) -> str:
    ranks = [facts.rank for facts in bases.facts]
    counted = "one reduced basis" if len(ranks) == 1 else f"{len(ranks)} reduced bases"
    sentence = f"{counted} of {_span(ranks)} vectors"
    inside = [facts.inner_ranks for facts in bases.facts if len(facts.inner_ranks) > 1]
    if not inside:
        return sentence if len(ranks) == 1 else f"{sentence}, one for each leaf"
    leaves = [rank for own in inside for rank in own]
    hosts = "it" if len(ranks) == 1 else f"{len(inside)} of them"
    return f"{sentence}, with {len(leaves)} leaves of {_span(leaves)} vectors inside {hosts}"


def _span(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    return str(low) if low == high else f"{low} to {high}"


def _description(method: str) -> str:
    return _METHODS.get(method, (method, _OTHER))[0]


def _colour(method: str) -> str:
    return _METHODS.get(method, (method, _OTHER))[1]


def predictions(report: Report, rows: Table, model: Model, family: Family, count: int) -> list[str]:
    errors = evaluate(model, family.sample(count, TEST_SEED))
    del errors["by_leaf"]
    summary = (
        f"predict: median relative error {errors['median_error']:.1e} and worst "
        f"{errors['worst_error']:.1e}, on {errors['samples']} unseen inputs"
    )
    if "coverage" in errors:
        summary += f"; {errors['coverage']:.0%} lie within their error bound"
    report.heading("Whole fields, predicted at once")
    report.sentence(summary)
    rows.append({"section": "predict", **errors})
    return [summary]


def _over_the_inputs(
    bases: ReducedBases, problem: Any, inputs: dict[str, Any], system: System, last: np.ndarray
) -> Figure:
    """Place each system by the two inputs that change its solution most."""
    weights = bases.weights_of(system)[0].cpu()
    if isinstance(problem, Family):
        leaves = prediction.assign(bases, problem, weights)[0].numpy()
    else:
        leaves = bases.tree.assign(bases.chart.points(weights)).numpy()
    columns = _leading_inputs(bases, problem, inputs, weights)
    # A family of one input is spread upwards by its leaves.
    (x_label, x), (y_label, y), *_ = [*columns.items(), *[("leaf", leaves)] * 2]
    figure = Figure((11, 4.6), layout="constrained")
    by_leaf, by_method = figure.subplots(1, 2, sharex=True, sharey=True)
    by_leaf.scatter(x, y, 10, colormaps["tab20"](leaves % 20))
    for name in dict.fromkeys(last.tolist()):
        own = last == name
        by_method.scatter(x[own], y[own], 10, _colour(name), label=_description(name))
    by_leaf.set(title="unseen systems, coloured by leaf", xlabel=x_label, ylabel=y_label)
    by_leaf.set(xscale=_scale(x), yscale=_scale(y))
    by_method.set(title="what finished each", xlabel=x_label)
    figure.legend(loc="outside lower center", markerscale=2, ncols=3, frameon=False)
    return figure


def _leading_inputs(
    bases: ReducedBases, problem: Any, inputs: dict[str, Any], weights: Tensor
) -> dict[str, np.ndarray]:
    """The named parameters, or else the weights' parts, that move the solution, the most first.

    An input's effect is how far the systems move in the tree's coordinates when it is shuffled.
    """
    weights_for: Callable[[Tensor], Tensor]
    terms = weights.shape[1]
    if isinstance(problem, Family) and problem.parameters is not None:
        labels, table = list(problem.weighting.labels), problem.weighting.table(inputs)
        weights_for = problem.weighting.weights
    else:
        parts = ["real part of ", "imaginary part of "] if weights.is_complex() else ["", ""]
        labels = [f"{part}weight {term}" for part in parts for term in range(terms)]
        numbers = weights.to(torch.complex128)
        table = torch.cat([numbers.real, numbers.imag], 1)

        def weights_for(own: Tensor) -> Tensor:
            return torch.complex(own[:, :terms], own[:, terms:])

    points, effects = bases.chart.points(weights), {}
    for place in range(len(labels)):
        shuffled = table.clone()
        shuffled[:, place] = table[:, place].roll(1)
        try:
            moved = bases.chart.points(weights_for(shuffled)[:, :terms])
        except InputError:  # A formula has no value for some new combination.
            moved = points
        effects[place] = float((moved - points).flatten(1).norm(dim=1).median())
    varied = [place for place in effects if table[:, place].min() < table[:, place].max()]
    order = sorted(varied, key=lambda place: -effects[place])
    return {labels[place]: table[:, place].numpy() for place in order}


def _scale(values: np.ndarray) -> str:
    """An axis is logarithmic where the points would otherwise crowd at its low end."""
    return "log" if values.min() > 0 and values.max() > 4 * np.median(values) else "linear"


def _fields(problem: Any, system: System, solution: Solution) -> Figure:
    figure, u = Figure((11, 2.9), layout="constrained"), torch.as_tensor(solution.u).cpu()
    shown, points = min(4, len(system)), getattr(problem, "points", None)
    for sample, axes in enumerate(figure.subplots(1, shown, squeeze=False)[0]):
        field, title = u[sample] if system.grid else u[:, sample], f"solution {sample}"
        if points is None:
            draw(axes, field, system.grid, title)
        else:
            figures.draw_at(axes, points, field, title)
    return figure


def _histories(solution: Solution) -> Figure:
    figure = Figure((11, 4), layout="constrained")
    axes = figure.subplots()
    used = {"coarse"}
    history, choices = (as_numpy(torch.as_tensor(x)) for x in (solution.history, solution.choices))
    for residuals, chosen, method in zip(history, choices, solution.method, strict=True):
        axes.plot(0, residuals[0], ".", color=_colour("coarse"))
        for number, name in enumerate(method.removeprefix("coarse+").split("+")):
            if (steps := np.flatnonzero(chosen == number)).size:
                span = np.arange(steps[0], steps[-1] + 2)
                axes.plot(span, residuals[span], color=_colour(name), linewidth=0.8)
                used.add(name)
    axes.set(yscale="log", xlabel="steps after the reduced basis", ylabel="relative residual")
    axes.locator_params("x", integer=True)
    keys = [Line2D([], [], color=_colour(name), label=_description(name)) for name in sorted(used)]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure
