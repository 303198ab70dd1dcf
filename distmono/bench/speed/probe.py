"""Run in a new process: solve the Darcy fields in a file, and print what that cost."""

import json
import resource
import sys

import numpy as np
import psutil
import torch

from distmono.core.grid import Grid
from distmono.problems import Darcy
from distmono.solvers import solve
from distmono.work.timing import Stopwatch


def main(path: str) -> None:
    torch.set_num_threads(1)
    a = np.load(path)
    darcy = Darcy(Grid(a.shape[1:]))
    with Stopwatch() as first_call:
        solve(darcy.system(a=a[0], f=1.0))
    before = psutil.Process().memory_info().rss
    solve(darcy.system(a=a, f=1.0))
    print(json.dumps({"first_call": first_call.seconds, "bytes": peak_memory() - before}))


def peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's, so ask for this program's own.
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    main(sys.argv[1])
