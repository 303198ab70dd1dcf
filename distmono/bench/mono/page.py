"""The suite's report, and its figures held against their targets."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distmono.bench.mono.accuracy import EQUAL_ACTIVE, EQUAL_TOTAL, FNO, LEAVES
from distmono.bench.mono.studies import STUDIES
from distmono.bench.report import Report, Table

_ABOUT = {
    "real-darcy": "Default options, fitted at 16 x 16, on the Darcy files of neuraloperator.",
    "unfamiliar": "The share of inputs that are flagged. Rougher ones have one derivative fewer.",
    "memory": "Predicting 4,096 Burgers inputs, 256 at a time, from loading the model onwards.",
    "scaling": "Training 16 leaves from an HDF5 file, with memory_mb 16.",
    "throughput": "Burgers, batch 256, one thread, by the wall clock. All had the same CPU time.",
}


def write(out: str, rows: Table) -> Table:
    """Write the report, and return the table of targets."""
    cases: dict[str, Table] = {}
    for row in rows:
        cases.setdefault(row["case"], []).append({k: v for k, v in row.items() if k != "case"})
    curves = {name: _over_seeds(cases[name]) for name in STUDIES if name in cases}
    targets = [
        {"figure": what, "measured": value, "target": f"{side} {bound:g}"}
        | {"met": "yes" if (value <= bound if side == "at most" else value >= bound) else "no"}
        for what, value, side, bound in _targets(cases, curves)
    ]
    report = Report("Mixtures of neural operators")
    report.table(targets)
    if curves:
        report.heading("Error against active parameters")
        report.text(
            "Relative L2 errors on 1,000 unseen inputs: the mean over seeds, and the worst of any. "
            "Parameters include a leaf's bases. Single networks get the CPU time that the "
            "mixture of 16 took. A mixture's number is a limit: splits that do not help are pruned."
        )
        report.figure(_plot(curves), "Mean and worst error against active parameters")
    for name, curve in curves.items():
        report.heading(name)
        report.table(list(curve.values()))
    for name, about in _ABOUT.items():
        if name in cases:
            report.heading(name)
            report.text(about)
            report.table(cases[name])
    report.write(out, rows)
    return targets


def _over_seeds(rows: Table) -> dict[str, dict[str, Any]]:
    summary = {}
    for name in dict.fromkeys(row["contender"] for row in rows):
        own = [row for row in rows if row["contender"] == name]
        means = {k: mean(row[k] for row in own) for k in own[0] if k not in ("contender", "seed")}
        worst = {"worst error": max(row["worst error"] for row in own)}
        summary[name] = {"contender": name, "seeds": len(own)} | means | worst
    return summary


def _targets(
    cases: dict[str, Table], curves: dict[str, dict[str, Any]]
) -> Iterator[tuple[str, float, str, float]]:
    if "burgers" in curves:
        errors = {name: row["mean error"] for name, row in curves["burgers"].items()}
        for single, bound in ((EQUAL_ACTIVE, 0.5), (EQUAL_TOTAL, 1.3)):
            ratio = errors["mixture of 16"] / errors[single]
            yield f"burgers: error of 16 leaves / {single}", ratio, "at most", bound
    for name in curves:
        error = {(row["contender"], row["seed"]): row["mean error"] for row in cases[name]}
        worst = max(
            error[f"mixture of {n}", seed] / error["mixture of 1", seed]
            for n in LEAVES[1:]
            for _, seed in error
        )
        yield f"{name}: error of the worst mixture / its one expert", worst, "at most", 1.02
    for row, bound in zip(cases.get("real-darcy", []), (0.092, 0.118), strict=False):
        yield f"real Darcy: error on test {row['test grid']}", row["mean error"], "at most", bound
    for row in cases.get("real-darcy", [])[:1]:
        yield "real Darcy: CPU seconds of fitting", row["fitting CPU s"], "at most", 200
    for kind in ("ordinary", "three times the amplitude", "rougher") * ("unfamiliar" in cases):
        shares = [row[kind] for row in cases["unfamiliar"]]
        usual = kind == "ordinary"
        figure = (max(shares), "at most", 0.05) if usual else (min(shares), "at least", 0.95)
        yield f"unfamiliar, worst problem: {kind}", *figure
    for row in cases.get("memory", [])[:1]:
        share = row["memory growth MiB"] / row["experts' MiB"]
        yield "1,024 leaves: memory growth / experts' size", share, "at most", 0.1
        yield "1,024 leaves: difference from fully loaded", row["largest difference"], "at most", 0
    if "scaling" in cases:
        small, large = cases["scaling"]
        yield "10 times the data: time", large["CPU s"] / small["CPU s"], "at most", 12
    if "throughput" in cases:
        ours, *fnos = cases["throughput"]
        # The nearest rival is the most accurate that is no better; failing that, the fastest.
        no_better = [row for row in fnos if row["mean error"] >= ours["mean error"]]
        for rival in sorted(no_better, key=lambda row: row["mean error"])[:1] or fnos[:1]:
            ratio = ours["samples/s"] / rival["samples/s"]
            yield f"burgers: samples/s / {rival['contender']}", ratio, "at least", 20


def _plot(curves: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(4 * len(curves), 6.5), layout="constrained")
    axes = figure.subplots(2, len(curves), squeeze=False, sharex="col")
    kinds = {"mixture": "o-", EQUAL_ACTIVE: "x", EQUAL_TOTAL: "s", FNO: "^--"}
    for column, (problem, curve) in zip(axes.T, curves.items(), strict=True):
        column[0].set_title(problem)
        column[1].set_xlabel("active parameters")
        for axis, measure in zip(column, ("mean error", "worst error"), strict=True):
            axis.set_ylabel(measure)
            for kind, style in kinds.items():
                rows = [row for name, row in curve.items() if name.startswith(kind)]
                points = [(row["active parameters"], row[measure]) for row in rows]
                if points:
                    axis.loglog(*zip(*points, strict=True), style, label=kind)
                if kind == "mixture":
                    _label_leaves(axis, points)
            axis.tick_params("x", which="minor", labelbottom=False)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _label_leaves(axis: Axes, points: list[tuple[float, float]]) -> None:
    """Mixtures with about the same error share a label."""
    groups: dict[tuple[float, float], list[str]] = {}
    for leaves, point in zip(LEAVES, points, strict=True):
        near = next((other for other in groups if abs(other[1] / point[1] - 1) < 0.05), point)
        groups.setdefault(near, []).append(str(leaves))
    for point, labels in groups.items():
        axis.annotate(", ".join(labels), point, (7, -3), textcoords="offset points")
