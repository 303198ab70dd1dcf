import numpy as np
import pytest
import torch

import distmono as dm
from distmono.backends.numba.mixture import ask
from distmono.networks import Blueprint, Space


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("size", [1, 1e3])
def test_the_kernel_and_the_torch_form_equal_the_module(depth, size):
    source, target = Space(dm.Grid((5, 6)), 2), Space(dm.Grid(9))
    network = Blueprint("coefficient", source, target, {"rank": 7, "depth": depth}).build(0)
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(40, *space.shape, generator=generator) for space in (source, target))
    network.adapt(x, y)
    expected, packed = network(size * x).detach(), network.packed()
    groups = {0: np.arange(1, 40, 2), 1: np.arange(0, 40, 2)}
    assert torch.allclose(packed(size * x), expected, atol=1e-5 * size)
    assert torch.allclose(ask(size * x, groups, lambda leaf: packed), expected, atol=1e-5 * size)
