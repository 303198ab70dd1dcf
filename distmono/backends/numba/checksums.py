"""A checksum that reads an array as fast as memory delivers it."""

import numpy as np

from distmono.backends.numba.compiler import index, kernel


@kernel
def checksum(words: np.ndarray) -> int:
    """Return a weighted sum, modulo 2**64, of a vector of unsigned 64-bit `words`.

    The weights are odd and all differ, so it changes with any one word, and with their order. Each
    word's high half is folded into its low one, since changes of sign would cancel in pairs.
    """
    total = index(0)
    for place in range(len(words)):
        word = words[index(place)]
        total += (word ^ (word >> index(32))) * index(2 * place + 1)
    return total
