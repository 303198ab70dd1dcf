"""Every public path on a GPU, or on a stand-in for one, with its waits and uploads counted."""

import csv
import importlib.util
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

import distmono as dm
from distmono.backends import BACKENDS, Backend, TritonBackend, why_unusable
from distmono.bench import speed
from distmono.core import devices
from distmono.networks import CoefficientNetwork, RelativeLoss, Schedule, Space, optimise
from distmono.networks.precision import tf32
from distmono.networks.stacking import Member, optimise_stack
from distmono.problems.membrane import Membrane
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.solvers import offers, placement
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import silent

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")

GRID = dm.Grid((17, 17))
DARCY = dm.Darcy(GRID)
A = DARCY.draw(24, 0)["a"].numpy()


def close(found, wanted, share=1e-6):
    found, wanted = (torch.as_tensor(one).detach().cpu() for one in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=share * float(wanted.abs().max()))


def cuda(array):
    return torch.as_tensor(array).to("cuda")


# Choosing a device


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:-1", "mps", "", 0, None])
def test_a_name_that_is_no_device_is_refused(name):
    with pytest.raises(dm.InputError, match='device is "auto", "cpu", "cuda" or "cuda:N"'):
        dm.solve(DARCY.system(a=1.0, f=1.0), device=name)


def test_a_device_that_is_not_there_is_an_error_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    system = DARCY.system(a=A, f=1.0)
    for call in [
        lambda: dm.solve(system, device="cuda"),
        lambda: dm.Solver(system, device="cuda:0"),
        lambda: dm.load(tmp_path, device="cuda"),
        lambda: dm.fit({"x": A, "y": A}, expert="coefficient", device="cuda"),
        lambda: dm.fit_solver(DARCY, device="cuda"),
        lambda: dm.fit_coarse(DARCY, device="cuda"),
    ]:
        with pytest.raises(dm.InputError, match=r"cuda(:0)? is not there: torch"):
            call()


def test_auto_takes_only_large_batches_of_numpy_to_the_gpu(gpu, monkeypatch):
    with pytest.raises(dm.InputError, match="cuda:99 is not there: torch sees"):
        dm.solve(DARCY.system(a=A, f=1.0), device="cuda:99")
    monkeypatch.setattr(devices, "WORTH_A_GPU", 2000)
    dm.solve(DARCY.system(a=A[:2], f=1.0))
    dm.solve(DARCY.system(a=torch.tensor(A), f=1.0))
    dm.solve(DARCY.system(a=A, f=1.0), device="cpu").flux("x0")
    dm.solve(dm.Transport(GRID).system(a=A, v={"x": 1.0}, f=1.0))
    assert not gpu.uploads
    assert isinstance(dm.solve(DARCY.system(a=A, f=1.0)).u, np.ndarray)
    assert gpu.launches["multigrid"] == 1


def test_a_solver_follows_an_f_that_is_on_the_gpu(gpu):
    solver, f = dm.Solver(DARCY.system(a=A[0], f=1.0)), cuda(A[:3])
    found = solver.solve(f)
    assert found.u.is_cuda
    assert gpu.launches["multigrid"] == 1
    close(found.u, solver.solve(A[:3]).u)
    gpu.reset()
    solver.solve(f)
    assert not gpu.uploads


def test_work_on_the_cpu_does_not_initialise_cuda(gpu, pairs, monkeypatch):
    """A process that has initialised it cannot fork a child that uses a GPU."""
    if gpu.real:
        pytest.skip("other tests have initialised it")
    dm.solve(DARCY.system(a=A[:2], f=1.0))
    monkeypatch.setattr(devices, "WORTH_A_GPU", 1)
    dm.solve(DARCY.system(a=A, f=1.0), device="cpu").flux("x0")
    dm.Solver(DARCY.system(a=A[0], f=1.0), device="cpu").solve(A)
    dm.fit(pairs, expert="coefficient", leaves=1, steps=2, device="cpu").predict(pairs["x"])
    assert not gpu.initialised
    dm.solve(DARCY.system(a=A, f=1.0))
    assert gpu.initialised


def test_without_python_s_headers_or_the_driver_triton_is_passed_over(monkeypatch, tmp_path):
    pytest.importorskip("triton", "3.6")
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "Python.h" in why_unusable()
    (tmp_path / "Python.h").touch()
    driver = importlib.import_module("triton.backends.nvidia.driver")
    monkeypatch.setattr(driver, "libcuda_dirs", driver.libcuda_dirs.__wrapped__)
    monkeypatch.setattr(driver.subprocess, "check_output", lambda ldconfig: b"")
    for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert "libcuda.so.1" in why_unusable()
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    assert why_unusable() is None


