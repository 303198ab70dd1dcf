"""`distmono bench paper`: the greedy router paper's tables and figures, trained and run afresh."""

from distmono import files
from distmono.bench.paper.cases import FAMILIES, cells
from distmono.bench.paper.page import page
from distmono.bench.paper.results import Results
from distmono.bench.paper.trials import DECAYS, Trial
from distmono.hybrid.training import train_hybrids
from distmono.work.runner import Runner

WORK = "paper-work"
"""The folder, inside the output, from which an interrupted run resumes."""


def run(case: str | None, preset: str, seed: int, out: str, runner: Runner) -> Results:
    """Train and test the routers of one case or of all, and write the results into `out`."""
    chosen = cells(case, preset)
    work = files.absolute(files.join(out, WORK))
    plans = [cell.plan(preset, seed) for cell in chosen]
    trials = []
    for cell, plan, hybrid in zip(chosen, plans, train_hybrids(plans, runner, work), strict=True):
        main = cell.case != "ensemble" and not cell.control
        for forcing in ("paper", *DECAYS) if main else ("paper",):
            trials.append(Trial(cell, hybrid, forcing, seed, repr(plan), work))
        if main and cell.family == FAMILIES[-1]:
            trials.append(Trial(cell, None, "paper", seed, "", work))
    batches = runner.map("Running methods", Trial.run, trials, gpu=True)
    results = Results([record for batch in batches for record in batch])
    page(results, preset).write(out, results.rows())
    return results
