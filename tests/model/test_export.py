"""Reduced bases as ONNX files, run by onnxruntime against the model's own answers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse
import torch

import distmono as dm
from distmono.model.exporting import checks
from distmono.model.exporting.graph import Graph
from distmono.model.exporting.pairs import OPERATIONS, Pair
from distmono.problems.formulas import FUNCTIONS, Formula
from distmono.problems.membrane import Membrane
from distmono.reduced.training import CoarseSettings, train_coarse
from distmono.work.local_runner import LocalRunner

OUTSIDE, INSIDE, MASS = Membrane(16).family().matrices
N = MASS.shape[0]
LOAD = MASS @ np.linspace(1, 2, N)
OUTPUTS = np.stack([MASS @ np.ones(N), np.eye(N)[100]])
DRIFT = scipy.sparse.diags_array([-0.5, 0.5], offsets=[-1, 1], shape=(N, N)).tocsr()


def real():
    """One parameter has the name of an output of the graph, and another weighs a load."""
    named = {"parameters": {"E": (1, 10), "leaf": (-1, 1)}, "formulas": [1, "E", 1, "leaf / 100"]}
    return dm.Family([OUTSIDE, INSIDE], np.c_[LOAD, np.eye(N)[40]], outputs=OUTPUTS, **named)


def nonsymmetric():
    return dm.Family([OUTSIDE, INSIDE, DRIFT], LOAD, ranges=[(1, 2), (1, 10), (0, 2)])


def resonant():
    named = {"parameters": {"b": (1, 3), "w": (3, 8)}, "formulas": [1, "b", "(0.05j - 1) * w**2"]}
    return dm.Family([OUTSIDE, INSIDE, MASS], LOAD, outputs=(1 + 2j) * OUTPUTS, **named)


def by_complex_weights():
    """Its rank is capped, so that it needs several bases."""
    named = Membrane(16, frequencies=(3, 12)).family()
    return dm.Family(named.matrices, named.f, weights=named.weights_for(named.draw(16384, 0)))


def as_pairs(array):
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


@pytest.mark.parametrize("make", [real, nonsymmetric, resonant, by_complex_weights])
def test_onnxruntime_gives_the_models_answers(make, tmp_path, capfd):
    family, rank = make(), {"rank": 10} if make is by_complex_weights else {}
    settings = CoarseSettings(rtol=1e-4, samples=1024, leaves=4, **rank)
    model = dm.Model(None, family, [train_coarse(family, settings, LocalRunner(), str(tmp_path))])
    assert len(model.reduced.leaf_ranks) > 1
    model.export(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert not capfd.readouterr().err
    names, field = [one.name for one in session.get_outputs()], family.outputs is None
    assert names == ["y" if field else "outputs", "leaf", "unfamiliar", "residual", "error"]

    for count in (3000, 1):
        x = {name: values.numpy() for name, values in family.draw(count, 7).items()}
        next(iter(x.values()))[-1] *= 50
        inputs = {"x_leaf" if name == "leaf" else name: as_pairs(x[name]) for name in x}
        y, leaf, unfamiliar, residual, error = session.run(None, inputs)
        answer = model.answer(x, field=field)
        assert leaf.tolist() == answer.leaf.tolist()
        assert unfamiliar.tolist() == answer.unfamiliar.tolist()
        assert unfamiliar[-1]
        np.testing.assert_allclose(y, as_pairs(answer.y), rtol=0, atol=1e-8 * abs(y).max())
        np.testing.assert_allclose(error, answer.error, rtol=1e-3)
        system, u = family.system(**x), torch.from_numpy(model.predict(x))
        on_the_mesh = system.residual(u).norm(dim=1) / system.f.norm(dim=1)
        np.testing.assert_allclose(residual, on_the_mesh, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [f"{name}({z})" for name in FUNCTIONS for z in ("y", "x + 1j * (y - 1)")]
    + ["-x**2 / +y", "y**x", "2**x", "(x + 1j)**-3", "(x + 1j)**1.5", "y**(1j * x)", "1 / (x - 2j)"]
    + ["sqrt(x + 0j)", "log(-y + 0j)", "sqrt(0j * y)", "pi - 1j"],
)
def test_every_function_of_a_formula_has_its_value_in_a_graph(text):
    rng, graph = np.random.default_rng(0), Graph()
    given = {"x": np.r_[0, rng.uniform(-3, 3, 99)], "y": rng.uniform(0.1, 2, 100)}
    formula, inputs = Formula(text, list(given)), {k: Pair(graph.input(k, ())) for k in given}
    z = formula.translated(inputs, lambda value: Pair.constant(graph, value), OPERATIONS)
    parts = {name: (part, float, ()) for name, part in zip("ab", z.both(), strict=True)}
    found = checks.answers_of(graph.encoded(parts), given)
    wanted = formula({name: torch.from_numpy(values) for name, values in given.items()})
    np.testing.assert_allclose(found["a"] + 1j * found["b"], wanted, rtol=1e-12, atol=1e-14)