# Solving


@pytest.mark.parametrize("name", ["a", "f", "boundary"])
def test_a_number_on_the_host_gets_its_gradient_from_the_gpu(gpu, name):
    def slope(device):
        number = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        fields = {"a": 1.0, "f": 1.0, name: {"x0": number} if name == "boundary" else number}
        u = dm.solve(DARCY.system(**fields), device=device).u
        return torch.autograd.grad(u.square().sum(), number)[0]

    close(slope("cuda"), slope("cpu"))


def test_streams_do_not_race_to_load_the_library_of_linear_algebra(gpu, monkeypatch):
    family = Membrane(8, frequencies=(1, 2)).family()
    system = family.system(**family.draw(12, 0))
    monkeypatch.setattr(placement, "PIECE_UNKNOWNS", 2 * system.unknowns)
    devices._load_linear_algebra.cache_clear()
    gpu.has_linalg = False
    assert dm.solve(system, method="mean", device="cuda").converged.all()
    assert gpu.real or gpu.has_linalg


def test_threads_that_ask_for_an_array_at_once_share_one_copy(gpu, monkeypatch):
    upload, array = devices._uploaded, np.ones(4)
    monkeypatch.setattr(devices, "_uploaded", lambda *given: time.sleep(0.05) or upload(*given))
    with ThreadPoolExecutor(3) as pool:
        copies = list(pool.map(devices.resident_array, [array] * 3, [devices.resolve()] * 3))
    assert copies[0] is copies[1] is copies[2]


@pytest.mark.parametrize("count", [4, 24])
def test_a_batch_is_assembled_solved_and_verified_on_the_device(gpu, count):
    wanted = dm.solve(DARCY.system(a=A[:count], f=1.0), device="cpu")
    found = dm.solve(DARCY.system(a=A[:count], f=1.0), device="cuda")
    close(found.u, wanted.u)
    assert found.converged.all()
    assert (gpu.launches["multigrid"], gpu.launches["measure"]) == (1, 2)
    assert (gpu.uploads.total(), gpu.sent.total()) == (2, A[:count].nbytes + 8)
    assert gpu.fetched.total() < 1.05 * found.u.nbytes
    assert gpu.waits.total() <= 30, gpu.waits


def test_the_whole_multigrid_solve_is_one_launch_with_no_wait(gpu, kernel_device, monkeypatch):
    from distmono.backends.triton import machine

    monkeypatch.setitem(BACKENDS, "cuda", TritonBackend())
    launch, launches = machine.run.run, []

    def counted(*arguments, **options):
        nested = [one if isinstance(one, tuple) else [one] for one in arguments]
        launches.append({x.device.type for one in nested for x in one if torch.is_tensor(x)})
        return launch(*arguments, **options)

    monkeypatch.setattr(machine.run, "run", counted)
    system = dm.Darcy(dm.Grid(6)).system(a=A[:2, 0, :6], f=1.0)
    with np.errstate(all="ignore"):
        assert dm.solve(system, method="multigrid", device="cuda").converged.all()
    assert launches == [{"cuda"}]
    assert not any("triton" in line for line in gpu.waits)


def test_a_large_batch_streams_through_every_gpu(gpu, monkeypatch):
    monkeypatch.setattr(placement, "PIECE_UNKNOWNS", 2 * 15**2)
    f = np.ones_like(A)
    f[13] = 0
    system = DARCY.system(a=A, f=f, boundary={"x0": np.arange(24)[:, None] * np.zeros(17)})
    wanted = dm.solve(system, device="cpu")
    system = DARCY.system(a=A, f=f)
    found = dm.solve(system, guess=0.5 * wanted.u, device="cuda")
    close(found.u, wanted.u)
    assert (found.steps == 0).nonzero()[0].tolist() == [13]
    assert gpu.launches["multigrid"] == 12
    assert gpu.used <= set(range(torch.cuda.device_count()))
    assert gpu.real or gpu.used == {0, 1}
    assert "matrix" not in vars(system), "the host assembled the batch"
    gpu.reset()
    dm.solve(system, device="cuda:0")
    assert gpu.used == {0}


