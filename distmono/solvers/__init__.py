"""Correctors, routers, Krylov acceleration and `solve`."""

from distmono.solvers.method import Method
from distmono.solvers.solution import Solution
from distmono.solvers.solver import Solver
from distmono.solvers.solving import solve
from distmono.solvers.state import Choice, Correct, Corrector, Router, State
from distmono.solvers.system import System
