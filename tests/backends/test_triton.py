"""Triton's kernels against the other backends: on a GPU, or on small cases in its interpreter."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import distmono as dm
from distmono import backends
from distmono.backends import Backend, Goal, NumbaBackend, TritonBackend
from distmono.backends.triton import why_unusable
from distmono.linalg import ALL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes

TRITON, REFERENCE, NUMBA = TritonBackend(), Backend(), NumbaBackend()
GPU = torch.cuda.is_available()


def medium(shape, boundary, form="plain", samples=2):
    rng, grid = np.random.default_rng(len(shape)), dm.Grid(shape, boundary)

    def field(count=samples):
        return torch.tensor(rng.lognormal(size=(count, *shape)))

    if form == "shifted":
        return dm.ScreenedPoisson(grid).system(c=field(), f=field())
    if form == "drift":
        return dm.Transport(grid).system(a=field(), v={"x": field(1), "y": -field()}, f=field())
    a = field() * 1e-15  # Such units would underflow in single precision.
    if form == "holes":
        a[0, 2, 1:3] = 0
    if form == "axes":
        a = {"x": a, "y": 3e-15 * field(1)}
    return dm.Darcy(grid).system(a=a, f=field())


CASES = {
    "line": ((10,), "dirichlet"),
    "ring": ((7,), "periodic", "shifted"),
    "holes": ((7, 6), ["dirichlet", "periodic"], "holes"),
    "axes": ((5, 8), ["periodic", ("neumann", "dirichlet")], "axes"),
    "box": ((5, 4, 3), ["periodic", "neumann", "periodic"], "shifted"),
}
LARGE = {
    "darcy": ((129, 129), "dirichlet", "holes", 300),
    "tiled": ((65, 50, 41), ["dirichlet", "periodic", "neumann"], "shifted", 2),
}
CASES |= LARGE if GPU else {}


def close(found, wanted, share):
    torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=share * float(wanted.abs().max()))


def noise(like):
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("case", [*CASES.values(), ((5, 6), ["periodic", "dirichlet"], "drift")])
def test_products_and_residuals(kernel_device, case):
    system = medium(*case)
    matrix, f, u = system.matrix, system.f, noise(system.f)
    there, (f_there, u_there) = (
        matrix.to(kernel_device, TRITON),
        (x.to(kernel_device) for x in (f, u)),
    )
    plain = matrix.to(f.device, REFERENCE)
    close(there.apply(u_there), plain.apply(u), 1e-14)
    torch.testing.assert_close(
        there.measure(f_there, u_there).cpu(), plain.measure(f, u), rtol=1e-12, atol=0
    )
    for found, wanted in zip(there.best_constant(f_there), plain.best_constant(f), strict=True):
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-9, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_cycle_is_the_reference_s_to_single_precision(kernel_device, name):
    system, visits = medium(*CASES[name]), 2 if name in ("line", "holes") else 1
    rows = torch.tensor([1]) if name in ("ring", "box") else ALL
    residual = (noise(system.f) * (system.f != 0))[rows]
    cycle = TRITON.multigrid_cycle(system.matrix.to(kernel_device, TRITON), visits)
    wanted = REFERENCE.multigrid_cycle(system.matrix, visits)(residual, rows)
    close(cycle(residual.to(kernel_device), rows), wanted, 1e-4 if name in LARGE else 1e-5)


def both(system, device, goal):
    matrix, there = system.matrix, system.matrix.to(device, TRITON)
    wanted = NUMBA.multigrid_cg(matrix)(matrix, system.f, goal)
    goal = Goal(goal.sizes.to(device), goal.max_steps.to(device), goal.patience)
    found = TRITON.multigrid_cg(there)(there, system.f.to(device), goal)
    return found, wanted


@pytest.mark.parametrize("name", CASES if GPU else ["holes", "box"])
def test_conjugate_gradients_take_the_cpu_s_steps(kernel_device, name):
    system = medium(*CASES[name]).select(ALL if GPU else slice(1))
    goal = Goal(1e-8 * system.matrix.sizes(system.f), torch.full((len(system),), 50))
    found, wanted = both(system, kernel_device, goal)
    assert (found.steps.cpu() - wanted.steps).abs().max() <= (name in LARGE)
    assert (system.matrix.measure(system.f, found.u.cpu()) <= 1.01 * goal.sizes).all()
    close(found.u, wanted.u, 1e-7)


def test_each_system_stops_for_its_own_reason(kernel_device):
    system = medium((18,), "dirichlet", samples=5)
    f = system.f.clone()
    f[1] = 0
    system, sizes = system.with_unknowns(f), 1e-200 * system.matrix.sizes(f)
    sizes[0], sizes[2] = math.inf, sizes[2] * 1e198
    found, wanted = both(system, kernel_device, Goal(sizes, torch.tensor([9, 9, 9, 1, 9]), 3.0))
    assert found.steps.tolist() == wanted.steps.tolist() == [0, 0, 2, 1, 4]
    assert found.given_up.tolist() == wanted.given_up.tolist() == [False] * 4 + [True]
    close(found.u, wanted.u, 1e-5)


def test_tiles_give_what_one_block_gives(kernel_device, monkeypatch):
    from distmono.backends.triton import machine, multigrid

    system, grids, launch = medium((7, 8), ["periodic", "dirichlet"]), [], machine.run.run
    monkeypatch.setattr(multigrid, "SMALL", 10)
    if not GPU:
        monkeypatch.setattr(multigrid, "BLOCK", 32)
    monkeypatch.setattr(
        machine.run, "run", lambda *a, **k: grids.append(k["grid"]) or launch(*a, **k)
    )
    goal = Goal(1e-12 * system.matrix.sizes(system.f), torch.tensor([1, 2]))
    found, wanted = both(system, kernel_device, goal)
    assert len(grids) > 20
    assert GPU or set(grids) == {(2, 1), (2, 2)}
    assert found.steps.tolist() == [1, 2]
    close(found.u, wanted.u, 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_torch_finds_the_pieces_that_union_find_does(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(9, [200, 40, 16][seed % 3], 1 + seed % 3).tolist())
    grid = dm.Grid(shape, rng.choice(["periodic", "neumann", "dirichlet"], len(shape)).tolist())
    a = torch.tensor(rng.random((3, *shape)) > 0.15 + 0.2 * (seed % 3)).double()
    matrix = dm.Darcy(grid).system(a=a, f=0.0).matrix
    wanted = NUMBA.stencil_pieces(matrix)
    assert wanted.max() > 1
    there = matrix.to(torch.device("cuda" if GPU else "cpu"), REFERENCE)
    assert torch.equal(REFERENCE.stencil_pieces(there).cpu(), wanted)


def test_every_kernel_compiles_for_ampere_and_hopper_without_spilling():
    pytest.importorskip("triton", "3.6")
    script = Path(__file__).with_name("compile_kernels.py")
    lines = subprocess.check_output(
        [sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert {(one["kernel"], one["target"]) for one in kernels} == {
        (name, target) for name in ("multiply", "measure", "run") for target in ("sm_80", "sm_90")
    }
    assert all(one["spilled"] == 0 for one in kernels), kernels


@pytest.mark.parametrize(("version", "reason"), [(None, "not installed"), ("3.2.0", "older")])
def test_without_triton_a_gpu_gets_the_reference(monkeypatch, version, reason):
    def installed(name):
        if version is None:
            raise backends.triton.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(backends.triton.metadata, "version", installed)
    assert reason in why_unusable()
    assert type(backends._for_gpus.__wrapped__()) is Backend
