"""The errors of a mixture's answers, in the caller's units and on the caller's grid."""

from torch import Tensor

from distmono.core.arrays import norm
from distmono.mixture.encoding import Encoding

_VANISHING = 1e-6


def sample_errors(target: Encoding, found: Tensor, labels: Tensor) -> Tensor:
    """The relative L2 errors, (samples,), of an arranged batch.

    A label that vanishes is replaced, as the denominator, by the size of the training outputs.
    """
    root = _root(target, labels)
    usual, sizes = norm((target.scale * root)[None]), norm(labels * root)
    return norm((found - labels) * root) / sizes.where(sizes > _VANISHING * usual, usual)


def channel_errors(target: Encoding, found: Tensor, labels: Tensor) -> Tensor:
    """The same for each channel alone, (samples, channels)."""
    root = _root(target, labels)

    def norms(fields: Tensor) -> Tensor:
        # The real parts of complex channels come first, and then the imaginary ones.
        parts = (fields * root).unflatten(1, (-1, target.channels)).transpose(1, 2)
        return norm(parts.flatten(0, 1)).view(len(fields), -1)

    usual, sizes = norms(target.scale[None]), norms(labels)
    return norms(found - labels) / sizes.where(sizes > _VANISHING * usual, usual)


def _root(target: Encoding, labels: Tensor) -> Tensor:
    weights = target.grid.with_shape(labels.shape[2:]).weights()
    return (weights / weights.sum()).sqrt()
