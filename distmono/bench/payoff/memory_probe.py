"""Run in a new process: solve for many samples' outputs with a model, and print the peak memory."""

import json
import sys

import psutil

from distmono.bench.payoff.case import RTOL
from distmono.bench.speed.probe import peak_memory
from distmono.job.contest import cpu_threads
from distmono.job.verdict import TEST_SEED
from distmono.model.model import load
from distmono.solvers import solve


def main(folder: str, count: int) -> None:
    before = psutil.Process().memory_info().rss
    with cpu_threads(1):
        model = load(folder)
        system = model.problem.system(**model.problem.draw(count, TEST_SEED))
        solution = solve(system, rtol=RTOL, model=model, field=False)
    print(json.dumps({"bytes": peak_memory() - before, "converged": int(solution.converged.sum())}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
