"""The suite's report."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from distmono.bench.paper.cases import FAMILIES
from distmono.bench.paper.published import MEASURES
from distmono.bench.paper.results import Results
from distmono.bench.paper.trials import DECAYS, INSTANCES, TOLERANCE, Record
from distmono.job.report import Report, display

_FIGURES = {1: ("poisson-2d", "screened-1d"), 2: ("poisson-1d", "screened-2d")}
_STYLES = {
    "only": ("#777777", "-"),
    "hints": ("#e69f00", "-"),
    "once": ("#009e73", "-"),
    "learned": ("#0072b2", "-"),
    "oracle": ("#000000", ":"),
}


def page(results: Results, preset: str) -> Report:
    report = Report("The greedy router: the paper's experiments")
    networks = sorted({r["network"] for r in results.where(method="learned")})
    report.text(
        f"Means over {INSTANCES} unseen systems, in plain units. An error is a Euclidean norm, AUC "
        "is its sum over the steps, and gain is the AUC of the classical corrector alone over that "
        f"of the method. Seconds are for the whole batch on one thread. Preset: {preset}; network: "
        f"{', '.join(networks)}. The paper's figures are for its own DeepONet, and its "
        '"Helmholtz" and "MG" are screened and two-grid here.'
    )
    if headline := results.headline():
        report.heading("With the paper's DeepONet")
        report.text(
            "The learned router's gain with a network of Table 3's size, and that of the other "
            "routers with the same network. The far larger gains with green, in the last column "
            "and the tables below, come from a linear network that is nearly the exact solve."
            if results.cells(control=True)
            else "The learned router's gain, and that of the other routers with the same network."
        )
        report.table(headline)
    report.heading("Targets")
    report.table(results.targets())
    single = [r for r in results.where() if r["case"] != "ensemble" and r["family"] != "fast"]
    several = results.where(case="ensemble")
    errors, residuals, modes = MEASURES[:2], MEASURES[2:4], MEASURES[4:]
    _beside(report, "Table 1: errors", single, errors, "gain", "network_steps", "seconds")
    _beside(report, "Table 2: more correctors", several, errors, "seconds")
    for number, problems in _FIGURES.items():
        if shown := [problem for problem in problems if results.where(case=problem)]:
            report.heading(f"Figure {number}: the first test system's error")
            report.figure(_histories(results, shown), f"Errors by step on {' and '.join(shown)}")
    _beside(report, "Table 5: residuals", single, residuals)
    _beside(report, "Table 6: residuals with more correctors", several, residuals)
    for number, name in ((7, "poisson"), (8, "screened")):
        own = [record for record in single if record["problem"].startswith(name)]
        _beside(report, f"Table {number}: Fourier modes of the error, {name}", own, modes)
    _beside(report, "Table 9: Fourier modes with more correctors", several, modes)
    if single:
        _peers(report, results)
        _rougher(report, results)
    return report


def _beside(
    report: Report, title: str, records: Sequence[Record], measures: Sequence[str], *extras: str
) -> None:
    """A table of our measures, each followed by its deviation if kept and the paper's figure."""
    if not records:
        return
    rows = []
    for record in records:
        group = "correctors" if record["case"] == "ensemble" else "family"
        row = {name: record[name] for name in ("problem", group, "method")}
        for name in measures:
            row[name.replace("_", " ")] = record[name]
            if f"{name}_sd" in record:
                row[f"{name} s.d."] = record[f"{name}_sd"]
            printed = record.get(f"paper_{name}", "")
            row[f"paper's {name.replace('_', ' ')}"] = "< 1e-06" if printed is None else printed
        rows.append(row | {name.replace("_", " "): record.get(name) for name in extras})
    report.heading(title)
    report.table(rows)


def _peers(report: Report, results: Results) -> None:
    report.heading("Beside real multigrid and an FFT solve")
    report.text(
        f"Steps and seconds, set-up included, until every system's error is {TOLERANCE:g} of its "
        "solution. On the screened problem the FFT solve uses the mean coefficient and is iterated."
    )
    records = results.where(family="fast") + [cell["learned"] for cell in results.cells()]
    report.table(
        [
            {
                "problem": r["problem"],
                "method": r["method"] if r["family"] == "fast" else f"learned, {r['family']}",
                "auc": r["auc"],
                "final error": r["error"],
                "steps": r.get("steps_to_tolerance", f"> {len(r['history']) - 1}"),
                "seconds": r.get("seconds_to_tolerance", f"> {display(r['seconds'])}"),
            }
            for r in sorted(records, key=lambda record: record["problem"])
        ]
    )


def _rougher(report: Report, results: Results) -> None:
    report.heading("Rougher forcings than in training")
    report.text(
        "The same networks and routers. The training forcings' amplitudes fall as 1/k^2, the "
        "rough ones' as 1/k, and the white ones' not at all."
    )
    cells = (cell for forcing in DECAYS for cell in results.cells(forcing=forcing))
    report.table([{"forcing": cell["learned"]["forcing"]} | _gains(cell) for cell in cells])


def _gains(cell: dict[str, Record]) -> Record:
    learned = cell["learned"]
    row = {"problem": learned["problem"], "family": learned["family"]}
    row |= {f"{name} gain": record["gain"] for name, record in cell.items() if name != "only"}
    return row | {"learned AUC / oracle AUC": learned["auc"] / cell["oracle"]["auc"]}


def _histories(results: Results, problems: Sequence[str]) -> Figure:
    figure = Figure(figsize=(12, 3.4 * len(problems)), layout="constrained")
    panels = figure.subplots(len(problems), len(FAMILIES), sharey="row", squeeze=False)
    for problem, row in zip(problems, panels, strict=True):
        for family, panel in zip(FAMILIES, row, strict=True):
            for method, (colour, dashes) in _STYLES.items():
                (record,) = results.where(case=problem, family=family, method=method)
                panel.semilogy(record["history"], dashes, color=colour, label=method)
            (cycle,) = results.where(case=problem, method="v-cycle")
            panel.semilogy(cycle["history"], "--", color="#cc79a7", label="real V-cycle")
            panel.set(title=f"{problem}, {family}", xlabel="step")
        row[0].set_ylabel("error")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure
