"""Nonlinear finite-element problems of the kind that users bring, assembled by scikit-fem."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distmono.problems.nonlinear import Nonlinear

Values = Mapping[str, float]


def heat(fineness: float = 1.0) -> Nonlinear:
    """`-div(k (1 + a u^2) grad u) + b u^4 = f` in a disc. Quadratic triangles, 8,065 unknowns.

    `k` differs in one half, and the source `f` moves along a diameter.
    """
    import skfem
    from skfem.helpers import dot, grad

    refinements = max(1, 5 + round(np.log2(fineness)))
    basis = skfem.Basis(skfem.MeshTri.init_circle(refinements), skfem.ElementTriP2())

    def conductivity(w: Any) -> np.ndarray:
        return np.where(w.x[0] > 0, w.k, 1)

    @skfem.LinearForm
    def residual(v: Any, w: Any) -> Any:
        source = 200 * np.exp(-8 * ((w.x[0] - w.place) ** 2 + w.x[1] ** 2))
        flux = conductivity(w) * (1 + w.a * w.u**2) * grad(w.u)
        return dot(flux, grad(v)) + (w.b * w.u**4 - source) * v

    @skfem.BilinearForm
    def jacobian(du: Any, v: Any, w: Any) -> Any:
        flux = (1 + w.a * w.u**2) * grad(du) + 2 * w.a * w.u * du * grad(w.u)
        return conductivity(w) * dot(flux, grad(v)) + 4 * w.b * w.u**3 * du * v

    ranges = {"k": (1, 5), "a": (0, 2), "b": (0, 1), "place": (-0.5, 0.5)}
    held = basis.get_dofs().all()
    return _problem(basis, ["u"], residual, jacobian, held, lambda p: basis.zeros(), ranges)


def cavity(fineness: float = 1.0) -> Nonlinear:
    """Steady Navier-Stokes flow under a lid of varying profile. Taylor-Hood, 5,042 unknowns."""
    import skfem
    from skfem.helpers import ddot, div, dot, grad, mul

    line = np.linspace(0, 1, 1 + max(4, round(24 * fineness)))
    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    basis = skfem.Basis(skfem.MeshTri.init_tensor(line, line), element)
    lid = basis.get_dofs(lambda x: np.isclose(x[1], 1)).all("u^1^1")

    @skfem.LinearForm
    def residual(v: Any, q: Any, w: Any) -> Any:
        stokes = ddot(grad(w.u), grad(v)) / w.reynolds - w.pressure * div(v) - q * div(w.u)
        return stokes + dot(mul(grad(w.u), w.u), v)

    @skfem.BilinearForm
    def jacobian(du: Any, dp: Any, v: Any, q: Any, w: Any) -> Any:
        stokes = ddot(grad(du), grad(v)) / w.reynolds - dp * div(v) - q * div(du)
        return stokes + dot(mul(grad(du), w.u) + mul(grad(w.u), du), v)

    def boundary(p: Values) -> np.ndarray:
        u, angle = basis.zeros(), np.pi * basis.doflocs[0, lid]
        profile = 1 + p["skew"] * np.cos(angle) + p["dip"] * np.cos(2 * angle)
        u[lid] = np.sin(angle) ** 2 * profile
        return u

    ranges = {"reynolds": (100, 700), "skew": (-0.5, 0.5), "dip": (-0.5, 0.5)}
    one_pressure = basis.split_indices()[1][0]
    held = np.append(basis.get_dofs().all(["u^1^1", "u^2^1"]), one_pressure)
    return _problem(basis, ["u", "pressure"], residual, jacobian, held, boundary, ranges)


def solid(fineness: float = 1.0) -> Nonlinear:
    """A clamped neo-Hookean beam that its weight bends far. Trilinear hexahedra, 3,528 unknowns.

    The parameters are the stiffness of its outer half, Poisson's ratio, and two components of the
    weight. The tip moves by 15 to 70% of the beam's length.
    """
    import skfem
    from skfem.helpers import ddot, det, grad, identity, inv, transpose

    across = max(2, round(6 * fineness))
    lines = (np.linspace(0, side, 1 + side * across) for side in (4, 1, 1))
    element = skfem.ElementVector(skfem.ElementHex1())
    basis = skfem.Basis(skfem.MeshHex.init_tensor(*lines), element, intorder=3)

    def state(p: Values, u: Any) -> dict[str, Any]:
        """What the forms need at the quadrature points, computed once for all test functions."""
        deformation = identity(grad(u)) + grad(u)
        shear = np.where(basis.global_coordinates()[0] > 2, p["stiffness"], 1)
        lame = 2 * shear * p["poisson"] / (1 - 2 * p["poisson"])
        inverse = transpose(inv(deformation))
        pressure = lame * np.log(det(deformation)) - shear
        stress = shear * deformation + pressure * inverse
        moduli = {"shear": shear, "lame": lame}
        return moduli | {"inverse": inverse, "pressure": pressure, "stress": stress}

    @skfem.LinearForm
    def residual(v: Any, w: Any) -> Any:
        return ddot(w.stress, grad(v)) - w.sideways * v[1] + w.weight * v[2]

    @skfem.BilinearForm
    def jacobian(du: Any, v: Any, w: Any) -> Any:
        turned = np.einsum("ik...,jk...->ij...", w.inverse, grad(du))
        twist = np.einsum("ij...,jk...,ik...->...", turned, w.inverse, grad(v))
        volume = ddot(w.inverse, grad(du)) * ddot(w.inverse, grad(v))
        return w.shear * ddot(grad(du), grad(v)) + w.lame * volume - w.pressure * twist

    ranges = {"stiffness": (0.3, 3), "poisson": (0.2, 0.4), "weight": (0.005, 0.02)}
    ranges["sideways"] = (-0.01, 0.01)
    held = basis.get_dofs(lambda x: x[0] == 0).all()
    return _problem(basis, ["u"], residual, jacobian, held, lambda p: basis.zeros(), ranges, state)


def _problem(
    basis: Any,
    fields: list[str],
    residual: Any,
    jacobian: Any,
    held: np.ndarray,
    boundary: Callable[[Values], np.ndarray],
    ranges: Mapping[str, tuple[float, float]],
    state: Callable[..., dict[str, Any]] = lambda p, *fields: {},
) -> Nonlinear:
    """The problem of two forms, whose unknowns are those that the `boundary` does not hold."""
    free = basis.complement_dofs(held)

    def assembled(form: Any, u: np.ndarray, p: Values) -> Any:
        whole = boundary(p)
        whole[free] = u
        values = basis.interpolate(whole)
        values = values if len(fields) > 1 else [values]
        named = dict(zip(fields, values, strict=True))
        return form.assemble(basis, **named, **p, **state(p, *values))

    return Nonlinear(
        lambda u, p: assembled(residual, u, p)[free],
        lambda u, p: assembled(jacobian, u, p)[free][:, free],
        np.zeros(len(free)),
        ranges,
    )
