"""How large the factors of a sparse matrix will be, without computing them."""

import math
from typing import Any, NamedTuple

from distmono.backends import Host
from distmono.linalg import Affine, Matrix, Sparse, Terms

_WORTH_COUNTING = 1e9  # entries
_NARROW_ROW = 8  # entries; a difference stencil has fewer
_THICKEST_PLANE = 2.5  # the squared width over the size, for bilinear elements
_PIECE_SHARE, _SMALLEST_PIECE, _LARGEST_PIECE = 1 / 8, 250, 2000
_USUAL_EXCESS = 1.5  # of the formula over the count, on a small piece of any mesh


class Fill(NamedTuple):
    """The number of entries in the factor L, and of the multiply-adds that compute it."""

    entries: float
    operations: float


def fill(matrix: Matrix) -> Fill:
    """Estimate the fill of the first matrix after a minimum-degree ordering.

    An affine family's is counted exactly, since the symbolic analysis serves all its solves, unless
    it is far too large.

    Elements of high order make the levels of a plane mesh as wide as those of a solid, although
    their inner unknowns cause hardly any fill. The formula is then many times too high, so it is
    corrected by an exact count on a piece of the mesh.
    """
    guess = _by_formula(matrix)
    if isinstance(matrix, Affine) and guess.entries < _WORTH_COUNTING:
        analysis = analysis_of(matrix.terms)
        return Fill(analysis.entries, analysis.operations)
    n = matrix.size
    size = min(int(_PIECE_SHARE * n), _LARGEST_PIECE)
    in_doubt = matrix.stored_entries > _NARROW_ROW * n and matrix.width**2 > _THICKEST_PLANE * n
    if not (isinstance(matrix, Sparse) and in_doubt and size >= _SMALLEST_PIECE):
        return guess
    piece = matrix.piece(size)
    counted, modelled = Host.analyse(*piece.compressed()[:2]), _by_formula(piece)
    return Fill(
        guess.entries * min(1, _USUAL_EXCESS * counted.entries / modelled.entries),
        guess.operations * min(1, _USUAL_EXCESS * counted.operations / modelled.operations),
    )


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