def test_blocks_follow_the_free_memory_and_halve_when_it_runs_out(gpu, monkeypatch):
    system, sizes, most = DARCY.system(a=cuda(A), f=1.0), [], 24

    class Hungry:
        def prepare(self, system):
            if len(system) > most:
                raise torch.OutOfMemoryError
            sizes.append(len(system))
            return dm.Transform().prepare(system)

    wanted, gpu.free = dm.solve(system).u, 12 * 15**2 * 8 * 64
    dm.solve(system, method=dm.Method(Hungry()))
    assert sizes == [12, 12]
    sizes, most = [], 5
    close(dm.solve(system, method=dm.Method(Hungry())).u, wanted)
    assert sizes == [3] * 8
    sizes, most, gpu.free = [], 24, 12 * gpu.free
    dm.solve(system, method=dm.Method(Hungry(), update="gmres"))
    assert max(sizes) <= 12, "GMRES's bases take many times the memory"
    most = 0
    with pytest.raises(dm.InputError, match="one system needs more memory than the GPU has"):
        dm.solve(system, method=dm.Method(Hungry()))


def drawn(problem):
    return problem.system(**problem.draw(2, 0))


LINE = scipy.sparse.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(30, 30))
WELLS = np.where(np.arange(17 * 17).reshape(17, 17) == 100, 1.0, np.nan)
PATHS = {
    "poisson": (lambda: drawn(dm.Poisson(GRID)), "auto"),
    "helmholtz": (lambda: drawn(dm.Helmholtz(dm.Grid((17, 17), "absorbing"), 8)), "transform"),
    "transport": (lambda: drawn(dm.Transport(GRID)), "auto"),
    "pores": (lambda: DARCY.system(a=A[:2] * (A[:2] > 3), f=0.0, fixed=WELLS), "auto"),
    "sparse": (lambda: dm.System([LINE, 2 * LINE], np.ones((30, 2))), "auto"),
    "routed": (
        lambda: drawn(DARCY),
        dm.Method([dm.GaussSeidel(), dm.TwoGrid(), dm.Multigrid()], dm.Energy(), "gmres"),
    ),
} | {name: (lambda: drawn(DARCY), name) for name in ("direct", "aggregation", "amg", "ilu")}


@pytest.mark.parametrize("name", PATHS)
def test_every_method_gives_the_cpu_s_answer(gpu, name):
    make, method = PATHS[name]
    found, wanted = (dm.solve(make(), method=method, device=one) for one in ("cuda", "cpu"))
    assert gpu.uploads
    assert type(found.u) is type(wanted.u)
    close(found.u, wanted.u)


def test_a_transform_solve_stays_on_the_device_and_stops_at_once(gpu):
    system = dm.Poisson(GRID).system(f=cuda(A))
    dm.solve(system, method="transform")
    gpu.reset()
    assert dm.solve(system, method="transform").steps.tolist() == [1] * 24
    assert not gpu.uploads
    assert gpu.fetched.total() < A[0].nbytes


@pytest.mark.parametrize("triton", [True, False])
def test_gradients_fluxes_time_and_effective_tensors(gpu, monkeypatch, triton):
    if not triton:
        monkeypatch.setitem(BACKENDS, "cuda", Backend())

    def results(a):
        solution = dm.solve(DARCY.system(a=a.requires_grad_(), f=1.0))
        (slope,) = torch.autograd.grad(solution.u.square().sum(), a)
        if not triton:
            return [solution.u, slope]
        later = dm.evolve(DARCY.system(a=a.detach(), f=1.0), 0.0, [0.1], dt=0.1).u
        effective = dm.Darcy(dm.Grid((17, 17), "periodic")).effective(a.detach())
        assert solution.error.device == a.device
        return [solution.u, slope, solution.flux("x0"), later, effective]

    for found, wanted in zip(results(cuda(A[:2])), results(torch.tensor(A[:2])), strict=True):
        assert found.is_cuda
        close(found, wanted)


def test_the_router_prices_methods_for_the_device(gpu):
    here = DARCY.system(a=torch.tensor(A), f=1.0)
    cpu, device = (
        {one.method.name: one.cost(8) for one in offers.offers(system, samples=4096)}
        for system in (here, here.to(devices.resolve("cuda")))
    )
    assert device["multigrid"] < cpu["multigrid"] / 50
    assert all(device[name] > cpu[name] for name in ("direct", "factors", "amg"))


