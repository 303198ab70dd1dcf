"""A low-rank decomposition of many vectors into weighted sums of a few terms."""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, ratio


def interpolating_terms(vectors: Tensor, most: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """Find an interpolatory basis for the rows of `vectors`, (samples, n), by POD and Q-DEIM.

    Returns the terms, (terms, n), and their interpolation indices, (terms,), which pivoted QR
    picks. The terms span the leading POD modes: `most` of them, or as few as miss no entry of a
    vector by more than `tolerance` times its largest. Each term is 1 at its own index and 0 at the
    others', so a vector's weights are its entries there. For a material's term, that weight is a
    multiple of the material's own coefficient.
    """
    left = ratio(vectors, vectors.abs().amax(1, keepdim=True)).cpu()
    mixes, strengths, modes = torch.linalg.svd(left, full_matrices=False)
    count = 0
    while count < min(most, len(modes)) and (not count or left.abs().max() > tolerance):
        left.addr_(strengths[count] * mixes[:, count], modes[count], alpha=-1)
        count += 1
    modes = modes[:count]
    pivots = scipy.linalg.qr(as_numpy(modes), mode="r", pivoting=True)[1][:count]
    places = torch.from_numpy(pivots).long()
    terms = torch.linalg.solve(modes[:, places], modes)
    return terms.where(terms.abs() > 1e-14, 0), places


def entry_scales(starts: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return a factor for each entry of a CSR pattern that brings its row to unit size.

    `entries` is (matrices, entries), and a row's size is its largest entry in any of them. With
    these factors a decomposition is as exact in small rows as in large ones.
    """
    rows, sizes = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), np.zeros(len(starts) - 1)
    np.maximum.at(sizes, rows, abs(entries).max(0))
    return 1 / np.where(sizes > 0, sizes, 1)[rows]
