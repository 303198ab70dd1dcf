"""Look up classical correctors by the names that settings and model folders store."""

from distmono.core.errors import InputError
from distmono.solvers import Corrector
from distmono.solvers.correctors.multigrid import Multigrid
from distmono.solvers.correctors.smoothers import SOR, GaussSeidel, Jacobi
from distmono.solvers.correctors.two_grid import TwoGrid

_WEIGHTED: dict[str, type[Jacobi | SOR]] = {"jacobi": Jacobi, "sor": SOR}
_FIXED: dict[str, Corrector] = {
    "gauss-seidel": GaussSeidel(),
    "two-grid": TwoGrid(),
    "v-cycle": Multigrid(cycle="V"),
    "w-cycle": Multigrid(cycle="W"),
}


def classical(name: str) -> Corrector:
    """The corrector of a name such as "gauss-seidel", "jacobi" or, with a weight, "jacobi:0.8"."""
    if name in _FIXED:
        return _FIXED[name]
    kind, colon, weight = name.partition(":")
    if kind in _WEIGHTED and not colon:
        return _WEIGHTED[kind]()
    if kind in _WEIGHTED and weight.replace(".", "", 1).isdecimal():
        return _WEIGHTED[kind](float(weight))
    names = ", ".join([*(f"{kind}[:WEIGHT]" for kind in _WEIGHTED), *_FIXED])
    raise InputError(f"unknown classical corrector {name!r}; use {names}")
