"""What work costs on a GPU, in nanoseconds a sample, by the model `costs.Gpu`."""

from distmono.linalg import Matrix
from distmono.solvers.costs import COSTS, Gpu, arithmetic


def applies(matrix: Matrix) -> bool:
    return matrix.device.type == "cuda"


def streaming(on_a_core: float, launches: float, samples: float) -> float:
    """Return the cost of memory-bound work that would cost `on_a_core` on one CPU core.

    The latency of its `launches` is shared among the `samples`.
    """
    return on_a_core / Gpu.SPEED_UP + launches * Gpu.LAUNCH / samples


def moving(matrix: Matrix, values: float) -> float:
    """Return the cost of reading or writing `values` numbers of the matrix's type."""
    return COSTS.basis_byte * values * matrix.dtype.itemsize / Gpu.SPEED_UP


def products(matrix: Matrix, operations: float) -> float:
    """Return the cost of `operations` multiply-adds in a dense matrix product."""
    return arithmetic(matrix.dtype) * operations / Gpu.OPERATIONS


def through_the_host(matrix: Matrix, samples: float) -> float:
    """Return the overhead of a step whose corrector runs on the host: two copies and launches."""
    copies = 2 * matrix.size * matrix.dtype.itemsize / Gpu.LINK
    return copies + streaming(0, Gpu.STEP_LAUNCHES, samples)
