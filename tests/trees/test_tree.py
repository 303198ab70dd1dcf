import math
import operator
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from distmono import Grid
from distmono.mixture.evidence import beats
from distmono.networks import Entries, Space
from distmono.trees import Tree, grow
from distmono.trees.centres import CentreNetworks
from distmono.trees.pruning import helpful_splits

SPACE = Space(Grid(5, extent=2.0), channels=2)


def noise(count, seed=0):
    return torch.randn(count, *SPACE.shape, generator=torch.Generator().manual_seed(seed))


def algorithm_one(tree, u):
    node = 0
    while children := tree.children[node]:
        gaps = tree.centres[children].view(-1, *SPACE.shape).double() - u
        node = children[int(SPACE.grid.norm(gaps).argmin())]
    return tree.leaves.index(node)


@given(st.integers(1, 40), st.integers(2, 5), st.none() | st.integers(0, 3), st.integers(1, 20))
@example(40, 3, None, 1)
def test_trees_keep_their_limits_and_descend_by_algorithm_one(leaves, valency, height, smallest):
    sample, x = noise(120), noise(20, seed=1)
    tree = grow(SPACE, sample, leaves, valency, height, smallest)
    assert len(tree.leaves) <= leaves
    assert max(map(len, tree.children)) <= valency
    assert height is None or max(tree.depths()) <= height
    assert tree.assign(x).tolist() == [algorithm_one(tree, u) for u in x]
    assert torch.equal(Tree.restore(SPACE, tree.tensors()).assign(x), tree.assign(x))
    assert tree.assign(sample).bincount(minlength=len(tree.leaves)).min() >= smallest


def test_clusters_become_leaves():
    truth = torch.arange(90) % 3
    sample = 20 * noise(3, seed=2)[truth] + noise(90)
    leaf = grow(SPACE, sample, leaves=3, valency=3).assign(sample)
    assert len(set(zip(truth.tolist(), leaf.tolist(), strict=True))) == len(leaf.unique()) == 3


def test_a_tie_goes_to_the_first_child():
    centres = torch.tensor([[0.0], [9], [1], [-1]]).expand(4, SPACE.size)
    assert Tree(SPACE, [[1, 2, 3], [], [], []], centres).assign(0 * noise(1)).tolist() == [1]


@pytest.mark.parametrize("distinct", [1, 3])
def test_duplicates_share_a_leaf(distinct):
    assert len(grow(SPACE, noise(distinct).repeat(30, 1, 1), leaves=8).leaves) == distinct


def test_an_outlier_neither_gets_a_leaf_nor_stops_growth():
    sample = noise(100)
    sample[0] *= 1e3
    counts = grow(SPACE, sample, leaves=2, smallest=10).assign(sample).bincount()
    assert len(counts) == 2
    assert counts.min() >= 10


def test_relu_centres_assign_as_grid_values_do():
    space = Space(Grid(32, "periodic"))
    phases = torch.linspace(0, 6.28, 200)[:, None, None]
    x = 40 + torch.sin(2 * torch.pi * space.grid.points(0).float() + phases)
    tree = grow(space, x, leaves=4, valency=2)
    other = Tree(space, tree.children, CentreNetworks.imitate(space, tree.centres, seed=0))
    assert (other.assign(x) == tree.assign(x)).float().mean() > 0.95
    assert "centres" not in other.tensors()
    assert torch.equal(Tree.restore(space, other.tensors()).assign(x), other.assign(x))


def test_a_tree_needs_only_the_points_weights():
    masses = torch.tensor([1e-6, 1e-6, 1.0], dtype=torch.float64)
    space = Space(SimpleNamespace(shape=(3,), weights=lambda: masses))
    x = 10 * noise(60)[:, :1, :3]
    x[:, 0, 2] = torch.arange(60) % 2
    leaves = grow(space, x, 2).assign(x)
    assert torch.equal(leaves == leaves[0], x[:, 0, 2] == 0)


def test_splits_need_evidence():
    tree = Tree(SPACE, [[1, 2], [3, 4], [], [], []], noise(5).flatten(1))
    luck = torch.tensor([0.0, 1.8]).repeat(5)

    def splits(*errors):
        sizes = (30, 20, 10, 10, 10)
        losses = [e * torch.ones(n) for e, n in zip(errors, sizes, strict=True)]
        return helpful_splits(tree, dict(enumerate(losses)), torch.cat, beats)

    assert splits(1, 0.5, 0.5, 0.6, 0.6) == {0}
    assert splits(1, 2, 1, 0.5, 0.5) == {0, 1}  # a poor middle level does not hide good leaves
    assert splits(1, 1, 1, luck, luck) == set()
    assert splits(1, 1, 1, 0.999, 0.999) == set()


@given(st.dictionaries(st.integers(1, 7), st.integers(0, 20)), st.integers(0, 60))
@example(dict.fromkeys(range(1, 8), 1) | {1: 20, 2: 20}, 30)
def test_pruning_finds_the_cheapest_tree_of_fitted_nodes(costs, at_root):
    tree = Tree(SPACE, [[1, 2], [3, 4, 5], [6, 7], *[[]] * 5], noise(8).flatten(1))
    costs = costs | {0: at_root}

    def cost(splits):
        pruned, kept = tree.pruned(splits)
        fitted = all(node in costs for node in kept)
        return sum(costs[kept[leaf]] for leaf in pruned.leaves) if fitted else math.inf

    cheapest = min(map(cost, [set(), {0}, {0, 1}, {0, 2}, {0, 1, 2}]))
    assert cost(helpful_splits(tree, costs, sum, operator.lt)) == cheapest


@pytest.mark.parametrize("leaves", [7, 64])
def test_the_kernel_and_torch_assign_alike(leaves, monkeypatch):
    x = torch.randn(400, 1, 12, generator=torch.Generator().manual_seed(0))
    tree = grow(Space(Entries((12,))), x, leaves)
    compiled = tree.assign(x)
    monkeypatch.setattr("distmono.backends.numba._FEW_VALUES", 0)
    assert torch.equal(tree.assign(x), compiled)
    assert len(compiled.unique()) == leaves
