import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import spsolve

from distmono import Burgers, Corrosion, Grid, InputError


def test_burgers_equals_time_stepping_on_a_finer_grid():
    problem = Burgers(Grid(64, "periodic"))
    x = problem.sample(1, seed=0)["x"] + 0.3
    waves = 2j * np.pi * np.arange(129)

    def slope(_, u):
        return np.fft.irfft(0.01 * waves**2 * np.fft.rfft(u) - waves * np.fft.rfft(u**2 / 2))

    start = np.fft.irfft(np.fft.rfft(x[0].numpy()), 256) * 4
    stepped = solve_ivp(slope, (0, 0.5), start, t_eval=[0.5], rtol=1e-8, atol=1e-10).y[::4, 0]
    np.testing.assert_allclose(problem.reference(x)[0], stepped, atol=1e-6)


def test_burgers_refuses_labels_that_it_cannot_resolve():
    with pytest.raises(InputError, match="raise the viscosity"):
        Burgers(Grid(32, "periodic"), viscosity=1e-7).sample(2, seed=0)


def polar_finite_volumes(q, rings, radius):
    n, r = len(q), np.linspace(radius, 1, rings)
    h, angle = r[1] - r[0], 2 * np.pi / n
    difference = sp.diags([-1.0, 1.0], [0, 1], (rings - 1, rings))
    radial = difference.T @ sp.diags((r[1:] + r[:-1]) / (2 * h)) @ difference
    around = sp.diags([-1.0, -1.0, 2.0, -1.0, -1.0], [1 - n, -1, 0, 1, n - 1], (n, n)) / angle**2
    widths = np.r_[h / 2, np.full(rings - 2, h), h / 2]
    wall = sp.diags(np.r_[radius * q, np.zeros((rings - 1) * n)])
    matrix = sp.kron(radial, sp.eye(n)) + sp.kron(sp.diags(widths / r), around) + wall
    return spsolve(matrix.tocsc(), np.r_[np.zeros((rings - 1) * n), np.ones(n)])[-n:]


def test_corrosion_is_the_limit_of_finite_volumes():
    errors = []
    for n in (64, 128):
        data = Corrosion(Grid(n, "periodic"), noise=0).sample(1, seed=0)
        voltage = polar_finite_volumes(data["y"][0].numpy(), n // 8 + 1, 0.7)
        errors.append(abs(voltage - data["x"][0].numpy()).max())
    assert errors[1] < 1e-3
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.2)


def test_corrosion_data_is_noisy_and_from_a_finer_mesh():
    grid = Grid(8, "periodic")
    clean, noisy = (Corrosion(grid, noise=noise).sample(200, seed=0) for noise in (0, 0.01))
    assert float((noisy["x"] - clean["x"]).norm() / clean["x"].norm()) == pytest.approx(0.01, 0.1)
    fine = Corrosion(Grid(128, "periodic"), noise=0).sample(200, seed=0)
    torch.testing.assert_close(clean["x"], fine["x"][:, ::16], rtol=1e-6, atol=0)
    assert not torch.allclose(clean["x"], Corrosion(grid).reference(clean["y"]), rtol=1e-3)
