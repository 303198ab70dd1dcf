"""Modelled costs of a leaf's guess and correctors, in ns a sample as in `solvers.offers`."""

from distmono.linalg import Affine, Matrix
from distmono.solvers import gpu_costs
from distmono.solvers.correctors.shared_factors import LANES

USUAL_BATCH = 1024
"""The batch size that training assumes when it chooses leaves and ranks by their cost."""


def verification(matrix: Matrix) -> float:
    """The cost of computing one residual norm, with the bookkeeping around it."""
    stored = len(matrix.terms.segments.values) if isinstance(matrix, Affine) else 40 * matrix.size
    cost = _slowness(matrix) * (4 * matrix.size + 0.1 * stored)
    if gpu_costs.applies(matrix):  # There it is several passes in torch.
        return gpu_costs.streaming(20 * cost, gpu_costs.STEP_LAUNCHES, USUAL_BATCH)
    return cost


def projection(matrix: Matrix, terms: int, rank: int, samples: float) -> float:
    """The cost of one Galerkin solve in a basis of `rank` vectors, with `terms` matrix terms.

    The cost of reading the basis from memory is shared by `samples` systems.
    """
    n, slow = matrix.size, _slowness(matrix)
    if gpu_costs.applies(matrix):
        # Batched factors of small matrices reach a few hundredths of the rate of a large product.
        dense = gpu_costs.products(matrix, n * rank + terms * rank**2 + 10 * rank**3)
        return dense + gpu_costs.streaming(0.1 * n * matrix.dtype.itemsize, 20, samples)
    lanes = max(1, LANES / samples)
    reading = (5e5 + 0.1 * n * rank * matrix.dtype.itemsize) / min(samples, 64)
    return reading + slow * (0.06 * n * rank + lanes * (0.012 * rank**3 + 0.05 * terms * rank**2))


def _slowness(matrix: Matrix) -> float:
    return 3.5 if matrix.dtype.is_complex else 1.0
