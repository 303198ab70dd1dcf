"""The costs of a leaf's guess and of its check, in nanoseconds a sample, by `solvers.costs`."""

from distmono.linalg import Affine, Matrix
from distmono.solvers import gpu_costs
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.costs import COSTS, Costs, Gpu, arithmetic
from distmono.solvers.projection.reduced_model import ReducedModel

USUAL_BATCH = 1024
"""The batch size that training assumes when it chooses leaves and ranks by their cost."""

_USUAL_BLOCK = 64  # samples, which share one read of the basis


def verification(matrix: Matrix, *, costs: Costs = COSTS) -> float:
    """The cost of computing one residual norm, with the bookkeeping around it."""
    if isinstance(matrix, Affine):
        product = costs.check_entry * len(matrix.terms.segments.values)
    else:
        product = costs.check_stencil * matrix.size
    cost = arithmetic(matrix.dtype) * (costs.check_unknown * matrix.size + product)
    if gpu_costs.applies(matrix):
        return gpu_costs.streaming(Gpu.CHECK_PASSES * cost, Gpu.STEP_LAUNCHES, USUAL_BATCH)
    return cost


def triangles(matrix: Affine, rank: int, costs: Costs = COSTS) -> float:
    """The cost of the two QR factorisations that give a basis's residuals without the mesh."""
    columns = rank * len(matrix.terms)
    return arithmetic(matrix.dtype) * costs.basis_expansion * 2 * matrix.size * columns**2


def projection(
    matrix: Matrix, terms: int, rank: int, samples: float, *, costs: Costs = COSTS
) -> float:
    """The cost of one Galerkin solve in a basis of `rank` vectors, with `terms` matrix terms.

    The cost of reading the basis from memory is shared by `samples` systems.
    """
    n = matrix.size
    if gpu_costs.applies(matrix):
        operations = n * rank + terms * rank**2 + Gpu.SMALL_FACTORS * rank**3
        launches = gpu_costs.streaming(0, Gpu.BASIS_LAUNCHES, samples)
        return gpu_costs.products(matrix, operations) + gpu_costs.moving(matrix, n) + launches
    reading = costs.basis_call + costs.basis_byte * n * rank * matrix.dtype.itemsize
    reduced = costs.reduced_assembly * terms * rank**2 + costs.reduced_factors * rank**3
    lanes = max(1, LANES / samples)  # Empty lanes cost as much as filled ones.
    own = costs.basis_expansion * n * rank + lanes * reduced
    return reading / min(samples, _USUAL_BLOCK) + arithmetic(matrix.dtype) * own


def verified_answer(model: ReducedModel, rank: int | None = None, costs: Costs = COSTS) -> float:
    """The cost of a sample's outputs and residual norms in a reduced model, on the CPU.

    Given a `rank`, it is the cost with only that many of the model's vectors.
    """
    terms, rank = len(model.equations.matrices), rank or model.rank
    columns = model.triangles.shape[1] - (model.rank - rank) * model.terms
    dtype = model.triangles.dtype
    triangles = 1 if model.equations.is_symmetric(dtype) else 2
    operations = triangles * (rank**3 / 6 + terms * rank**2 / 2) + columns**2
    return costs.answer_sample + arithmetic(dtype) * costs.answer_operation * operations
