import math

import numpy as np
import pytest
import torch

import distmono as dm


@pytest.mark.parametrize(
    ("grid", "points"),
    [
        (dm.Grid(5), [0, 0.25, 0.5, 0.75, 1]),
        (dm.Grid(4, "periodic", 2), [0, 0.5, 1, 1.5]),
        (dm.Grid(4, placement="near-end"), [0, 0.25, 0.5, 0.75]),
        (dm.Grid(2, placement="centres"), [0.25, 0.75]),
    ],
)
def test_points(grid, points):
    assert grid.points(0).tolist() == points


def test_norm_is_the_integral():
    grid = dm.Grid((33, 20), ["dirichlet", "periodic"], (2, 3))
    x, y = grid.coordinates().unbind(-1)
    wave = (math.pi * x / 2).cos() * (2 * math.pi * y / 3).sin()
    assert grid.norm(wave[None]).item() == pytest.approx(math.sqrt(6 / 4))


@pytest.mark.parametrize(("boundary", "error"), [("periodic", 1e-13), ("dirichlet", 2e-3)])
@pytest.mark.parametrize(("n", "m"), [(15, 31), (16, 40), (31, 15)])
def test_a_resampled_sine_stays_that_sine(boundary, error, n, m):
    here, there = dm.Grid(n, boundary), dm.Grid(m, boundary)
    moved = here.resample((2 * math.pi * here.points(0)).sin()[None], there)
    assert (moved - (2 * math.pi * there.points(0)).sin()).abs().max() < error


def test_a_mode_too_fine_for_the_target_does_not_alias():
    here, there = dm.Grid(64, "periodic"), dm.Grid(16, "periodic")
    assert here.resample((2 * math.pi * 13 * here.points(0)).cos()[None], there).abs().max() < 1e-13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((5, 5, 5, 5),), "1 to 3 axes"),
        ((5.5,), "whole numbers"),
        ((5, "dirichelt"), "unknown boundary"),
        ((5, [("periodic", "neumann")]), "both sides"),
        (((5, 5), ["neumann"]), "1 entries"),
        ((5, "dirichlet", -1), "extent"),
    ],
)
def test_bad_grids_are_refused(arguments, message):
    with pytest.raises(dm.InputError, match=message):
        dm.Grid(*arguments)


def test_grids_are_values():
    assert {dm.Grid(np.array([4, 5])), dm.Grid((4, 5), ["dirichlet"] * 2, [1, 1])} == {
        dm.Grid((4, 5))
    }
    assert torch.equal(dm.Grid(3).weights(), torch.tensor([0.25, 0.5, 0.25]).double())


def test_numpy_in_gives_numpy_out():
    coarse, fine = dm.Grid(9), dm.Grid(17)
    found = coarse.resample(np.arange(9)[None], fine)
    np.testing.assert_allclose(found, [np.linspace(0, 8, 17)], atol=1e-12)
    assert isinstance(found, np.ndarray)
    assert fine.norm(np.full((2, 17), 3)).tolist() == [3, 3]
    with pytest.raises(dm.InputError, match=r"needs last axes \(9,\)"):
        coarse.resample(np.ones((9, 2)), fine)
