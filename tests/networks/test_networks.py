import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from distmono import Grid, InputError
from distmono.networks import FNO, Blueprint, Entries, Space, bases, weights

grids = st.builds(
    Grid,
    st.lists(st.integers(2, 7), min_size=1, max_size=3),
    st.sampled_from(["dirichlet", "periodic"]),
    st.sampled_from([1.0, 2.5]),
    st.sampled_from(["ends", "near-end", "centres"]),
)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@given(grids, st.integers(1, 2), st.integers(1, 12), st.sampled_from(bases.BASES))
def test_bases_are_orthonormal_in_the_quadrature(grid, channels, rank, kind):
    space = Space(grid, channels)
    basis = bases.make_basis(kind, space, rank, noise(40, space.size))
    filled = (torch.arange(rank) < space.size).double()
    torch.testing.assert_close((basis * space.weights()) @ basis.T, torch.diag(filled))


def test_polynomial_basis_holds_a_piecewise_cubic():
    space = Space(Grid(33))
    t = space.grid.points(0)
    function = torch.where(t < 0.5, t**3 - t, 2 + t**2)
    basis = bases.polynomial(space, 8)
    torch.testing.assert_close((basis @ (function * space.weights())) @ basis, function)


def test_pod_finds_the_singular_vectors():
    space = Space(Grid(30, "periodic"))
    samples = noise(100, 30).double() * 0.6 ** torch.arange(30)
    exact = np.linalg.svd(samples.numpy())[2][:5]
    overlap = bases.pod(space, 5, samples).numpy() @ exact.T / math.sqrt(30)
    np.testing.assert_allclose(abs(overlap), np.eye(5), atol=1e-6)


@pytest.mark.parametrize("shape", [(9,), (8, 7), (6, 7, 8)])
def test_spectral_layer_equals_the_fft(shape):
    space, axes = Space(Grid(shape, "periodic")), list(range(1, len(shape) + 1))
    layer, hidden = FNO(space, space, modes=3, width=2).spectral[0], noise(2, *shape, 2)
    kept = np.ix_(range(3), *[range(-2, 3)] * (len(shape) - 1))
    matrices = torch.complex(*layer.weight.detach().chunk(2, dim=2))
    modes = torch.fft.fftn(hidden, dim=axes)[:, *kept]
    mixed = torch.einsum("bki,kio->bko", modes.flatten(1, -2), matrices)
    spectrum = torch.zeros(2, *shape, 2, dtype=torch.complex64)
    spectrum[:, *kept] = mixed.reshape(modes.shape)
    torch.testing.assert_close(layer(hidden), torch.fft.ifftn(spectrum, dim=axes).real)


def test_finite_rank_network_is_definition_two():
    source, target = Space(Grid(9), 2), Space(Grid((4, 5)))
    options = {"rank": 3, "width": 4, "basis": "fourier"}
    network, x = Blueprint("finite-rank", source, target, options).build(), noise(5, 2, 9)
    network.adapt(x, noise(5, 1, 4, 5))
    phi, psi = (bases.fourier(Space(s.grid), 3).float() for s in (source, target))
    dx, dy = (s.grid.weights().flatten().float() for s in (source, target))
    first, last = network.first.weight.view(3, 4, 2, 3), network.last.weight.view(1, 3, 3, 4)
    u = torch.einsum("nijm,bjp,mp,p,nq->bqi", first, x, phi, dx, psi)
    u = u + network.first_bias(target.features())
    for layer in network.layers:
        u = torch.tanh(u @ layer.weight.T + layer.bias)
    y = torch.einsum("inmj,bpj,mp,p,nq->bqi", last, u, psi, dy, psi)
    y = y + network.last_bias(target.features())
    torch.testing.assert_close(network(x).flatten(1), y[..., 0])


@pytest.mark.parametrize("kind", ["coefficient", "finite-rank", "fno", "deeponet"])
@pytest.mark.parametrize(
    "points",
    [
        (Grid(8), Grid((3, 12))),
        (Grid((5, 6)), Grid((5, 6))),
        (Grid((4, 4, 5)), Grid((3, 4, 4))),
        (Entries((7,)), Entries((9,))),
    ],
)
def test_json_and_safetensors_rebuild_a_network(kind, points):
    source, target = Space(points[0], 2), Space(points[1], 3)
    blueprint, x = Blueprint(kind, source, target, {"width": 4}), noise(6, *source.shape)
    network = blueprint.build(seed=3)
    if hasattr(network, "adapt"):
        network.adapt(x, noise(6, *target.shape))
    stored = safetensors.torch.load(safetensors.torch.save(weights(network)))
    again = Blueprint.restore(json.loads(json.dumps(blueprint.describe()))).load(stored)
    assert again(x).shape == (6, *target.shape)
    torch.testing.assert_close(again(x), network(x))
    assert not torch.allclose(blueprint.build(seed=4)(x), network(x))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("os.system", {}, "unknown expert kind"),
        ("fno", {"widht": 3}, "options are: modes"),
        ("fno", {"width": 0}, "positive whole number"),
        ("coefficient", {"basis": "wavelet"}, "unknown basis"),
    ],
)
def test_bad_blueprints(kind, options, message):
    with pytest.raises(InputError, match=message):
        Blueprint(kind, Space(Grid(8)), Space(Grid(8)), options).build()


@pytest.mark.parametrize("shape", [(2,), (37,), (3, 20), (47, 45), (5, 8, 7), (13, 14, 13)])
@pytest.mark.parametrize("boundary", ["dirichlet", "periodic"])
def test_a_cycle_takes_any_grid_and_joins_its_far_corners(shape, boundary):
    source, target = (Space(Grid(shape, boundary), channels) for channels in (2, 3))
    network = Blueprint("cycle", source, target, {"width": 4}).build().eval()
    x = torch.randn(2, *source.shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y = network(x)
    assert y.shape == (2, *target.shape)
    y[0, 0].flatten()[-1].backward()
    assert x.grad[0, 0].flatten()[0] != 0
    assert not x.grad[1].any()
