"""The suite's report, and its figures held against their targets."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from distmono.bench.mono import elsewhere, growth
from distmono.bench.mono.accuracy import EQUAL_ACTIVE, EQUAL_TOTAL, FNO, MIXTURE, PLAIN
from distmono.bench.mono.studies import STUDIES
from distmono.job.report import Report, Table

_RIVAL = (
    "The FNO has the mixture's CPU time, after a search among four settings, but not the "
    "symmetries that the mixture finds."
)
_GROWTH = (
    f"Small experts, with {growth.SAMPLES_A_LEAF} samples for each leaf and no pruning, beside one "
    "such expert that has all the samples."
)
_ABOUT = {
    "real-darcy": "Default options, fitted at 16 x 16, on the Darcy files of neuraloperator.",
    "unfamiliar": "The share of inputs that are flagged. Rougher ones have one derivative fewer.",
    "memory": "Predicting 4,096 Burgers inputs, 256 at a time, from loading the model onwards.",
    "scaling": "Training 16 leaves from an HDF5 file, with memory_mb 16.",
    "stacking": "Burgers, 256 leaves of 6,136 parameters in batches of 32, on one core.",
    "throughput": "Burgers, batch 256, one thread, by the wall clock. All had the same CPU time.",
    "trajectories": "A time stepper from 200 runs of the Kuramoto-Sivashinsky equation.",
    "navier-stokes": f"The velocity at 32 x 32 points, from 600 samples. {_RIVAL}",
    "shock-tubes": f"Density, velocity and pressure in 128 cells, from 16,000 samples. {_RIVAL}",
    "viscosity": "Burgers at a viscosity of 0.008, with shifts as its only symmetry.",
    "snapshots": "Default options, against whichever of SciPy's interpolants did best in the test.",
    "leaves-burgers": _GROWTH,
    "leaves-corrosion": _GROWTH,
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
        for what, value, side, bound in (*_targets(cases, curves), *elsewhere.targets(cases))
    ]
    report = Report("Mixtures of neural operators")
    report.table(targets)
    if curves:
        report.heading("Error against active parameters")
        report.text(
            "Relative L2 errors on 1,000 unseen inputs: the mean over seeds, and the worst of any. "
            "Parameters include a leaf's bases. The mixture has default settings. Single networks "
            "get its optimiser, symmetries and CPU time, unless their name says otherwise. Where "
            "it keeps one leaf, one expert did as well as any split, or the samples were too few."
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
            if about is _GROWTH:
                report.figure(growth.plot(cases[name]), "Error against the number of leaves")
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
        named = curves["burgers"]
        ours, fnos = (
            named[MIXTURE],
            [r["mean error"] for n, r in named.items() if n.startswith(FNO)],
        )
        yield "burgers: active parameters", ours["active parameters"], "at most", 13000
        yield "burgers: mean error", ours["mean error"], "at most", 0.001
        yield "burgers: worst error", ours["worst error"], "at most", 0.02
        large = [r["mean error"] for name, r in named.items() if name.startswith(EQUAL_TOTAL)]
        for rival, errors in ((EQUAL_TOTAL, large), ("the best FNO", fnos)):
            if errors:
                yield f"burgers: error / {rival}", ours["mean error"] / min(errors), "at most", 0.5
    for name, bound in (("darcy", 0.0039), ("darcy-long", 0.003)):
        if name in curves:
            yield f"{name}: mean error", curves[name][MIXTURE]["mean error"], "at most", bound
    if "darcy" in curves:
        yield "darcy: CPU minutes", curves["darcy"][MIXTURE]["fitting CPU s"] / 60, "at most", 30
    for name, curve in curves.items():
        for side, bound in (("at least", 0.88), ("at most", 0.93)):
            yield f"{name}: errors within their bounds", curve[MIXTURE]["coverage"], side, bound
        yield f"{name}: median bound / error", curve[MIXTURE]["bound / error"], "at most", 2.5
    for row, bound in zip(cases.get("real-darcy", []), (0.07, 0.055), strict=False):
        figure = f"real Darcy, symmetries {row['symmetries']}: error on test {row['test grid']}"
        yield figure, row["mean error"], "at most", bound
    if "unfamiliar" in cases:
        most = max(row["ordinary"] for row in cases["unfamiliar"])
        yield "unfamiliar, worst problem: ordinary", most, "at most", 0.05
        for kind in ("three times the amplitude", "rougher"):
            least = min(row[kind] for row in cases["unfamiliar"])
            yield f"unfamiliar, worst problem: {kind}", least, "at least", 0.95
    for row in cases.get("memory", [])[:1]:
        share = row["memory growth MiB"] / row["experts' MiB"]
        yield "1,024 leaves: memory growth / experts' size", share, "at most", 0.1
        yield "1,024 leaves: difference from fully loaded", row["largest difference"], "at most", 0
    if "scaling" in cases:
        less, more = cases["scaling"]
        yield "10 times the data: time", more["CPU s"] / less["CPU s"], "at most", 12
    for name in (name for name, about in _ABOUT.items() if about is _GROWTH and name in cases):
        most = max(b["mean error"] / a["mean error"] for a, b in pairwise(cases[name]))
        yield f"{name}: error with four times the leaves / error", most, "at most", 1
    if "stacking" in cases:
        stacked, alone = cases["stacking"]
        yield "256 leaves: speed stacked / alone", alone["CPU s"] / stacked["CPU s"], "at least", 4
    if cases.get("throughput", [])[1:]:
        ours, *others = cases["throughput"]
        best = min(others, key=lambda row: row["mean error"])
        ratio = ours["samples/s"] / best["samples/s"]
        yield f"burgers: samples/s / {best['contender']}", ratio, "at least", 60


def _plot(curves: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(4 * len(curves), 6.5), layout="constrained")
    axes = figure.subplots(2, len(curves), squeeze=False, sharex="col")
    kinds = {MIXTURE: "o", EQUAL_ACTIVE: "x", EQUAL_TOTAL: "s", FNO: "^--"}
    for column, (problem, curve) in zip(axes.T, curves.items(), strict=True):
        column[0].set_title(problem)
        column[1].set_xlabel("active parameters")
        for axis, measure in zip(column, ("mean error", "worst error"), strict=True):
            axis.set_ylabel(measure)
            for kind, style in kinds.items():
                rows = [
                    row
                    for name, row in curve.items()
                    if name.startswith(kind) and PLAIN not in name
                ]
                points = [(row["active parameters"], row[measure]) for row in rows]
                if points:
                    axis.loglog(*zip(*points, strict=True), style, label=kind)
            axis.tick_params("x", which="minor", labelbottom=False)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
