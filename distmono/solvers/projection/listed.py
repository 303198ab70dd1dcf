"""A plain list of matrices as a family, if a few terms can be found that give them all."""

import numpy as np
import scipy.sparse
import torch

from distmono.linalg import Affine, Sparse, Terms
from distmono.linalg.decomposition import entry_scales
from distmono.solvers.system import System

_FEWEST = 256  # matrices that repay the search
_LOOKED_AT, _MOST_TERMS = 24, 12
_GLANCE = 4096  # entries, by which a list with many terms is turned down cheaply
_EXACT = 1e-13


def as_family(system: System) -> System | None:
    """Return the batch with an `Affine` matrix, or None. It must have one `f` for all its samples.

    The terms come from a few of the matrices, so others may differ from their weighted sums.
    """
    matrix, f = system.matrix, system.f.detach()
    if not isinstance(matrix, Sparse) or matrix.samples < _FEWEST or not f.is_cpu:
        return None
    if not matrix.shares_pattern or (f.stride(0) and not (f == f[0]).all()):
        return None
    rng, first = np.random.default_rng(0), matrix.matrices[0]
    some = [matrix.matrices[row].data for row in rng.permutation(matrix.samples)[:_LOOKED_AT]]
    places = rng.integers(first.nnz, size=_GLANCE)
    if _terms_of(np.stack([entries[places] for entries in some])) is None:
        return None
    entries = np.stack(some)
    scales = entry_scales(first.indptr, entries)
    if (found := _terms_of(scales * entries)) is None:
        return None
    values, pivots = found
    pattern = first.indices, first.indptr
    terms = [
        scipy.sparse.csr_array((own, *pattern), first.shape, copy=True)
        for own in values / scales * scales[pivots, None]
    ]
    for term, own in zip(terms, values, strict=True):
        term.data[abs(own) < _EXACT / 10] = 0
        term.eliminate_zeros()
    weights = torch.from_numpy(np.stack([one.data[pivots] for one in matrix.matrices]))
    family = system.with_unknowns(f, Affine(Terms(terms), weights, system.backend))
    family.loads, family.shares = f[:1], f.new_ones(1, 1)
    return family


def _terms_of(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Find terms for the rows of `entries` by Gauss-Jordan elimination with complete pivoting.

    Each term is 1 at its own pivot and 0 at the others', so a row's weights are its entries there.
    """
    left, terms, pivots = entries.copy(), entries[:0], list[int]()
    negligible = _EXACT * abs(entries).max()
    while len(terms) <= _MOST_TERMS:
        row, column = np.unravel_index(abs(left).argmax(), left.shape)
        if abs(left[row, column]) <= negligible:
            return (terms, np.array(pivots)) if pivots else None
        term = left[row] / left[row, column]
        left -= np.outer(left[:, column], term)
        terms = np.vstack([terms - np.outer(terms[:, column], term), term])
        pivots.append(int(column))
    return None
