"""Families, time, nonlinear problems and time steppers, on a GPU or on its stand-in."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

import distmono as dm
from distmono import job
from distmono.core import devices
from distmono.problems.membrane import Membrane
from distmono.work.local_runner import LocalRunner

OUTSIDE, INSIDE, MASS = Membrane(8).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.ones(N)
MODULI = {"a": (1, 10), "b": (1, 10)}
FAMILY = dm.Family([OUTSIDE, INSIDE], LOAD, parameters=MODULI, outputs=LOAD[None], capacity=MASS)
WEIGHTS = FAMILY.weights_for(FAMILY.draw(12, 0))
JUDGED = dm.Model.judged


def close(found, wanted, share=1e-6):
    found, wanted = (torch.as_tensor(one).detach().cpu() for one in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=share * float(wanted.abs().max()))


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(dm.Model, "judged", lambda model, *given, **named: model)


@pytest.mark.parametrize("fitted", [False, True])
def test_outputs_and_their_gradients(gpu, fitted):
    model = dm.fit_coarse(FAMILY, samples=256, rtol=1e-6, device="cuda") if fitted else None

    def results(weights):
        system = FAMILY.system(weights.requires_grad_())
        solution = dm.solve(system, rtol=1e-6, model=model, field=False)
        assert all(name.startswith("coarse") == fitted for name in solution.method)
        return solution.outputs, torch.autograd.grad(solution.outputs.sum(), weights)[0]

    gpu.reset()
    here = results(WEIGHTS.clone())
    for found, wanted in zip(results(WEIGHTS.to("cuda")), here, strict=True):
        assert found.is_cuda
        close(found, wanted, 1e-4)
    if model:
        close(model.predict(WEIGHTS.to("cuda"), field=False), here[0], 1e-4)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_the_entries_of_a_sparse_tensor_get_their_gradients(gpu, home):
    entries = (OUTSIDE + INSIDE).tocoo()

    def slope(home, device):
        values = torch.tensor(entries.data).to(home).requires_grad_()
        places = torch.tensor(np.stack(entries.coords)).to(home)
        matrix = torch.sparse_coo_tensor(places, values, entries.shape, check_invariants=False)
        u = dm.solve(dm.System(matrix, torch.tensor(LOAD).to(home)), device=device).u
        assert u.device.type == home
        return torch.autograd.grad(u.square().sum(), values)[0]

    wanted = slope("cpu", "cpu")
    close(slope(home, "cuda"), wanted)
    assert gpu.uploads


def test_a_solver_takes_new_weights(gpu):
    solver = dm.Solver(FAMILY.system(WEIGHTS[:1].numpy()), device="cuda")
    for weights in WEIGHTS[1:4, None].numpy():
        close(solver.solve(weights=weights).u, dm.solve(FAMILY.system(weights), device="cpu").u)
    assert gpu.uploads


@pytest.mark.parametrize("fitted", [False, True])
def test_runs_in_time(gpu, fitted):
    model = None
    if fitted:
        model = dm.fit_coarse(FAMILY, dt=0.01, duration=0.04, samples=64, rtol=1e-3, device="cuda")

    def outputs(weights):
        given = {"dt": 0.01, "signal": np.cos, "model": model, "field": False, "rtol": 1e-3}
        return dm.evolve(FAMILY.system(weights), 0.0, [0.02, 0.04], **given).outputs

    gpu.reset()
    found = outputs(WEIGHTS.to("cuda"))
    assert found.is_cuda
    close(found, outputs(WEIGHTS), 1e-2)


def cubic():
    return dm.Nonlinear(
        lambda u, p: OUTSIDE @ u + INSIDE @ u + p["c"] * u**3 - 100 * LOAD,
        lambda u, p: OUTSIDE + INSIDE + scipy.sparse.diags_array(3 * p["c"] * u**2),
        np.zeros(N),
        {"c": (0.1, 1)},
    )


def test_a_nonlinear_problem_is_solved_on_the_host_and_answers_on_the_device(gpu):
    problem = cubic()

    def results(c):
        u = dm.solve(problem.system({"c": c.requires_grad_()})).u
        return u, torch.autograd.grad(u.sum(), c)[0]

    c = torch.linspace(0.1, 1, 5, dtype=torch.float64)
    with devices.using("cuda"):
        there = results(c.to("cuda"))
    for found, wanted in zip(there, results(c), strict=True):
        assert found.is_cuda
        close(found, wanted)


@pytest.mark.parametrize("expert", ["interpolant", "coefficient"])
def test_a_time_stepper_is_fitted_rolled_out_and_fitted_further(gpu, expert):
    start = np.random.default_rng(0).normal(size=(60, 1, 3)) @ np.random.default_rng(1).random(
        (3, 16)
    )
    runs = {"u": start * 0.9 ** np.arange(4)[:, None]}
    model = dm.fit(runs, trajectories="u", expert=expert, leaves=1, steps=5, device="cuda")
    x = torch.tensor(start[:4, 0])
    gpu.reset()
    found = model.roll_out(x.to("cuda"), 3)
    assert found.is_cuda
    close(found, replace(model, device="cpu").roll_out(x, 3), 1e-3)
    assert dm.fit(runs, start=model, steps=5, device="cuda").roll_out(x, 1).isfinite().all()


def test_a_job_runs_there_and_its_model_has_a_verdict_for_each_device(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(dm.Model, "judged", JUDGED)
    config = job.Config.of(
        problem={"name": "membrane", "options": {"cells": 8, "frequencies": [2, 4]}},
        coarse={"samples": 256, "rtol": 1e-3},
        sweep={"points": {"frequency": 8, "stiffness": 4}},
        benchmark={"systems": 4, "tolerances": [1e-3]},
    )
    with devices.using("cuda"):
        job.run(config, str(tmp_path), LocalRunner())
    assert np.load(tmp_path / "sweep.npz")["converged"].all()
    assert set(dm.load(tmp_path / "model").verdicts) == {"cpu", "cuda"}


def fronts(count):
    """Jumps on an open line, and where Burgers' equation takes them."""
    rng, points = np.random.default_rng(0), np.arange(64)
    left, right, place = rng.uniform([[0.5], [-1], [22]], [[1.5], [0], [42]], (3, count))[..., None]
    x, y = (np.clip(at - points, 0, 1) for at in (place, place + 3 * (left + right)))
    return {"x": right + (left - right) * x, "y": right + (left - right) * y}


