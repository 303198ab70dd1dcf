"""Solve one PDE thousands of times.

The names in `__all__` are the public interface. Each is imported on first use, so that
`import distmono` costs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distmono.client import Client
    from distmono.errors import ConvergenceWarning, InputError
    from distmono.grid import Grid
    from distmono.learned import NeuralCorrector
    from distmono.model import Model, load
    from distmono.networks import register_expert
    from distmono.pipeline.coarse import fit_coarse
    from distmono.pipeline.hybrid import fit_solver
    from distmono.pipeline.mixture import fit, retrain
    from distmono.problems import Burgers, Corrosion, Darcy, Helmholtz, Poisson, ScreenedPoisson
    from distmono.solvers import Method, Solution, Solver, System, solve
    from distmono.solvers.algebraic import AlgebraicMultigrid
    from distmono.solvers.direct import Direct
    from distmono.solvers.multigrid import Multigrid
    from distmono.solvers.routers import Constant, Energy, Hints, Once, Oracle
    from distmono.solvers.smoothers import SOR, GaussSeidel, Jacobi
    from distmono.solvers.transform import Transform
    from distmono.solvers.two_grid import TwoGrid

_HOMES = {
    "client": ["Client"],
    "errors": ["ConvergenceWarning", "InputError"],
    "grid": ["Grid"],
    "learned": ["NeuralCorrector"],
    "model": ["Model", "load"],
    "networks": ["register_expert"],
    "pipeline.coarse": ["fit_coarse"],
    "pipeline.hybrid": ["fit_solver"],
    "pipeline.mixture": ["fit", "retrain"],
    "problems": ["Burgers", "Corrosion", "Darcy", "Helmholtz", "Poisson", "ScreenedPoisson"],
    "solvers": ["Method", "Solution", "Solver", "System", "solve"],
    "solvers.algebraic": ["AlgebraicMultigrid"],
    "solvers.direct": ["Direct"],
    "solvers.multigrid": ["Multigrid"],
    "solvers.routers": ["Constant", "Energy", "Hints", "Once", "Oracle"],
    "solvers.smoothers": ["SOR", "GaussSeidel", "Jacobi"],
    "solvers.transform": ["Transform"],
    "solvers.two_grid": ["TwoGrid"],
}

__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
