"""Finite-element families of the kind that users bring, assembled by scikit-fem."""

from typing import Any

import numpy as np

from distmono.problems.family import Family

_EXAMPLES = 16384


def sectors(count: int, refinements: int = 5) -> Family:
    """Heat in a disc whose sectors conduct from 1 to 10. Quadratic triangles, 8,065 unknowns."""
    stiffness, _, f = _disc(count, refinements)
    return Family(stiffness, f, ranges=[(1, 10)] * count)


def sweep(refinements: int = 5) -> Family:
    """A frequency sweep of a damped circular membrane, with one half 1 to 2 times as stiff.

    The frequencies pass through its resonances.
    """
    stiffness, mass, f = _disc(2, refinements)
    frequency, modulus = np.random.default_rng(0).uniform([1, 1], [12, 2], (_EXAMPLES, 2)).T
    inertia = -(frequency**2) + 0.5j * frequency
    return Family([*stiffness, mass], f, weights=np.c_[np.ones(_EXAMPLES), modulus, inertia])


def elasticity(cells: tuple[int, int, int] = (48, 14, 13)) -> Family:
    """A clamped beam of three segments with moduli from 1 to 10. Hexahedra, 30,240 unknowns."""
    import skfem
    from skfem.models.elasticity import lame_parameters, linear_elasticity

    lines = (np.linspace(0, side, n + 1) for side, n in zip((3, 1, 1), cells, strict=True))
    mesh, element = skfem.MeshHex.init_tensor(*lines), skfem.ElementVector(skfem.ElementHex1())
    basis, form = (
        skfem.Basis(mesh, element, intorder=3),
        linear_elasticity(*lame_parameters(1, 0.3)),
    )
    free = basis.complement_dofs(basis.get_dofs(lambda x: x[0] == 0))
    parts = [basis.with_elements(lambda x, k=k: x[0] // 1 == k) for k in range(3)]
    weight = skfem.LinearForm(lambda v, _: -v[2]).assemble(basis)
    terms = [form.assemble(part)[free][:, free] for part in parts]
    return Family(terms, weight[free], ranges=[(1, 10)] * 3)


def _disc(count: int, refinements: int) -> tuple[list[Any], Any, np.ndarray]:
    import skfem
    from skfem.models.poisson import laplace, mass, unit_load

    basis = skfem.Basis(skfem.MeshTri.init_circle(refinements), skfem.ElementTriP2())
    free = basis.complement_dofs(basis.get_dofs())
    x, y = basis.mesh.p[:, basis.mesh.t].mean(1)
    sector = (np.arctan2(y, x) / (2 * np.pi) % 1 * count).astype(int)
    parts = [basis.with_elements(np.flatnonzero(sector == k)) for k in range(count)]
    terms = [laplace.assemble(part)[free][:, free] for part in parts]
    return terms, mass.assemble(basis)[free][:, free], unit_load.assemble(basis)[free]