def velocities(count):
    """Velocities on a periodic square, and one Euler step of their advection."""
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(12, 1 / 12)] * 2, indexing="ij"))
    noise = np.fft.fft2(np.random.default_rng(0).normal(size=(count, 1, 12, 12)))
    modes = noise * (np.hypot(*k) < 2.5) * 1j * np.stack([k[1], -k[0]])
    u, along_x, along_y = (np.fft.ifft2(modes * by).real for by in (1, 1j * k[0], 1j * k[1]))
    return {"x": u, "y": u - 0.1 * (u[:, :1] * along_x + u[:, 1:] * along_y)}


@pytest.mark.parametrize("kind", ["slides", "channel maps"])
def test_slides_and_channel_maps(gpu, kind):
    data, names = fronts(400), ["shift"]
    if kind == "channel maps":
        data, names = velocities(300), ["shift", "mirror", "swap"]
    model = dm.fit(data, expert="coefficient", leaves=1, steps=4, symmetries=names, device="cuda")
    symmetries = model.mixture().symmetries
    assert symmetries.slides if kind == "slides" else symmetries.swaps[0][2] == [2, 1]

    def results(x, device):
        answer = replace(model, device=device).answer(x.requires_grad_())
        return answer.y, answer.unfamiliar.double(), torch.autograd.grad(answer.y.sum(), x)[0]

    x = torch.tensor(data["x"][:8])
    x[0, 1] += 0.2  # A slide may cut this off.
    for found, wanted in zip(results(x.to("cuda"), "cuda"), results(x, "cpu"), strict=True):
        assert found.is_cuda
        close(found, wanted, 1e-2)
    assert np.isfinite(dm.fit(data, start=model, steps=4, device="cuda").predict(data["x"])).all()


def test_a_nonlinear_problem_s_interpolant_predicts_there(gpu):
    problem = cubic()
    model = dm.fit_coarse(problem, samples=40, device="cuda")
    c = torch.linspace(0.1, 1, 5, dtype=torch.float64)
    found = model.predict({"c": c.to("cuda")})
    assert found.is_cuda
    solution = dm.solve(problem.system({"c": c.to("cuda")}), model=model)
    assert solution.u.is_cuda
    close(found.double(), solution.u.T, 1e-2)


def test_named_parameters_on_the_device_stay_there(gpu):
    family = Membrane(8, frequencies=(1, 2)).family()
    given = family.draw(600, 0)
    there = {name: values.to("cuda") for name, values in given.items()}
    gpu.reset()
    system = family.system(there)
    assert gpu.fetched.total() + gpu.sent.total() < 100, gpu.fetched + gpu.sent
    close(system.matrix.weights, family.weights_for(given), 1e-14)