def test_a_family_is_fitted_solved_and_predicted_there(gpu, monkeypatch):
    monkeypatch.setattr(dm.Model, "judged", lambda model, *given: model)
    family = Membrane(16, frequencies=(1, 6)).family()
    model = dm.fit_coarse(family, leaves=2, samples=100, rank=8, device="cuda")
    assert gpu.uploads
    weights = family.weights_for(family.draw(600, 1))
    there, wanted = cuda(weights), dm.solve(family.system(weights), rtol=1e-10).u

    def solved(**options):
        dm.solve(family.system(there), **options)
        gpu.reset()
        solution = dm.solve(family.system(there), **options)
        # Weights and norms pass, but no vector of unknowns, basis or inverse.
        assert gpu.fetched.total() + gpu.sent.total() < wanted.nbytes / 2, gpu.fetched + gpu.sent
        close(solution.u, wanted)
        return set(solution.method)

    assert solved(method="mean") == {"mean"}
    assert all(name.startswith("coarse") for name in solved(model=model, method="learned"))
    answer = model.answer(there)
    assert answer.y.is_cuda
    close(answer.y, replace(model, device="cpu").predict(weights))


def test_outputs_take_few_operations_however_many_leaves_there_are(gpu, tmp_path):
    membrane = Membrane(12, frequencies=(2, 6)).family()
    weights = membrane.weights_for(membrane.draw(3000, 0))
    family = dm.Family(membrane.matrices, membrane.f, weights=weights, outputs=membrane.f[None])
    with devices.using("cpu"):
        settings = CoarseSettings(rtol=1e-4, samples=8192)
        model = dm.Model(
            None, family, [train_coarse(family, settings, LocalRunner(), str(tmp_path))]
        )
    leaves, there = len(model.accelerators[0].leaf_ranks), cuda(weights)
    assert leaves >= 16

    def solved(weights):
        return dm.solve(family.system(weights), rtol=1e-4, model=model, field=False)

    wanted = solved(weights)
    solved(there)
    gpu.reset()
    found = solved(there)
    assert gpu.operations < 2 * 400  # for the leaves, and then for the ancestors of their misses
    assert gpu.waits.total() <= 8, gpu.waits
    assert found.converged.all()
    assert gpu.fetched.total() + gpu.sent.total() < 2 * len(weights), gpu.fetched + gpu.sent
    assert found.outputs.is_cuda
    assert list(found.method) == list(wanted.method)
    close(found.outputs, wanted.outputs, 1e-9)
    close(found.residual, wanted.residual, 1e-4)
    close(found.error, wanted.error, 1e-3)


# Training and prediction


def members(steps):
    x = torch.randn(40, 1, 16, generator=torch.Generator().manual_seed(0))
    space, found = Space(dm.Grid(16, "periodic")), []
    for seed, count in enumerate(steps):
        torch.manual_seed(seed)
        network = CoefficientNetwork(space, space, 8, 8, 32, 2)
        network.adapt(x, x.tanh())
        schedule, pair = Schedule(count, 8, checks=2, seed=seed, muon=True), (x, x.tanh())
        found.append(Member.of(network, RelativeLoss(space), pair, pair, schedule))
    return found


def test_a_stack_s_graph_fits_what_its_plain_steps_do(gpu):
    steps = [20, 8, 10]
    there, here = members(steps), members(steps)
    found, wanted = dict(optimise_stack(there, "cuda")), dict(optimise_stack(here, "cpu"))
    assert gpu.replays == 20 - 2 * 3, "each of two graphs follows three plain steps"
    assert found == pytest.approx(wanted, rel=1e-2 if gpu.real else 1e-4)
    close(there[0].parameters()[0], here[0].parameters()[0], 0.05 if gpu.real else 1e-3)


@pytest.mark.parametrize("stacked", [True, False])
def test_no_training_step_waits_for_the_host(gpu, stacked):
    waits = []
    for steps in (5, 15):
        (member,), x = members([steps]), torch.randn(40, 1, 16)
        gpu.reset()
        if stacked:
            list(optimise_stack([member], "cuda"))
        else:
            schedule, loss = replace(member.schedule, checks=1), RelativeLoss(member.network.target)
            optimise(member.network, loss, (x, x.tanh()), (x, x.tanh()), schedule, "cuda")
        waits.append(gpu.waits.total())
    assert waits[0] == waits[1]


@pytest.fixture(scope="module")
def pairs():
    with devices.using("cpu"):
        data = dm.Burgers(dm.Grid(32, "periodic"), viscosity=0.05).sample(400, 0)
    return {name: values.numpy() for name, values in data.items()}


