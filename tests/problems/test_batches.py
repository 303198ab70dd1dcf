"""A sample's answer depends on that sample alone, whatever else its batch holds."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm

SHAPE = (7, 6)
GRIDS = [
    dm.Grid(SHAPE),
    dm.Grid(SHAPE, ["dirichlet", "neumann"], placement="centres"),
    dm.Grid(SHAPE, "periodic"),
]
VALUES = (3, 12)
DARCY = dm.Darcy(GRIDS[0], values=VALUES)
MASK = np.random.default_rng(0).random(SHAPE) < 0.7

# Each kind of field sends a batch of nothing else down a path of its own.
KINDS = {
    "varied": lambda rng: rng.uniform(1, 3, SHAPE),
    "uniform": lambda rng: np.full(SHAPE, 2.0),
    "ones": lambda rng: np.ones(SHAPE),
    "mask": lambda rng: 1.0 * (rng.random(SHAPE) < 0.8),
    "image": lambda rng: 255.0 * (rng.random(SHAPE) < 0.8),
    "holed": lambda rng: rng.uniform(1, 3, SHAPE) * (rng.random(SHAPE) < 0.8),
    "zero": lambda rng: np.zeros(SHAPE),
    "tiny": lambda rng: 1e-9 * rng.uniform(1, 3, SHAPE),
}
EQUATIONS = {
    "poisson": lambda grid, x, **data: dm.Poisson(grid).system(**data),
    "screened": lambda grid, x, **data: dm.ScreenedPoisson(grid).system(x, **data),
    "darcy": lambda grid, x, **data: dm.Darcy(grid, mean="harmonic").system(x, **data),
    "masks": lambda grid, x, **data: dm.Darcy(grid, values=VALUES).system(x, **data),
    "by axis": lambda grid, x, **data: dm.Darcy(grid, VALUES).system({"x": x, "y": 1}, **data),
    "helmholtz": lambda grid, x, **data: dm.Helmholtz(grid).system(np.round(x), **data),
    "transport": lambda grid, x, **data: dm.Transport(grid).system(x, 1.0, 1.0, **data),
}


def outcome(equation, grid, x, **data):
    try:
        return dm.solve(EQUATIONS[equation](grid, x, **data), rtol=1e-11)
    except dm.InputError:
        return None


@pytest.mark.filterwarnings("ignore::distmono.ConvergenceWarning")
@pytest.mark.parametrize("equation", EQUATIONS)
def test_a_sample_is_solved_alike_alone_and_among_others(equation):
    compared = []

    @settings(max_examples=12)
    @given(
        st.sampled_from(GRIDS),
        st.lists(st.sampled_from(list(KINDS)), min_size=2, max_size=4, unique=True),
        st.booleans(),
        st.integers(0, 99),
    )
    def check(grid, kinds, holds, seed):
        rng, count = np.random.default_rng(seed), len(kinds)
        f = rng.normal(size=(count, *SHAPE))
        f = (f - f.mean((1, 2), keepdims=True)) * 10.0 ** rng.integers(-6, 6, (count, 1, 1))
        fields = {"x": np.array([KINDS[kind](rng) for kind in kinds]), "f": f}
        if holds:
            fields["fixed"] = np.full(f.shape, np.nan)
            fields["fixed"][0, 3, 2] = 1
        together = outcome(equation, grid, **fields)
        alone = [
            outcome(equation, grid, **{name: field[[i]] for name, field in fields.items()})
            for i in range(count)
        ]
        assert (together is None) == any(one is None for one in alone)
        for i, one in enumerate(alone if together is not None else []):
            assert together.status[i] == one.status[0]
            if one.converged[0]:
                np.testing.assert_allclose(together.u[i], one.u[0], atol=1e-7 * abs(one.u).max())
                compared.append(i)

    check()
    assert len(compared) > 10


def test_burgers_refines_each_sample_by_itself():
    burgers = dm.problems.Burgers(dm.Grid(32, "periodic"))
    x = burgers.propose(3, 0)["x"] * torch.tensor([[0.01], [1.0], [4.0]])
    alone = torch.cat([burgers.reference(one[None]) for one in x])
    np.testing.assert_allclose(burgers.reference(x), alone, rtol=0, atol=1e-13)


def test_corrosion_refines_each_sample_by_itself():
    corrosion = dm.problems.Corrosion(dm.Grid(8, "periodic"), noise=0)
    np.testing.assert_allclose(
        corrosion.sample(40, 0)["x"][:2], corrosion.sample(2, 0)["x"], rtol=1e-13
    )


@pytest.mark.parametrize("kind", ["u1", "u2", "i4", "f4"])
@pytest.mark.parametrize("convert", [np.asarray, lambda x: torch.tensor(x.astype(float))])
def test_each_sample_is_a_mask_or_a_field(kind, convert):
    a = np.array([MASK, 255 * MASK, np.where(MASK, 3, 12), 0 * MASK]).astype(kind)
    wanted = np.where([MASK, MASK, ~MASK, 0 * MASK], 12, 3)
    np.testing.assert_array_equal(DARCY.system(convert(a), 1).fields["a"], wanted)


@pytest.mark.parametrize("a", [1, 1.0, 255, np.ones((2, 1, 1)), torch.tensor(1)])
def test_a_number_is_never_a_mask(a):
    assert (DARCY.system(a, 1).fields["a"] == float(np.ravel(a)[0])).all()


def test_labels_of_phases_are_refused_and_both_remedies_work():
    labels = 1 + MASK
    with pytest.raises(dm.InputError, match="a == 2"):
        DARCY.system(labels, 1)
    np.testing.assert_array_equal(DARCY.system(labels == 2, 1).fields["a"][0], 3 + 9 * MASK)
    np.testing.assert_array_equal(DARCY.system(labels.astype(float), 1).fields["a"][0], labels)


def test_a_field_beside_a_mask_keeps_its_gradient():
    a = torch.tensor(np.array([MASK, 2.0 + MASK]), requires_grad=True)
    (together,) = torch.autograd.grad(dm.solve(DARCY.system(a, 1)).u.sum(), a)
    (alone,) = torch.autograd.grad(dm.solve(DARCY.system(a[1], 1)).u.sum(), a)
    assert alone[1].any()
    np.testing.assert_allclose(together, alone, atol=1e-10)
