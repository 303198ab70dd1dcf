"""A model of each format version still opens, and gives the answers that it gave at first."""

from pathlib import Path

import numpy as np
import pytest

import distmono as dm


@pytest.mark.parametrize("version", [1])
def test_a_released_model_opens_whole(version):
    folder = Path(__file__).parents[1] / "fixtures" / f"version-{version}"
    model, then = dm.load(folder / "model"), np.load(folder / "answers.npz")
    y, leaf, unfamiliar = model.answer(then["a"])
    np.testing.assert_allclose(y, then["y"], atol=1e-4 * abs(then["y"]).max())
    assert np.array_equal(leaf, then["leaf"])
    assert np.array_equal(unfamiliar, then["unfamiliar"])

    system = model.problem.system(a=then["a"], f=1)
    solution = dm.solve(system, rtol=1e-3, model=model, history=True)
    assert solution.method.tolist() == then["method"].tolist()
    np.testing.assert_allclose(solution.history[:, 0], then["guessed"], rtol=1e-3)
    corrected = model.hybrid.corrector.prepare(system)(system.f, slice(None))
    np.testing.assert_allclose(
        corrected, then["corrected"], atol=1e-4 * abs(then["corrected"]).max()
    )
    routed = dm.solve(system, method=model.hybrid.method(system), history=True)
    assert np.array_equal(routed.choices[:, :3], then["choices"])
