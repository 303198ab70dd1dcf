import numpy as np
import pytest
import torch

import distmono as dm
from distmono.backends.numba.mixture import forward
from distmono.networks import Blueprint, Space
from distmono.networks.packed import PackedNetwork


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("size", [1, 1e3])
def test_the_kernel_and_the_torch_form_equal_the_module(depth, size):
    source, target = Space(dm.Grid((5, 6)), 2), Space(dm.Grid(9))
    network = Blueprint("coefficient", source, target, {"rank": 7, "depth": depth}).build(0)
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(40, *space.shape, generator=generator) for space in (source, target))
    network.adapt(x, y)
    expected, packed = network(size * x).detach(), PackedNetwork(network)
    filled, rows = np.zeros((40, 9), np.float32), np.array([30, 2, 11])
    forward(filled, (size * x).flatten(1).numpy(), rows, packed.values, packed.widths)
    assert torch.allclose(packed(size * x), expected, atol=1e-5 * size)
    np.testing.assert_allclose(filled[rows], expected[rows, 0], atol=1e-5 * size)
    assert np.count_nonzero(filled.any(1)) == 3
