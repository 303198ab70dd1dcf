"""A large `u` is lent to the caller, since a copy would double the memory that it takes.

Errors and fluxes are computed later, from the `u` that the solve found. A checksum tells whether
the caller has changed it in place by then, and if so the batch is solved again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distmono.backends import Host
from distmono.core.memory import copied
from distmono.solvers import blocks

_WORTH_LENDING = 1 << 20  # bytes
_WORDS_A_PIECE = 1 << 20


class Loan(NamedTuple):
    """The `checksums` of solutions that the caller holds, and a way to find them `again`."""

    checksums: list[int]
    again: Callable[[], Tensor]

    def recalled(self, whole: Tensor) -> Tensor:
        """Return the solutions `whole` as they were when they were lent, in memory of their own."""
        return copied(whole) if _checksums(whole) == self.checksums else self.again()


def lend(whole: Tensor, again: Callable[[], Tensor]) -> Loan | None:
    """Return a loan of the solutions `whole`, or None if the caller should be given a copy."""
    plain = whole.is_cpu and whole.is_contiguous() and not whole.requires_grad
    if not plain or whole.nbytes < _WORTH_LENDING:
        return None
    return Loan(_checksums(whole), again)


def _checksums(whole: Tensor) -> list[int]:
    words = whole.detach().numpy().reshape(-1).view(np.uint64)
    pieces = [words[at : at + _WORDS_A_PIECE] for at in range(0, len(words), _WORDS_A_PIECE)]
    return blocks.run_all(Host.checksum, pieces, pooled=False)
