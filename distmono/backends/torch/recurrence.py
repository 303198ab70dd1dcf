"""A small linear recurrence for each sample, driven by a signal that all of them share."""

import numpy as np
import torch
from torch import Tensor


def recur(maps: Tensor, gains: Tensor, signal: Tensor, x: Tensor, kept: np.ndarray) -> Tensor:
    """Repeat `x = x @ maps + signal[step] @ gains`, and return x after the steps marked `kept`.

    `maps` is (samples, r, r), `gains` is (samples, inputs, r), `signal` is (steps, inputs) and `x`
    is (samples, r). The result is (samples, kept steps, r).
    """
    states, x = [], x[:, None]
    for inputs, is_kept in zip(signal, kept, strict=True):
        x = torch.baddbmm(inputs[None] @ gains, x, maps)
        if is_kept:
            states.append(x)
    return torch.cat(states, 1)
