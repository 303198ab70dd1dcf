"""The table of costs by which the router chooses a method, and training chooses a tree.

A piece of work is priced as a sum of counts, each times its entry here. No clock is read, so a
solve makes the same choices every time, and only the ratios matter. `distmono bench costs` fits the
table to measurements.
"""

from dataclasses import dataclass, field
from typing import Any

import torch


def _each(unit: str, nanoseconds: float) -> Any:
    return field(default=nanoseconds, metadata={"unit": unit})


@dataclass(frozen=True)
class Costs:
    """Nanoseconds on one core of a recent CPU, in real arithmetic, for each of the unit named.

    An entry is one of the matrix. Fill is an entry of the factor L, and an operation is a
    multiply-add.
    """

    # A step that runs in torch, without its corrector.
    step_unknown: float = _each("unknown", 25)
    step_entry: float = _each("entry", 2)
    gmres_unknown: float = _each("unknown", 55)
    gmres_call: float = _each("step of a block", 1e5)

    # "direct"
    superlu_call: float = _each("matrix", 1.5e6)
    superlu_unknown: float = _each("unknown", 1400)
    superlu_operation: float = _each("operation", 0.7)
    superlu_solve: float = _each("fill", 3)

    # "factors": one analysis of the pattern, and then each triangle of eight matrices at once.
    analysis_unknown: float = _each("unknown", 450)
    analysis_fill: float = _each("fill", 7)
    factors_call: float = _each("factorisation", 5e5)
    factors_unknown: float = _each("unknown", 300)
    factors_operation: float = _each("operation", 0.75)
    factors_fill: float = _each("fill", 6)
    factors_memory: float = _each("byte of the factors beyond the cache", 0.6)
    factors_solve: float = _each("fill", 9)
    lone_factors_solve: float = _each("fill", 1.5)

    # "mean", and a leaf's factors at its centre: a step of one sample, with all lanes filled.
    triangles_unknown: float = _each("unknown", 3)
    triangles_fill: float = _each("fill", 0.19)
    fused_step: float = _each("entry", 0.1)

    # "transform", and its dense matrix for the coupled modes of a varying wavenumber.
    transform_setup: float = _each("entry of the largest eigenbasis", 0.02)
    transform_step: float = _each("unknown and point along an axis", 0.04)
    coupling_call: float = _each("step of a block", 5e5)
    coupling_unknown: float = _each("unknown", 50)
    coupling_pair: float = _each("pair of modes", 30)
    coupling_factors: float = _each("cubed mode", 0.015)
    coupling_step: float = _each("unknown", 30)

    # The other iterations.
    multigrid_setup: float = _each("entry", 3)
    multigrid_step: float = _each("entry and axis", 0.6)
    ilu_call: float = _each("matrix", 2e6)
    ilu_setup: float = _each("entry", 8)
    ilu_step: float = _each("entry", 4)
    aggregation_call: float = _each("matrix", 3e6)
    aggregation_setup: float = _each("entry", 50)
    aggregation_step: float = _each("entry", 5)
    amg_call: float = _each("matrix", 4e6)
    amg_setup: float = _each("entry", 350)
    amg_step: float = _each("entry", 25)

    # The check of a guess by its residual.
    check_unknown: float = _each("unknown", 4)
    check_entry: float = _each("entry of a family's terms", 0.1)
    check_stencil: float = _each("unknown of a grid", 4)

    # A solve in a reduced basis.
    basis_call: float = _each("block", 5e5)
    basis_byte: float = _each("byte that a block reads", 0.1)
    basis_expansion: float = _each("entry of the basis", 0.06)
    reduced_assembly: float = _each("entry of a projected term", 0.05)
    reduced_factors: float = _each("cubed rank", 0.012)

    # An answer at a leaf, with the norms of its residual and no vector of the mesh.
    answer_sample: float = _each("sample", 250)
    answer_operation: float = _each("operation", 0.06)


COSTS = Costs()

COMPLEX = 2.5
"""How many times as much any work costs in complex arithmetic."""

CACHE = 32e6
"""The bytes of factors up to which their memory is reused, and stays in the last cache."""

ONE_LANE = 0.4
"""The cost of factorising one matrix alone, as a share of that of eight in lanes."""

TRIANGLES_SETUP = 1.5
"""The cost of SuperLU's factors laid out for eight lanes, as a multiple of that of the factors."""


class Gpu:
    """A model of an H100, none of which has been measured.

    It rests on the published 3.35 TB/s and 67 teraflops in double precision, discounted, and on the
    usual latency of a launch from Python.
    """

    SPEED_UP = 200  # of work that is bound by memory, over a core
    OPERATIONS = 15_000  # a nanosecond, in large products of matrices
    LINK = 10  # bytes a nanosecond, to and from the host's ordinary memory
    LAUNCH = 10_000  # nanoseconds
    STEP_LAUNCHES = 60  # for a Krylov step in torch, without its corrector
    BASIS_LAUNCHES = 20  # for a solve in a basis
    CHECK_PASSES = 20  # A check in torch reads this many times as much as the host's one kernel.
    SMALL_FACTORS = 10  # A batch of small factorisations takes as long as this times rank**3.


def arithmetic(dtype: torch.dtype) -> float:
    """Return the factor on the table's costs for numbers of the type `dtype`."""
    return COMPLEX if dtype.is_complex else 1.0
