"""Masks of two phases, which stand for two values of a coefficient.

Whether a field is a mask is decided for each sample, from that sample alone.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, as_tensor
from distmono.core.errors import InputError

_WHITES = (1, 255, 65535)
"""How files store "true": as a number, and as white in images of 8 and of 16 bits."""


def unmasked(
    field: Any, name: str, shape: tuple[int, ...], values: tuple[float, float] | None
) -> Any:
    """Give each sample of `field` that is a mask the `values`, (where false, where true).

    Other samples stay as they are, and so do numbers: only a field on a grid of `shape`, or
    something boolean, can be a mask. The result is a tensor if `field` is one.
    """
    if values is None:
        if getattr(field, "dtype", None) in (torch.bool, np.dtype(bool)):
            raise InputError(
                f"{name} is a mask, so give the coefficient's two values: "
                "Darcy(grid, values=(where false, where true)), or --values FALSE TRUE"
            )
        return field
    given = as_tensor(field, name)
    levels = torch.tensor(values, dtype=torch.float64, device=given.device)
    if given.dtype == torch.bool:
        filled = levels[given.long()]
    elif given.shape[-len(shape) :] != shape or given.is_complex():
        return field
    else:
        samples = given.reshape(-1, math.prod(shape))
        masks = _are_masks(samples)
        if _holds_integers(field) and not torch.isin(samples[~masks], levels).all():
            raise InputError(
                f"{name} holds whole numbers that are neither a mask nor the values {values}. If "
                f"they label phases, pass a mask such as {name} == 2; if they are the coefficient, "
                "convert them to floats"
            )
        if not masks.any():
            return field
        filled = torch.where(masks[:, None], levels[(samples != 0).long()], samples)
        filled = filled.reshape(given.shape)
    return filled if isinstance(field, Tensor) else as_numpy(filled)


def require_masks(batch: np.ndarray, name: str) -> None:
    """Refuse a number, or a batch of fields of which some sample is not a mask."""
    if batch.dtype == bool:
        return
    if batch.ndim == 0 or batch.dtype.kind == "c":
        raise InputError(f"{name} is not a mask, so --values would go unused; leave it out")
    masks = _are_masks(as_tensor(batch, name).flatten(1))
    if not masks.all():
        sample = int((~masks).nonzero()[0])
        raise InputError(
            f"--values needs masks of 0 and 1, or of 0 and 255, but {name} runs from "
            f"{batch[sample].min():g} to {batch[sample].max():g} in sample {sample}. Save its two "
            "phases as 0 and 1, or leave out --values if it is the coefficient itself"
        )


def _are_masks(samples: Tensor) -> Tensor:
    """Mark the rows that hold nothing but zero and one of the `_WHITES`, (samples,)."""
    samples = samples.detach()
    white = samples.amax(1, keepdim=True)
    masks = torch.isin(white[:, 0].double(), white.new_tensor([0, *_WHITES], dtype=torch.float64))
    if not masks.any():  # The usual case, which needs no second pass over the batch.
        return masks
    return masks & ((samples == 0) | (samples == white)).all(1)


def _holds_integers(field: Any) -> bool:
    if isinstance(field, Tensor):
        return not field.is_floating_point()
    return np.asarray(field).dtype.kind in "iu"
