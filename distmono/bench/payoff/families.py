"""Finite-element families of the kind that users bring: from scikit-fem, and from files."""

from typing import Any

import numpy as np
import scipy.sparse

from distmono.problems.family import Family

_EXAMPLES = 16384


def sectors(count: int, refinements: int = 5) -> Family:
    """Heat in a disc whose sectors conduct from 1 to 10. Quadratic triangles, 8,065 unknowns.

    The outputs are the integral of the temperature, and its value at the centre.
    """
    stiffness, _, f = _disc(count, refinements)
    return Family(stiffness, f, ranges=[(1, 10)] * count, outputs=np.vstack([f, np.eye(1, len(f))]))


def sweep(refinements: int = 5) -> Family:
    """A frequency sweep of a damped circular membrane, with one half 1 to 2 times as stiff.

    The frequencies pass through its resonances.
    """
    stiffness, mass, f = _disc(2, refinements)
    frequency, modulus = np.random.default_rng(0).uniform([1, 1], [12, 2], (_EXAMPLES, 2)).T
    weights = np.c_[np.ones(_EXAMPLES), modulus, -(frequency**2) + 0.5j * frequency]
    return Family([*stiffness, mass], f, weights=weights, outputs=f[None])


def stokes(cells: int = 16) -> Family:
    """Stokes flow in an open channel of three layers, whose viscosities are from 1 to 10.

    Taylor-Hood triangles, 4,591 unknowns. The output is the power of the force that drives it.
    """
    import skfem
    from skfem.models.general import divergence
    from skfem.models.poisson import vector_laplace

    mesh = skfem.MeshTri.init_tensor(np.linspace(0, 2, 2 * cells + 1), np.linspace(0, 1, cells + 1))
    velocity = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()))
    pressure = velocity.with_element(skfem.ElementTriP1())
    free = velocity.complement_dofs(velocity.get_dofs(lambda x: (x[1] == 0) | (x[1] == 1)))
    layers = [velocity.with_elements(lambda x, k=k: 3 * x[1] // 1 == k) for k in range(3)]
    viscous = [vector_laplace.assemble(layer)[free][:, free] for layer in layers]
    b = -divergence.assemble(velocity, pressure)[:, free]
    nothing = scipy.sparse.csr_array((pressure.N, pressure.N))
    terms = [scipy.sparse.block_diag([term, nothing], "csr") for term in viscous]
    terms.append(scipy.sparse.block_array([[None, b.T], [b, None]], format="csr"))
    force = skfem.LinearForm(lambda v, w: (w.x[0] < 1) * w.x[1] * v[0]).assemble(velocity)
    f = np.r_[force[free], np.zeros(pressure.N)]
    return Family(terms, f, ranges=[(1, 10)] * 3 + [(1, 1)], outputs=f[None])


def thruster(file: str) -> Family:
    """The MOR Wiki's Thermal Model, with three film coefficients. 4,257 unknowns, 7 outputs."""
    films = {"top": (1, 1e4), "bottom": (1, 1e4), "side": (1, 1e4)}
    return _stored(file, {"conduction": (1, 1), **films})


def anemometer(file: str) -> Family:
    """The MOR Wiki's Anemometer, with the fluid's conductivity and speed. 29,008 unknowns."""
    return _stored(file, {"solid": (1, 1), "fluid": (1, 2), "convection": (0, 2)})


def _stored(file: str, ranges: dict[str, tuple[float, float]]) -> Family:
    terms = [f"{file}:{name}" for name in ranges]
    return Family(terms, f"{file}:load", ranges=list(ranges.values()), outputs=f"{file}:outputs")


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
