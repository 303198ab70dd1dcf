"""The split of the samples into training, validation and calibration sets."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TRAINING, BORROWED, VALIDATION, CALIBRATION = range(4)
"""Validation samples make every choice, and calibration samples only set the error bounds. A
borrowed one is a copy of a neighbouring leaf's training sample."""

_ONE_IN = 16
_FEWEST_GROUPS = 4  # to hold one out
_CALIBRATING_GROUPS = 9  # the fewest from which a bound for nine inputs in ten follows
_GROUPS_FOR_BOUNDS = 64  # With fewer groups, training cannot spare nine for calibration.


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


@dataclass(frozen=True, eq=False)
class Grouping:
    """The `group` and the `role` of every sample of a data set whose groups are held out whole.

    `note` tells the user what that means for the errors that the model reports.
    """

    group: Tensor
    role: Tensor
    note: str

    @classmethod
    def of(cls, group: Tensor, seed: int, picked: Tensor) -> "Grouping":
        """Draw the roles of groups that are numbered from 0.

        A group is not held out if it has a `picked` sample, or half of the data.
        """
        sizes = group.bincount()
        free = 2 * sizes < len(group)
        free[group[picked]] = False
        drawn = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(seed))
        drawn = drawn[free[drawn]]
        if len(drawn) < _FEWEST_GROUPS:
            note = (
                "That is too few to hold one out, so there are no error bounds, and the held-out "
                "error, which is that of each one's last samples, may be far too low for a new one."
            )
            return cls(group, torch.where(_last(group) & ~picked, VALIDATION, TRAINING), note)
        role, share = torch.full_like(sizes, TRAINING), math.ceil(len(drawn) / _ONE_IN)
        role[drawn[:share]] = VALIDATION
        if len(drawn) < _GROUPS_FOR_BOUNDS:
            note = f"They are held out whole; error bounds need {_GROUPS_FOR_BOUNDS} of them."
            return cls(group, role[group], note)
        role[drawn[-max(share, _CALIBRATING_GROUPS) :]] = CALIBRATION
        return cls(group, role[group], "They are held out whole.")


def _last(group: Tensor) -> Tensor:
    """Whether each sample is among the last sixteenth of its group."""
    sizes, places = group.bincount(), group.argsort(stable=True).argsort()
    return places >= (sizes.cumsum(0) - sizes // _ONE_IN)[group]
