"""Correctors, routers, Krylov acceleration and `solve`."""

from distmono.solvers.method import Method
from distmono.solvers.state import Choice, Correct, Corrector, Router, State
from distmono.solvers.system import GridSystem, System

__all__ = ["Choice", "Correct", "Corrector", "GridSystem", "Method", "Router", "State", "System"]
