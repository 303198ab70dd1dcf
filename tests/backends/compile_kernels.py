"""Compile Triton's kernels for GPUs that are not here, with the arguments of real launches.

It prints a line of JSON for each. It runs in a process of its own, since Triton decides at its
import whether to interpret. With `--all` it compiles every dimension and form, which takes minutes.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import distmono as dm
from distmono.backends import Goal, TritonBackend

seen = set()


def compile_only(kernel, *arguments, grid, warmup, launch=JITFunction.run, **options):
    """Stands in for a launch. A tiled solve is told to take one step with `--all`, else none."""
    found = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    named = dict(zip(kernel.arg_names, arguments, strict=True))
    if "batch" in named:
        named["batch"][4].fill_(named["last"] == named["loop"] and "--all" in sys.argv)
    if found.hash in seen:
        return
    seen.add(found.hash)
    with tempfile.NamedTemporaryFile() as file:
        file.write(found.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    target = re.search(r"\.target (sm_\d+)", found.asm["ptx"])[1]
    record = {"kernel": found.name, "target": target, "axes": named["D"], "only": named.get("ONLY")}
    print(json.dumps(record | {"registers": registers, "spilled": spilled}), flush=True)


def compile_for(architecture, problem):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
        )
    )
    system, backend = problem.system(**problem.draw(1, 0)), TritonBackend()
    matrix, f = system.matrix, system.f
    goal = Goal(torch.ones(1, 2, dtype=torch.float64), torch.ones(1, dtype=torch.long))
    backend.stencil_product(matrix, f)
    if not matrix.drift:
        backend.stencil_measure(matrix, f, f if architecture == 90 else None)
        backend.multigrid_cg(matrix)(matrix, f, goal)
        if "--all" in sys.argv:
            backend.multigrid_cycle(matrix, 1)


if __name__ == "__main__":
    JITFunction.run = compile_only
    cases = [(90, dm.Darcy(dm.Grid((129, 129)))), (80, dm.ScreenedPoisson(dm.Grid((9, 9, 9))))]
    cases.append((90, dm.Transport(dm.Grid((9, 9)))))
    if "--all" in sys.argv:
        shapes = [(99,), (129, 129), (257, 257), (9, 9, 9), (33, 33, 33)]
        every = itertools.product((80, 90), shapes, (dm.Darcy, dm.ScreenedPoisson))
        cases = [(architecture, kind(dm.Grid(shape))) for architecture, shape, kind in every]
    for architecture, problem in cases:
        compile_for(architecture, problem)
