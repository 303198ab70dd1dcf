"""How large the factors of a sparse matrix will be, without computing them."""

import math
from typing import Any, NamedTuple

from distmono.backends import Host
from distmono.linalg import Affine, Matrix, Sparse, Terms

_WORTH_COUNTING = 1e9  # entries
_NARROW_ROW = 8  # entries; a difference stencil has fewer
_SMALL = 2000  # unknowns, whose fill is counted as quickly as it is estimated


class Fill(NamedTuple):
    """The number of entries in the factor L, and of the multiply-adds that compute it."""

    entries: float
    operations: float


def fill(matrix: Matrix) -> Fill:
    """Count the fill of the first matrix if it `is_counted`, and otherwise estimate it."""
    if not is_counted(matrix):
        return _by_formula(matrix)
    analysis = kept_analysis(matrix)
    return Fill(analysis.entries, analysis.operations)


def is_counted(matrix: Matrix) -> bool:
    """Whether a pattern is analysed before any method is chosen.

    A family's is, since that serves all its solves, unless it is far too large. So is one with wide
    rows: the formula would be many times too high for elements of high order, and such a matrix has
    no method beside which the analysis is dear.
    """
    if isinstance(matrix, Affine):
        return _by_formula(matrix).entries < _WORTH_COUNTING
    is_wide = matrix.stored_entries > _NARROW_ROW * matrix.size
    return isinstance(matrix, Sparse) and (matrix.size <= _SMALL or is_wide)


def kept_analysis(matrix: Matrix) -> Any:
    """Return the analysis of the first matrix of a family or of a `Sparse` batch, made once."""
    if isinstance(matrix, Affine):
        return analysis_of(matrix.terms)
    assert isinstance(matrix, Sparse)
    first, known = matrix.to_scipy(), matrix.cache.get("analysis")
    if known is None or not known.is_of(first.indptr, first.indices):
        known = matrix.cache["analysis"] = Host.analyse(first.indptr, first.indices)
    return known


def _by_formula(matrix: Matrix) -> Fill:
    """Estimate the fill by a fit to difference stencils in two and three dimensions."""
    n, width = matrix.size, matrix.width
    thickness = max(1, width**2 / n)  # 1 in the plane, and growing with the side in space
    entries = n * (2 + 2.2 * math.log2(width)) + 20 * width**2
    operations = 5 * n * width + 6 * width**3 * thickness**0.75
    band = width + 1
    return Fill(min(entries, n * band), min(operations, n * band**2 / 2))


def analysis_of(terms: Terms) -> Any:
    """Return the symbolic analysis of the terms' union pattern, which is computed once."""
    if "analysis" not in terms.cache:
        terms.cache["analysis"] = Host.analyse(*terms.pattern[:2])
    return terms.cache["analysis"]
