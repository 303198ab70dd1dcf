"""What each sample is used for."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

TRAINING, BORROWED, VALIDATION, CALIBRATION = range(4)
"""Validation samples make every choice, and calibration samples only set the error bounds. A
borrowed one is a copy of a neighbouring leaf's training sample."""

_ONE_IN = 16


def roles(inputs: Sequence[Tensor], seed: int) -> Tensor:
    """Each sample's role, by a hash of its arranged inputs, so that duplicates share one."""
    salt = seed.to_bytes(8, "little")
    rows = torch.cat([part.flatten(1) for part in inputs], dim=1).add_(0).numpy()
    draws = torch.tensor([hashlib.blake2b(r, digest_size=1, salt=salt).digest()[0] for r in rows])
    draws %= _ONE_IN
    return torch.where(draws < 2, VALIDATION + draws, TRAINING)
