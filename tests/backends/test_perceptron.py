import numpy as np
import pytest
import torch

import distmono as dm
from distmono.backends.numba import perceptrons
from distmono.backends.numba.perceptrons import ask
from distmono.backends.torch import mixture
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


def test_small_groups_run_as_stacks_and_keep_their_order(monkeypatch):
    space, stacks, ask_stack = Space(dm.Grid(9)), [], mixture._ask_stack
    x = torch.randn(400, 1, 9, generator=torch.Generator().manual_seed(0))
    networks = [Blueprint("coefficient", space, space).build(seed) for seed in range(4)]
    for network in networks:
        network.adapt(x, x)
    groups = dict(enumerate(np.split(np.random.default_rng(0).permutation(400), [3, 50, 380])))
    monkeypatch.setattr(mixture, "_ask_stack", lambda g: stacks.append(len(g)) or ask_stack(g))
    y = mixture.ask_experts(x, groups, lambda leaf: networks[leaf].packed())
    assert stacks == [2, 1]
    for leaf, rows in groups.items():
        assert torch.allclose(y[rows], networks[leaf](x[rows]), atol=1e-5)


@pytest.mark.parametrize(("width", "points"), [(3, 2), (16, 16), (37, 50)])
def test_one_kernel_call_answers_for_many_leaves(width, points, monkeypatch):
    space, calls, forward = Space(dm.Grid(points)), [], perceptrons.forward
    x = torch.randn(300, 1, points, generator=torch.Generator().manual_seed(0))
    networks = [
        Blueprint("coefficient", space, space, {"width": width}).build(n) for n in range(40)
    ]
    for network in networks:
        network.adapt(x[:20], x[:20])
    leaf = np.random.default_rng(0).integers(40, size=300)
    groups = {number: (leaf == number).nonzero()[0] for number in np.unique(leaf)}
    monkeypatch.setattr(perceptrons, "forward", lambda *given: calls.append(forward(*given)))
    y = ask(x, groups, lambda number: networks[number].packed())
    assert len(calls) == 2
    for number, rows in groups.items():
        assert torch.allclose(y[rows], networks[number](x[rows]), atol=1e-5)
    # Inputs that share a tile do not affect each other, even by round-off.
    x[1:] *= 1e30
    assert torch.equal(ask(x, groups, lambda number: networks[number].packed())[0], y[0])
