"""What work costs on a GPU, in the nanoseconds a sample of `offers`.

None of this has been measured. It is a model of an H100 from its published 3.35 TB/s and 67
teraflops in double precision, discounted, and from the usual latency of a launch from Python.
"""

from distmono.linalg import Matrix

_SPEED_UP = 200  # over a core that streams 10 bytes a nanosecond
_FLOPS = 30_000  # a nanosecond, in large products of matrices
_LAUNCH = 10_000
_LINK = 10  # bytes a nanosecond to and from the host's ordinary memory

STEP_LAUNCHES = 60
"""Of a Krylov step in torch, beside its corrector."""


def applies(matrix: Matrix) -> bool:
    return matrix.device.type == "cuda"


def streaming(on_a_core: float, launches: float, samples: float) -> float:
    """Of passes over memory that cost a core so much. The samples share the launches."""
    return on_a_core / _SPEED_UP + launches * _LAUNCH / samples


def products(matrix: Matrix, operations: float) -> float:
    """Of so many multiplications with additions, in a product of matrices."""
    return (8 if matrix.dtype.is_complex else 2) * operations / _FLOPS


def through_the_host(matrix: Matrix, samples: float) -> float:
    """What a step costs beyond its corrector if that runs on the host: two copies and launches."""
    return 2 * matrix.size * matrix.dtype.itemsize / _LINK + streaming(0, STEP_LAUNCHES, samples)