@pytest.mark.parametrize("expert", ["coefficient", "cycle", "fno", "deeponet", "finite-rank"])
def test_a_model_is_fitted_there_and_its_weights_are_sent_once(gpu, pairs, expert, tmp_path):
    settings = {"leaves": 2, "steps": 4, "symmetries": ["shift", "mirror"], "augment": False}
    dm.fit(pairs, expert=expert, device="cuda", **settings).save(tmp_path / "model")
    assert gpu.uploads
    model, x = dm.load(tmp_path / "model", device="cuda"), pairs["x"][:8]
    wanted = dm.load(tmp_path / "model", device="cpu").answer(x)
    model.answer(x)
    gpu.reset()
    found = model.answer(x)
    close(found.y, wanted.y, 1e-2 if gpu.real else 1e-4)
    assert isinstance(found.y, np.ndarray)
    assert gpu.sent.total() <= x.nbytes + 2 * 8 * len(x), gpu.sent
    assert gpu.waits.total() <= 7, gpu.waits
    if expert == "coefficient":
        assert model.predict(cuda(x)).is_cuda
        assert model.predict(torch.tensor(x)).is_cpu
        assert len(model.plot(cuda(x), cuda(pairs["y"][:8])).axes) >= 3


def test_tf32_reaches_a_network_s_steps_but_no_tree_or_residual(gpu):
    from distmono.trees import grow

    x = 100 + torch.randn(300, 1, 64, generator=torch.Generator().manual_seed(0))
    tree, gpu.rounds = grow(Space(dm.Grid(64)), x, 40, 4, None, 1, 0), True
    with tf32(True):
        assert (
            not torch.allclose((cuda(x[:, 0]) @ cuda(x[:, 0]).T).cpu(), x[:, 0] @ x[:, 0].T, 1e-6)
            or gpu.real
        )
        assert torch.equal(tree.assign(cuda(x)).cpu(), tree.assign(x))
        assert dm.solve(dm.Poisson(GRID).system(f=cuda(A)), rtol=1e-12).converged.all()
    network, seen = torch.nn.Linear(2, 2), set()

    def loss(network, x):
        seen.add((network.training, torch.backends.cuda.matmul.fp32_precision))
        return network(x).square().sum(1)

    optimise(network, loss, [torch.ones(4, 2)], [torch.ones(4, 2)], Schedule(2), "cuda")
    assert seen == {(True, "tf32"), (False, "ieee")}


def test_convolutions_validate_and_predict_without_tf32(gpu, pairs):
    model = dm.fit(pairs, expert="cycle", leaves=1, steps=4, symmetries=[], device="cpu")
    x, gpu.rounds = pairs["x"][:8], True
    close(replace(model, device="cuda").predict(x), model.predict(x), 1e-5)
    seen = set()

    def loss(network, x):
        seen.add((network.training, torch.backends.cudnn.conv.fp32_precision))
        return network(x).square().sum(1)

    data = [torch.ones(4, 2)]
    optimise(torch.nn.Linear(2, 2), loss, data, data, Schedule(2), "cuda")
    assert seen == {(True, "tf32"), (False, "ieee")}


def test_threads_that_overlap_leave_the_user_s_choice_of_tf32():
    entered, may_leave = threading.Event(), threading.Event()
    convolutions = torch.backends.cudnn.conv

    def other():
        with tf32(False):
            entered.set()
            may_leave.wait(30)

    with ThreadPoolExecutor(1) as pool:
        with tf32(False):
            pool.submit(other)
            entered.wait(30)
        meanwhile = convolutions.fp32_precision
        may_leave.set()
    assert (meanwhile, convolutions.fp32_precision) == ("ieee", "tf32")


def test_a_hybrid_rolls_out_there_and_sends_its_networks_once(gpu, monkeypatch):
    monkeypatch.setattr(dm.Model, "judged", lambda model, validation: model)
    problem, few = dm.Darcy(dm.Grid((7, 7))), {"samples": 4, "validation": 2}
    corrector, router = few | {"steps": 2, "rollouts": 1}, few | {"epochs": 1, "horizon": 2}
    model = dm.fit_solver(
        problem, classical=["jacobi"], corrector=corrector, router=router, device="cuda"
    )
    assert gpu.launches["multigrid"] == 2 * 4, "each set of examples is solved there, and refined"
    system = drawn(problem).to(devices.resolve("cuda"))
    dm.solve(system, model=model, method="learned")
    gpu.reset()
    assert "learned" in dm.solve(system, model=model, method="learned").method[0]
    assert not gpu.uploads, gpu.uploads


