"""Named tensors as the content of a safetensors file."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor


def encoded(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise named tensors as safetensors.

    The format has no complex doubles, so a complex tensor is stored as real pairs, with ".complex"
    added to its name.
    """
    real = {name: x for name, x in tensors.items() if not x.is_complex()}
    for name in tensors.keys() - real:
        real[f"{name}.complex"] = torch.view_as_real(tensors[name].resolve_conj())
    return safetensors.torch.save({name: x.cpu().contiguous().clone() for name, x in real.items()})


def decoded(content: bytes) -> dict[str, Tensor]:
    return {
        name.removesuffix(".complex"): torch.view_as_complex(x) if name.endswith(".complex") else x
        for name, x in safetensors.torch.load(content).items()
    }
