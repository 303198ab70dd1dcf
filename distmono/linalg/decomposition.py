"""A low-rank decomposition of many vectors into weighted sums of a few terms."""

import scipy.linalg
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy


def interpolating_terms(vectors: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Find an interpolatory basis for the rows of `vectors`, (samples, n), by POD and Q-DEIM.

    Returns up to `most` terms, (terms, n), that span the leading POD modes, and their interpolation
    indices, (terms,), which pivoted QR picks. Each term is 1 at its own index and 0 at the others',
    so a vector's weights are its entries there. For a material's term, that weight is a multiple of
    the material's own coefficient.
    """
    _, strengths, components = torch.linalg.svd(vectors.cpu(), full_matrices=False)
    components = components[: max(1, min(most, int((strengths > 1e-12 * strengths[0]).sum())))]
    pivots = scipy.linalg.qr(as_numpy(components), mode="r", pivoting=True)[1][: len(components)]
    places = torch.from_numpy(pivots).long()
    terms = torch.linalg.solve(components[:, places], components)
    return terms.where(terms.abs() > 1e-14, 0), places