def test_generated_data_is_made_there(gpu, pairs):
    with devices.using("cuda"):
        found = dm.Burgers(dm.Grid(32, "periodic"), viscosity=0.05).sample(400, 0)
        assert gpu.uploads
        assert DARCY.sample(2, 0)["u"].is_cpu
    assert gpu.launches["multigrid"] == 1
    close(found["y"], pairs["y"], 1e-10)


# Commands and workers


def test_the_option_reaches_a_command_and_ends_with_it(gpu, tmp_path):
    from distmono.cli import main

    np.savez(tmp_path / "a.npz", a=A)
    words = ["solve", str(tmp_path / "a.npz"), "--problem", "darcy", "--f", "1", "--out"]
    with pytest.raises(SystemExit, match="0"):
        main([*words, str(tmp_path / "u.npz"), "--device", "cuda"])
    assert gpu.launches["multigrid"] == 1
    assert devices.wanted() == "auto"
    close(np.load(tmp_path / "u.npz")["u"], dm.solve(DARCY.system(a=A, f=1.0)).u)


def test_a_worker_that_cannot_use_its_gpu_stops(monkeypatch):
    from distmono.runtime import worker

    monkeypatch.delenv("DISTMONO_LOGICAL_GPUS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("ray.get_gpu_ids", list)
    assert worker.call(lambda _: devices.wanted(), None) == "cpu"
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [0])
    with pytest.raises(dm.InputError, match="was given a GPU, but cannot use it: torch"):
        worker.call(abs, 1)


def test_a_replica_compiles_the_kernels_of_its_gpu_before_any_request(gpu):
    from distmono.serving.warming import warm_solves

    tiled, fused = [], BACKENDS["cuda"].multigrid_cg
    BACKENDS["cuda"].multigrid_cg = lambda like: tiled.append(like.size > 2**14) or fused(like)
    warm_solves(dm.Model(None, DARCY), devices.resolve("cuda"))
    assert gpu.launches["multigrid"] == 2
    assert set(tiled) == {False, True}


@pytest.mark.parametrize("gpus", [0, 0.25])
def test_replicas_that_have_no_gpu_see_none(tmp_path, gpus):
    from ray.serve import Application

    from distmono.serving.application import build

    def hides(application):
        options = application._bound_deployment.ray_actor_options
        return options["runtime_env"]["env_vars"].get("CUDA_VISIBLE_DEVICES") == ""

    dm.Model(None, DARCY).save(tmp_path / "model")
    ingress = build({"model": str(tmp_path / "model"), "gpus": gpus})
    behind = [one for one in ingress._bound_deployment.init_args if isinstance(one, Application)]
    assert hides(ingress)
    assert [hides(solver) for solver in behind[:2]] == [gpus == 0] * 2


def test_the_embedded_ray_is_told_of_no_gpu_that_torch_cannot_use(monkeypatch):
    from distmono.runtime import session

    told = {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(session, "_initialised", lambda _, **given: nullcontext(told.update(given)))
    with session.embedded():
        assert told["num_gpus"] == 0


def test_the_gpu_s_table(gpu, tmp_path, monkeypatch):
    cases = speed.gpu.ManySystems(17, 4), speed.gpu.OneSystem(9), speed.gpu.Stage(2, 300, 0.002)
    cases += (speed.gpu.ManyOutputs(8, 100, 1e-3, 4),)
    monkeypatch.setattr(speed.gpu, "CASES", dict(zip(speed.gpu.CASES, cases, strict=True)))
    monkeypatch.setattr(speed.jax_peer, "runs_on", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU")
    with devices.using("cuda"):
        speed.run(None, str(tmp_path), silent)
    with open(tmp_path / "results.csv") as table:
        tensors, arrays, peer, large, stage, outputs = csv.DictReader(table)
    assert all(float(row["residual"]) <= 1e-8 for row in (tensors, arrays, large))
    assert (peer["value"], peer["met"], large["met"]) == ("", "", "no")
    assert stage["settings"].startswith("2 leaves, 3 experts")
    assert outputs["at most"] == "50", "its outputs are verified, and agree with SciPy's"
    assert outputs["settings"].startswith("coarse")
    assert gpu.replays


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_the_peer_in_jax_solves_our_systems():
    *_, peer, ratio = speed.gpu.ManySystems(17, 4)(devices.CPU)
    assert peer["residual"] <= 2e-8
    assert ratio["value"] > 0
