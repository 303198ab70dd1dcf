"""Conversion of users' arrays to checked tensors, and inner products and norms over a batch."""

import cmath
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from distmono.core.errors import InputError

Array: TypeAlias = np.ndarray | Tensor
Fields: TypeAlias = dict[str, np.ndarray]


def as_tensor(value: Any, name: str) -> Tensor:
    """Return finite numbers as a tensor of their own type, sharing memory where that is possible.

    The result may be the caller's own memory, so never write to it.
    """
    tensor = value if isinstance(value, Tensor) else _from_numpy(value, name)
    if tensor.numel() == 0:
        raise InputError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
    # A sum is finite only if every term is, and needs no temporary array.
    if not cmath.isfinite(tensor.detach().sum().item()):
        bad = (~tensor.isfinite()).nonzero()
        if len(bad):
            where = f", first at index {tuple(bad[0].tolist())}" if tensor.ndim else ""
            raise InputError(f"{name} holds NaN or infinity{where}; every value must be finite")
    return tensor


def _from_numpy(value: Any, name: str) -> Tensor:
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries; fill them first")
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array of numbers") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, not {array.dtype.name} values")
    # Torch has no foreign byte order, long double, negative stride or wide unsigned arithmetic.
    if array.dtype.char in "gG" or array.dtype.kind == "u":
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    elif not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_double(value: Any, name: str) -> Tensor:
    """Like `as_tensor`, in double precision: float64, or complex128 for complex input."""
    tensor = as_tensor(value, name)
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def as_numpy(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values on the CPU, without a copy if they are there already."""
    is_plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
    return tensor.numpy() if is_plain else tensor.numpy(force=True)  # Forcing takes microseconds.


def as_fields(arrays: Mapping[str, Any]) -> Fields:
    return {
        k: as_numpy(x) if isinstance(x, Tensor) else np.asanyarray(x) for k, x in arrays.items()
    }


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values`, (samples,), to (samples, 1, ...) to broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def dot(x: Tensor, y: Tensor) -> Tensor:
    """Return each sample's Euclidean inner product, (samples,), conjugating `x`."""
    return torch.linalg.vecdot(x.flatten(1), y.flatten(1))


def norm(x: Tensor) -> Tensor:
    """Return each sample's Euclidean norm, (samples,)."""
    return torch.linalg.vector_norm(
        (torch.view_as_real(x) if x.is_complex() else x).flatten(1), dim=1
    )


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """Divide, giving zero wherever the quotient is not finite."""
    quotient = above / below
    return torch.where(quotient.isfinite(), quotient, 0)


def along_axes(matrices: Sequence[Tensor], batch: Tensor) -> Tensor:
    """Apply the tensor product of `matrices` to the last axes of `batch`, one matrix per axis.

    Each matrix is (new size, old size).
    """
    for axis, matrix in enumerate(matrices[:-1], batch.ndim - len(matrices)):
        before, after = batch.shape[:axis], batch.shape[axis + 1 :]
        lines = batch.reshape(-1, batch.shape[axis], math.prod(after))
        batch = (matrix.to(batch.dtype) @ lines).view(*before, -1, *after)
    return batch @ matrices[-1].to(batch.dtype).T
