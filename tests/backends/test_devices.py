"""The path that CUDA tensors take, run on the CPU, and on a GPU where there is one."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distmono as dm
from distmono.backends import Backend
from distmono.solvers import State

PROBLEMS = [
    dm.Darcy(dm.Grid((33, 28))),
    dm.Darcy(dm.Grid((11, 12, 9), ["neumann", "periodic", "neumann"])),
    dm.ScreenedPoisson(dm.Grid(50, "periodic")),
    dm.Poisson(dm.Grid((20, 20))),
    dm.Helmholtz(dm.Grid((30, 30), "absorbing"), wavenumber=10),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_torch_path_equals_the_kernels(problem, device, request):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    fields = problem.draw(3, 0)
    compiled = dm.solve(problem.system(**fields))
    request.getfixturevalue("torch_path")
    general = dm.solve(problem.system(**{name: x.to(device) for name, x in fields.items()}))
    assert general.u.device.type == device
    assert (general.steps.cpu() - compiled.steps).abs().max() <= 1
    assert (general.u.cpu() - compiled.u).abs().max() < 1e-7 * compiled.u.abs().max()


@pytest.mark.parametrize("count", [1, 3])
def test_sparse_products_in_torch(torch_path, count):
    matrices = [scipy.sparse.random_array((8, 8), density=0.5, rng=seed) for seed in range(count)]
    x, rows = np.random.default_rng(0).normal(size=(2, 8)), torch.tensor([2, 0])
    product = dm.System(matrices, np.ones((8, 3))).matrix.apply(torch.tensor(x), rows)
    np.testing.assert_allclose(product, [matrices[-1] @ x[0], matrices[0] @ x[1]])


@pytest.mark.parametrize("update", ["guarded", "cg", "gmres"])
def test_a_step_needs_no_value_on_the_host(update):
    """Meta tensors hold no values, so reading one back raises, as does mixing devices."""
    system = PROBLEMS[0].system(**PROBLEMS[0].draw(2, 0))
    system = system.with_unknowns(system.f.to("meta"), system.matrix.map(lambda x: x.to("meta")))
    system.backend = system.matrix.products = Backend()
    state = State(system, [dm.Multigrid().prepare(system)], update)
    state.active = torch.ones(2, dtype=torch.bool, device="meta")
    state.step(0)
    state.step(0)
    assert state.u.is_meta


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += any(name in str(function) for name in ("_local_scalar", "nonzero"))
        return function(*arguments, **(options or {}))


@pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")
def test_the_loop_waits_only_for_its_periodic_check(torch_path):
    system, counts = PROBLEMS[0].system(**PROBLEMS[0].draw(2, 0)), []
    for steps in (8, 48):
        with Waits() as waits:
            dm.solve(system, method=dm.Method(dm.Jacobi()), max_steps=steps)
        counts.append(waits.count)
    assert counts[1] - counts[0] == 40 // 4
