"""An accelerator, a matrix, a backend and a problem can each be added from outside the package."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch

import distmono as dm
from distmono import files, job
from distmono.backends import BACKENDS, Backend
from distmono.cli import main
from distmono.linalg import ALL, Matrix
from distmono.model.paths import ACCELERATORS
from distmono.problems import PROBLEMS
from distmono.solvers.accelerator import Accelerator, Signature
from distmono.work.local_runner import LocalRunner

DARCY = dm.Darcy(dm.Grid((33, 33)))


@dataclass
class Remembered(Accelerator):
    """Guesses the solution that it was shown."""

    signature: Signature
    u: torch.Tensor

    name = "remembered"
    guesses = True

    def guess(self, system):
        return self.u

    def contents(self):
        yield "u.json", json.dumps(self.u.tolist()).encode()

    @classmethod
    def restore(cls, stored):
        signature, _, read, _ = stored
        return cls(signature, torch.tensor(json.loads(read("u.json")), dtype=torch.float64))


def test_an_accelerator_is_judged_saved_loaded_and_used(tmp_path, monkeypatch):
    monkeypatch.setattr(ACCELERATORS, "added", {})
    system = DARCY.system(**DARCY.draw(1, 0))
    u = system.unknowns_of(dm.solve(system, rtol=1e-12).u, "u")
    model = dm.Model(accelerators=[Remembered(Signature.of(system), u)]).judged(system, [1e-8])
    for _ in range(2):
        model.save(tmp_path / "model", overwrite=True)
    with pytest.raises(dm.InputError, match="unknown accelerator 'remembered'"):
        dm.load(tmp_path / "model")

    ACCELERATORS.add("remembered", Remembered)
    loaded = dm.load(tmp_path / "model")
    solution = dm.solve(system, model=loaded, method="learned")
    assert (solution.method.tolist(), solution.steps.tolist()) == (["remembered"], [0])
    assert loaded.verdicts == model.verdicts != {}
    with pytest.raises(dm.InputError, match="trained for such systems"):
        dm.solve(dm.Poisson(DARCY.grid).system(1), model=loaded, method="learned")


class Circulant(Matrix):
    """One periodic convolution, stored as its first column."""

    samples, dtype, device = 1, torch.float64, torch.device("cpu")

    def __init__(self, column):
        self.column, self.shape = torch.as_tensor(column), (len(column),)

    @property
    def symmetric(self):
        return torch.equal(self.column, self.adjoint().column)

    def apply(self, u, rows=ALL):
        return torch.fft.irfft(torch.fft.rfft(self.column) * torch.fft.rfft(u), self.size)

    def select(self, rows):
        return self

    def adjoint(self):
        return Circulant(self.column.flip(0).roll(1))

    def to_scipy(self, sample=0):
        return scipy.sparse.csr_array(scipy.linalg.circulant(self.column))


class CosineSolve:
    needs = ("symmetric",)

    def prepare(self, system):
        spectrum = torch.fft.rfft(system.matrix.column).real
        return lambda r, rows: torch.fft.irfft(torch.fft.rfft(r) / spectrum, r.shape[1])


def test_a_matrix_declares_what_a_corrector_needs():
    even, skew = (Circulant(np.r_[4.0, -1, np.zeros(5), last]) for last in (-1, -2))
    f = torch.arange(8.0, dtype=torch.float64, requires_grad=True)
    assert dm.solve(dm.System(even, f), method=dm.Method(CosineSolve())).steps.tolist() == [1]
    for corrector, need in [(CosineSolve(), "a symmetric matrix"), (dm.Multigrid(), "a grid")]:
        with pytest.raises(dm.InputError, match=f"needs {need}"):
            dm.solve(dm.System(skew, f), method=dm.Method(corrector))

    inverse = np.linalg.inv(skew.to_scipy().toarray())
    for method in ("auto", dm.Method(dm.GaussSeidel())):
        u = dm.solve(dm.System(skew, f), method=method, rtol=1e-12).u
        np.testing.assert_allclose(u.detach(), inverse @ np.arange(8), rtol=1e-10)
        np.testing.assert_allclose(torch.autograd.grad(u[0], f)[0], inverse[0], rtol=1e-8)


def test_a_backend_runs_every_kernel_of_its_device(monkeypatch):
    calls = Counter()

    class Counting(Backend):
        def __getattribute__(self, name):
            calls[name] += 1
            return super().__getattribute__(name)

    expected = dm.solve(DARCY.system(**DARCY.draw(2, 0))).u
    monkeypatch.setitem(BACKENDS, "cpu", Counting())
    system = DARCY.system(**DARCY.draw(2, 0))
    assert torch.allclose(dm.solve(system).u, expected, atol=1e-9)
    dm.solve(dm.System(np.eye(3), np.arange(-1, 2)), method=dm.Method(dm.GaussSeidel()))
    assert not dm.solve(dm.Darcy(dm.Grid(5)).system([1, 1, 0, 1, 1], 1)).u[2]
    model = dm.load(Path(__file__).parent / "fixtures/version-1/model")
    model.predict(model.problem.draw(2, 0)["a"])
    waves = dm.Burgers(dm.Grid(32, "periodic")).sample(300, 0)
    dm.fit(
        waves, leaves=1, expert="coefficient", steps=40, symmetries=dm.Burgers.symmetries
    ).predict(waves["x"])
    terms = [np.diag([1.0, 2, 3]), np.ones((3, 3))]
    family = dm.Family(terms, [1, 2, 3], ranges=[(1, 2)] * 2, outputs=[1, 0, 0], capacity=np.eye(3))
    dm.fit_coarse(family, leaves=1, samples=16, dt=0.1, duration=0.4)
    assert dm.solve(family.system(**family.draw(200, 0))).converged.all()
    kernels = {name for name, part in vars(Backend).items() if callable(part) and name[0] != "_"}
    assert kernels <= set(calls)


@dataclass(frozen=True)
class Chain:
    """Damped masses on springs: no grid, two inputs and complex values."""

    masses: int = 12
    fields = ("stiffness", "frequency")

    def system(self, stiffness, frequency):
        springs = scipy.sparse.diags_array(
            [-1 + 0j, 2, -1], offsets=[-1, 0, 1], shape=[self.masses] * 2
        )
        pairs = zip(np.ravel(stiffness), np.ravel(frequency), strict=True)
        matrices = [k * springs + (1j * w - w**2) * scipy.sparse.eye(self.masses) for k, w in pairs]
        return dm.System(matrices, np.ones((self.masses, len(matrices))))

    def draw(self, count, seed):
        return dict(
            zip(self.fields, np.random.default_rng(seed).uniform(1, 2, (2, count)), strict=True)
        )

    def sample(self, count, seed):
        fields = self.draw(count, seed)
        return fields | {"u": dm.solve(self.system(**fields)).u.T}


@pytest.fixture
def chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PROBLEMS, "added", {})
    dm.register_problem("chain", Chain)


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


def test_a_problem_with_no_grid_is_generated_and_solved(chain):
    assert run("generate chain --samples 5 --out data.npz") == 0
    assert run("solve data.npz --problem chain --out u.npz") == 0
    data, u = files.read_arrays("data.npz"), files.read_arrays("u.npz")["u"]
    matrix = Chain().system(data["stiffness"], data["frequency"]).matrix.to_scipy(3)
    np.testing.assert_allclose(matrix @ u[3], 1)
    np.testing.assert_allclose(u, data["u"])
    assert run("generate chain --grid 9 --samples 5 --out other.npz") == 2
    assert run("generate darcy --samples 5 --out other.npz") == 2


def test_a_job_trains_for_it_and_its_model_names_it(chain):
    hybrid = {
        "corrector": {"samples": 16, "validation": 4, "steps": 20, "rollouts": 1},
        "router": {"samples": 8, "validation": 4, "horizon": 4, "epochs": 1, "passes": 2},
    }
    problem, benchmark = {"name": "chain", "options": {"masses": 7}}, {"systems": 4, "steps": 5}
    config = job.Config(
        problem=problem, hybrid=hybrid, benchmark=benchmark | {"tolerances": [1e-6]}
    )
    job.run(config, "out", LocalRunner())
    model = dm.load("out/model")
    assert model.problem == Chain(7)
    assert run("info out/model") == 0
    solution = dm.solve(model.problem.system([1.5], [1.2]), model=model, method="learned")
    assert solution.method.tolist() == ["learned"]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("darcy", Chain, "built in"),
        ("plain", object, "a dataclass"),
        ("flow", dm.Darcy, "the name"),
    ],
)
def test_what_cannot_be_a_problem_is_refused(name, kind, message):
    with pytest.raises(dm.InputError, match=message):
        dm.register_problem(name, kind)
