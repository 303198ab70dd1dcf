"""The solvers that users would otherwise choose, each with the settings worth trying."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np
import pyamg
import scipy.sparse
import torch
from scipy.sparse.linalg import bicgstab, splu

from distmono.linalg.sparse import same_pattern

PeerSolve = Callable[[scipy.sparse.csr_array, np.ndarray], np.ndarray]

_SYMMETRIC: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 1e-3,
    "options": {"SymmetricMode": True},
}
SMALL_PANELS: dict[str, Any] = _SYMMETRIC | {"panel_size": 4, "relax": 4}
"""SuperLU's fastest options for a plane mesh."""


def settings(peer: str, shape: tuple[int, ...], rtol: float) -> dict[str, PeerSolve]:
    """A peer's settings by name, for unknowns of this shape; none if it is not installed."""
    if peer == "pyamg":
        one_way: dict[str, Any] = {
            "presmoother": ("gauss_seidel", {"sweep": "forward"}),
            "postsmoother": ("gauss_seidel", {"sweep": "backward"}),
        }
        shallow: dict[str, Any] = {"rtol": rtol, "max_coarse": 400, "coarse_solver": "splu"}
        return {
            "defaults": partial(_ruge_stuben, rtol=rtol),
            "coarse LU": partial(_ruge_stuben, **shallow),
            "coarse LU, one-way sweeps": partial(_ruge_stuben, **shallow, **one_way),
            "coarse LU, direct interpolation": partial(
                _ruge_stuben, **shallow, interpolation="direct"
            ),
            "coarse LU, second pass": partial(
                _ruge_stuben, **shallow, CF=("RS", {"second_pass": True})
            ),
            "coarse LU, second pass, one-way sweeps": partial(
                _ruge_stuben, **shallow, **one_way, CF=("RS", {"second_pass": True})
            ),
        }
    if peer == "BiCGSTAB":
        return {"defaults": lambda matrix, f: bicgstab(matrix, f, rtol=rtol)[0]}
    if peer == "CHOLMOD":
        modes = itertools.product(["simplicial", "supernodal"], ["amd", "nesdis"])
        found = importlib.util.find_spec("sksparse")
        return {f"{mode}, {order}": _Cholmod(mode, order) for mode, order in modes if found}
    if peer == "SuperLU":
        return {
            # In 3D the default ordering takes several times as long, which is too long to try.
            **({"defaults": _superlu} if len(shape) < 3 else {}),
            "symmetric": partial(_superlu, **_SYMMETRIC),
            "symmetric, small panels": partial(_superlu, **SMALL_PANELS),
        }
    if peer == "PARDISO":
        found = importlib.util.find_spec("pypardiso")
        return {name: _Pardiso(order) for name, order in _Pardiso.ORDERS.items() if found}
    if importlib.util.find_spec("petsc4py") is None:
        return {}
    return {
        f"{sweeps} {smoother} with {inner}": _PetscMultigrid(shape, rtol, smoother, inner, sweeps)
        for smoother, inner, sweeps in [
            ("chebyshev", "sor", 2),
            ("chebyshev", "jacobi", 2),
            ("richardson", "sor", 1),
            ("richardson", "sor", 2),
        ]
    }


def _ruge_stuben(
    matrix: scipy.sparse.csr_array, f: np.ndarray, rtol: float, **options: Any
) -> np.ndarray:
    return pyamg.ruge_stuben_solver(matrix, **options).solve(f, tol=rtol, accel="cg", maxiter=500)


def _superlu(matrix: scipy.sparse.csr_array, f: np.ndarray, **options: Any) -> np.ndarray:
    return splu(matrix.T, **options).solve(f, "T")  # The transpose is by columns, with no copy.


class _Cholmod:
    """CHOLMOD's Cholesky solve, which repeats the symbolic analysis only for a new pattern.

    If all the matrices share one pattern, it is therefore analysed during tuning.
    """

    def __init__(self, mode: str, order: str) -> None:
        self._options = {"mode": mode, "ordering_method": order}
        self._analysed: tuple[scipy.sparse.csr_array, Any] | None = None

    def __call__(self, matrix: scipy.sparse.csr_array, f: np.ndarray) -> np.ndarray:
        from sksparse.cholmod import analyze

        columns = scipy.sparse.csc_matrix(matrix.T)
        if self._analysed is None or not same_pattern(self._analysed[0], matrix):
            self._analysed = matrix, analyze(columns, **self._options)
        factor = self._analysed[1]
        factor.cholesky_inplace(columns)
        return factor(f)


