"""The few terms of which many vectors are weighted sums."""

import scipy.linalg
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy


def interpolating_terms(vectors: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` terms that span the rows of `vectors`, and the place that weighs each.

    The span is that of the principal components, and pivoting picks places that tell them apart
    (Q-DEIM). Each term is 1 at its own place and 0 at the others', so a vector's weights are its
    entries there. For a material's term that is a multiple of the material's own coefficient.
    """
    _, strengths, components = torch.linalg.svd(vectors.cpu(), full_matrices=False)
    components = components[: max(1, min(most, int((strengths > 1e-12 * strengths[0]).sum())))]
    pivots = scipy.linalg.qr(as_numpy(components), mode="r", pivoting=True)[1][: len(components)]
    places = torch.from_numpy(pivots).long()
    terms = torch.linalg.solve(components[:, places], components)
    return terms.where(terms.abs() > 1e-14, 0), places
