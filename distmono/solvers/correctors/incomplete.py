"""Incomplete factors, which precondition matrices that are far from symmetric."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from distmono.backends import FusedSolve, Host
from distmono.solvers.correctors.on_host import Inverse, OnHost
from distmono.solvers.method import Fused
from distmono.solvers.system import System


@dataclass(frozen=True)
class IncompleteLU(OnHost):
    """ILU(0): LU factors with no fill. They are nearly exact where transport dominates."""

    def invert(self, matrix: scipy.sparse.csr_array) -> Inverse:
        factors = Host.incomplete_factors(matrix.indptr, matrix.indices, matrix.data)
        return lambda columns: np.column_stack(
            [Host.incomplete_solve(factors, f) for f in columns.T]
        )


def _kernel(system: System) -> FusedSolve | None:
    return Host.bicgstab if system.f.is_cpu and system.matrix.shares_pattern else None


ILU = Fused([IncompleteLU()], update="gmres", max_steps=1000, name="ilu", kernel=_kernel)
"""The ILU(0)-preconditioned method: BiCGSTAB as one kernel, or else GMRES step by step."""