class _Pardiso:
    """MKL's PARDISO for a definite matrix, which repeats the analysis only for a new pattern.

    pypardiso's own `solve` would analyse every matrix, so the phases are called one by one.
    """

    ORDERS: ClassVar = {"minimum degree": 0, "nested dissection": 2}
    _DEFINITE, _ANALYSE, _FACTORISE_AND_SOLVE = 2, 11, 23

    def __init__(self, order: int) -> None:
        from pypardiso import PyPardisoSolver

        self._solver = PyPardisoSolver(mtype=self._DEFINITE)
        self._solver.libmkl.MKL_Set_Num_Threads(torch.get_num_threads())
        self._solver.set_iparm(1, 1)  # The other options are then as set: zero, so no refinement.
        self._solver.set_iparm(2, order)
        self._analysed: scipy.sparse.csr_array | None = None

    def __call__(self, matrix: scipy.sparse.csr_array, f: np.ndarray) -> np.ndarray:
        is_new = self._analysed is None or not same_pattern(self._analysed, matrix)
        if is_new:
            numbered = np.arange(matrix.nnz), matrix.indices, matrix.indptr
            self._upper = scipy.sparse.triu(scipy.sparse.csr_array(numbered), format="csr")
            self._analysed, self._entries = matrix, self._upper.data
        self._upper.data = matrix.data[self._entries]
        if is_new:
            self._solver.free_memory(everything=True)
            self._run(self._ANALYSE, f)
        return self._run(self._FACTORISE_AND_SOLVE, f)

    def _run(self, phase: int, f: np.ndarray) -> np.ndarray:
        self._solver.set_phase(phase)
        return self._solver._call_pardiso(self._upper, np.ascontiguousarray(f))


class _PetscMultigrid:
    """PETSc's CG, preconditioned by a Galerkin V-cycle.

    The interpolation and the symbolic products are computed only once.
    """

    def __init__(
        self, shape: tuple[int, ...], rtol: float, smoother: str, inner: str, sweeps: int
    ) -> None:
        from petsc4py import PETSc

        self._petsc, self._matrix = PETSc, None
        steps: list[scipy.sparse.csr_array] = []
        while min(shape) > 7:
            steps.insert(0, reduce(scipy.sparse.kron, map(_linear_interpolation, shape)).tocsr())
            shape = tuple(n // 2 for n in shape)
        prefix = f"{smoother}{inner}{sweeps}_"
        options = PETSc.Options(prefix)
        options["pc_mg_galerkin"] = "both"
        options["mg_levels_ksp_type"], options["mg_levels_pc_type"] = smoother, inner
        options["mg_levels_ksp_max_it"] = sweeps
        self._krylov = krylov = PETSc.KSP().create(PETSc.COMM_SELF)
        krylov.setOptionsPrefix(prefix)
        krylov.setType("cg")
        krylov.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
        krylov.setTolerances(rtol=rtol, max_it=500)
        krylov.pc.setType("mg")
        krylov.pc.setMGLevels(len(steps) + 1)
        for level, step in enumerate(steps, 1):
            krylov.pc.setMGInterpolation(level, self._copy(step))
        krylov.setFromOptions()

    def __call__(self, matrix: scipy.sparse.csr_array, f: np.ndarray) -> np.ndarray:
        if self._matrix is None:
            self._matrix = self._copy(matrix)
        else:
            self._matrix.setValuesCSR(matrix.indptr, matrix.indices, matrix.data)
            self._matrix.assemble()
        self._krylov.setOperators(self._matrix)
        u, vector = np.zeros_like(f), self._petsc.Vec
        self._krylov.solve(vector().createWithArray(f), vector().createWithArray(u))
        return u

    def _copy(self, matrix: scipy.sparse.csr_array) -> Any:
        parts = (matrix.indptr.astype("i4"), matrix.indices.astype("i4"), matrix.data)
        return self._petsc.Mat().createAIJ(matrix.shape, csr=parts, comm=self._petsc.COMM_SELF)


def _linear_interpolation(n: int) -> scipy.sparse.csr_array:
    hats = scipy.sparse.diags_array([0.5, 1.0, 0.5], offsets=[-1, 0, 1], shape=(n, n))
    return hats.tocsc()[:, 1::2].tocsr()
