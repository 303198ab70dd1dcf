"""The split of the samples into training, validation and calibration sets."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

TRAINING, BORROWED, VALIDATION, CALIBRATION = range(4)
"""Validation samples make every choice, and calibration samples only set the error bounds. A
borrowed one is a copy of a neighbouring leaf's training sample."""

_ONE_IN = 16


def roles(inputs: Sequence[Tensor], seed: int, picked: Tensor | None = None) -> Tensor:
    """Each sample's role, by a hash of its arranged inputs, so that duplicates share one.

    Samples that were `picked` are never held out, since they do not stand for new inputs.
    """
    salt = seed.to_bytes(8, "little")
    rows = torch.cat([part.flatten(1) for part in inputs], dim=1).add_(0).numpy()
    draws = torch.tensor([hashlib.blake2b(r, digest_size=1, salt=salt).digest()[0] for r in rows])
    draws %= _ONE_IN
    held = draws < 2 if picked is None else (draws < 2) & ~picked
    return torch.where(held, VALIDATION + draws, TRAINING)
