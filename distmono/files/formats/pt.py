"""Files from `torch.save` that hold only tensors and numbers."""

import pickle
import warnings
from contextlib import ExitStack

import numpy as np
import torch

from distmono.core.errors import InputError
from distmono.files.formats import Column, in_memory, stem
from distmono.files.storage import open_input, shown

KIND = "a PyTorch file"


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    with open_input(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{shown(path)} is damaged, or is a pickle of more than tensors, which could run "
                'code and is never loaded; save it again as torch.save({"x": x, "y": y}, path)'
            ) from error
    named = content if isinstance(content, dict) else {stem(path): content}
    return {
        str(key): in_memory(_array(value))
        for key, value in named.items()
        if isinstance(value, torch.Tensor | int | float | complex)
    }


def _array(value: torch.Tensor | complex) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
