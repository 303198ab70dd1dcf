"""The built-in methods, and the order in which `solve` tries them on a matrix."""

import dataclasses

from distmono.core.errors import InputError
from distmono.solvers.correctors.algebraic import AlgebraicMultigrid
from distmono.solvers.correctors.direct import Direct, LeastSquares
from distmono.solvers.correctors.multigrid import MultigridCG
from distmono.solvers.correctors.transform import MOST_COUPLED_MODES, Transform, resonant_modes
from distmono.solvers.method import Method
from distmono.solvers.system import System

TRANSFORM = Method([Transform()], max_steps=150, name="transform")
AMG = Method([AlgebraicMultigrid()], max_steps=100, name="amg")
# One step solves; any more refine, or mend the factors of a singular matrix.
DIRECT = Method([Direct()], update="plain", max_steps=4, name="direct")
LEAST_SQUARES = Method([LeastSquares()], update="plain", max_steps=1, name="least-squares")

_MANY = 16  # right-hand sides, from which one factorisation is cheap for each


def named(name: str, system: System) -> Method:
    """A method asked for by name. With no fallback to hand over to, it may take longer."""
    if name == "multigrid":
        return MultigridCG(system, max_steps=1000)
    methods = {
        "transform": dataclasses.replace(TRANSFORM, max_steps=1000),
        "amg": dataclasses.replace(AMG, max_steps=1000),
        "direct": DIRECT,
    }
    if name not in methods:
        raise InputError(
            f"unknown method {name!r}; use auto, learned, multigrid, {', '.join(methods)}"
        )
    return methods[name]


def chain(system: System) -> list[Method]:
    """The method likeliest to be fastest, and then those that take over what it leaves."""
    matrix = system.matrix
    many = matrix.samples == 1 and len(system) >= _MANY
    if matrix.grid is None:
        small = matrix.size <= (200_000 if many else 20_000)
        return [DIRECT, LEAST_SQUARES] if small else [AMG, DIRECT, LEAST_SQUARES]

    axes = len(matrix.shape)
    # Beyond these sizes the factors of one matrix take minutes and gigabytes.
    direct = [DIRECT] if axes == 1 or matrix.size <= (4_000_000 if axes == 2 else 150_000) else []
    if not matrix.definite:
        # With few unknowns for each resonant mode, the sparse factors are the cheaper ones.
        few = 40 if matrix.dtype.is_complex else 10
        crowded = resonant_modes(system) > min(MOST_COUPLED_MODES, matrix.size / few)
        uneven = not _has_constant_coefficients(system)
        awkward = max(matrix.shape) > 1500 or (uneven and (many or crowded))
        return direct if axes == 1 or (axes == 2 and awkward and direct) else [TRANSFORM, *direct]
    # Many small islands at high contrast defeat any geometric coarse grid.
    if axes < 3 and matrix.size <= 500_000:
        methods = [MultigridCG(system, max_steps=60), *direct]
    else:
        methods = [
            MultigridCG(system, max_steps=200),
            dataclasses.replace(AMG, max_steps=500),
            *direct,
        ]
    if axes > 1 and sum(matrix.shape) <= 800 and _has_constant_coefficients(system):
        methods.insert(0, dataclasses.replace(TRANSFORM, max_steps=10))
    return methods


def _has_constant_coefficients(system: System) -> bool:
    fields = [field for name, field in system.fields.items() if name != "f"]
    # The first sample usually settles it, and saves a pass over the batch.
    parts = (part.flatten(1) for field in fields for part in (field[:1], field))
    return all(bool((part == part[:, :1]).all()) for part in parts)
