"""The recurrence of a reduced model's steps, a sample at a time, so that its map stays in cache."""

import numpy as np
from torch import Tensor

from distmono.backends.numba.compiler import index, kernel
from distmono.backends.torch import recurrence as reference
from distmono.core.arrays import as_numpy, needs_gradient


def recur(maps: Tensor, gains: Tensor, signal: Tensor, x: Tensor, kept: np.ndarray) -> Tensor:
    if needs_gradient(maps, gains, signal, x):
        return reference.recur(maps, gains, signal, x, kept)
    states = x.new_empty(len(x), int(kept.sum()), x.shape[1])
    _recur(states.numpy(), *(as_numpy(one.contiguous()) for one in (maps, gains, signal, x)), kept)
    return states


@kernel
def _recur(
    states: np.ndarray,
    maps: np.ndarray,
    gains: np.ndarray,
    signal: np.ndarray,
    start: np.ndarray,
    kept: np.ndarray,
) -> None:
    rank, inputs = start.shape[1], signal.shape[1]
    # One product takes the state and the inputs together. Rows of zeros fill the last block.
    height = (rank + inputs + 3) // 4 * 4
    rows, old = np.zeros((height, rank), start.dtype), np.zeros(height, start.dtype)
    new = np.empty(rank, start.dtype)
    for sample in range(len(start)):
        for i in range(rank + inputs):
            row = maps[sample, i] if i < rank else gains[sample, i - rank]
            for j in range(rank):
                rows[i, j] = row[j]
        for j in range(rank):
            old[j] = start[sample, j]
        frame = 0
        for step in range(len(signal)):
            for i in range(inputs):
                old[rank + i] = signal[step, i]
            _product(new, old, rows)
            for j in range(rank):
                old[j] = new[j]
            if kept[step]:
                for j in range(rank):
                    states[sample, frame, j] = new[j]
                frame += 1


@kernel
def _product(out: np.ndarray, x: np.ndarray, rows: np.ndarray) -> None:
    """Set `out = x @ rows`, four rows at a time."""
    out[:] = 0
    for block in range(len(x) // 4):
        a, b, c, d = (
            index(4 * block),
            index(4 * block + 1),
            index(4 * block + 2),
            index(4 * block + 3),
        )
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        for j in range(len(out)):
            out[j] += xa * rows[a, j] + xb * rows[b, j] + xc * rows[c, j] + xd * rows[d, j]
