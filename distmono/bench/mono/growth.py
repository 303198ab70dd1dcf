"""The mixture paper's claim: more leaves buy accuracy, while the active size stays the same."""

import tempfile
from dataclasses import replace

from matplotlib.figure import Figure

from distmono.bench.mono.studies import Study
from distmono.job.report import Table
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.mixture.training.trials import ENTRANTS
from distmono.model.model import Model
from distmono.pipelines.prediction import evaluate
from distmono.work.local_runner import LocalRunner

LEAVES = (1, 4, 16, 64, 256)
# With fewer samples, one leaf might hold too few out to test the symmetries, and so lack them.
SAMPLES_A_LEAF, STEPS = 500, 2000
_CURVES = ("mean error", "one expert's mean error")


def curve(study: Study) -> Table:
    """The error against the number of leaves, with as many samples for each leaf.

    No split is pruned. The root's expert has all the samples, and shows what data alone buys.
    """
    rows, small = [], ENTRANTS[0]
    for leaves in LEAVES:
        settings = MixtureSettings.of(
            leaves=leaves, expert=small.kind, options=small.options, min_samples=8, steps=STEPS
        )
        data = replace(study, samples=leaves * SAMPLES_A_LEAF).training()
        with tempfile.TemporaryDirectory() as work:
            full = prepare(data, settings, work, study.grids, declared=study.problem.symmetries)
            fits = [full.fits[node] for node in sorted({0, *full.tree.leaves})]
            replace(full, fits=fits).train(LocalRunner())
            model = Model(full.mixture(full.tree, full.tree.leaves))
            errors = [evaluate(one, study.test()) for one in (model, Model(full.pruned(0)))]
            info = model.info()
        row = {"leaves": info["leaves"], "samples": len(data["x"])}
        row["active parameters"] = info["active_parameters"]
        row["symmetries"] = " and ".join(info["symmetries"]) or "none"
        rows.append(row | {k: v["mean_error"] for k, v in zip(_CURVES, errors, strict=True)})
    return rows


def plot(rows: Table) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name in _CURVES:
        axes.loglog([row["leaves"] for row in rows], [row[name] for row in rows], "o-", label=name)
    axes.set(xlabel="leaves", ylabel="relative L2 error")
    axes.legend()
    return figure
