"""Routers that need no training. A choice is a corrector's index in the method's ensemble."""

from distmono.solvers.routers.lookahead import Energy, Oracle, costs, error
from distmono.solvers.routers.schedules import Constant, Hints, Once
