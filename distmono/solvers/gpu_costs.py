"""A cost model for GPUs, in the unit of `offers`: nanoseconds per sample.

None of this has been measured. It is a model of an H100 from its published 3.35 TB/s and 67
teraflops in double precision, discounted, and from the usual latency of a launch from Python.
"""

from distmono.linalg import Matrix

_SPEED_UP = 200  # over a core that streams 10 bytes a nanosecond
_FLOPS = 30_000  # a nanosecond, in large products of matrices
_LAUNCH = 10_000
_LINK = 10  # bytes a nanosecond to and from the host's ordinary memory

STEP_LAUNCHES = 60
"""The kernel launches of one Krylov step in torch, not counting its corrector."""


def applies(matrix: Matrix) -> bool:
    return matrix.device.type == "cuda"


def streaming(on_a_core: float, launches: float, samples: float) -> float:
    """Return the cost of memory-bound work that would cost `on_a_core` on one CPU core.

    The latency of its `launches` is shared among the `samples`.
    """
    return on_a_core / _SPEED_UP + launches * _LAUNCH / samples


def products(matrix: Matrix, operations: float) -> float:
    """Return the cost of `operations` multiply-adds in a dense matrix product."""
    return (8 if matrix.dtype.is_complex else 2) * operations / _FLOPS


def through_the_host(matrix: Matrix, samples: float) -> float:
    """Return the overhead of a step whose corrector runs on the host: two copies and launches."""
    return 2 * matrix.size * matrix.dtype.itemsize / _LINK + streaming(0, STEP_LAUNCHES, samples)
