"""The CPU backend, compiled by numba. Whatever needs a gradient uses the torch reference."""

from functools import cache, partial
from importlib import import_module
from typing import Any

from torch.jit import is_tracing

from distmono.backends.torch import Backend
from distmono.backends.torch.mixture import Perceptron

_FEW_VALUES = 512  # in an input; with more, a matrix product beats the tree's kernel
_FEW_WEIGHTS = 2**15  # in an expert; with more, torch's overhead is small beside the arithmetic


def _compiled(module: str, name: str) -> Any:
    """A kernel whose module is imported on first use, since numba costs a process 100 MB."""
    loaded = cache(partial(import_module, f"{__name__}.{module}"))
    return staticmethod(lambda *given: getattr(loaded(), name)(*given))


def _small_and_plain(batch: Any) -> bool:
    return not (batch.requires_grad or is_tracing()) and batch.shape[1:].numel() <= _FEW_VALUES


def _for_small_rows(name: str) -> Any:
    """Return a prediction kernel that uses numba for small rows, and otherwise the reference.

    Compiled code pays only where torch's overhead would outweigh the arithmetic.
    """
    compiled, reference = _compiled("mixture", name), getattr(Backend, name)
    return staticmethod(
        lambda rows, *given: (compiled if _small_and_plain(rows) else reference)(rows, *given)
    )


class NumbaBackend(Backend):
    asynchronous = False
    block_unknowns = 2**18

    stencil_product = _compiled("products", "stencil_product")
    stencil_measure = _compiled("surveys", "stencil_measure")
    stencil_pieces = _compiled("surveys", "stencil_pieces")
    sparse_survey = _compiled("compressed", "sparse_survey")
    sparse_measure = _compiled("compressed", "sparse_measure")
    sparse_product = _compiled("products", "sparse_product")
    forward_substitution = _compiled("products", "forward_substitution")
    affine_product = _compiled("affine", "affine_product")
    affine_measure = _compiled("affine", "affine_measure")
    dense_solve = _compiled("dense", "dense_solve")
    reduced_answers = _compiled("reduced", "reduced_answers")
    recur = _compiled("recurrence", "recur")
    multigrid_cycle = _compiled("multigrid", "multigrid_cycle")
    multigrid_cg = _compiled("multigrid", "multigrid_cg")
    _descend, _ask_perceptrons = _compiled("mixture", "descend"), _compiled("perceptrons", "ask")

    spectral_answers = _compiled("spectra", "spectral_answers")
    _shift = _compiled("mixture", "shift")
    phases, likest, permute = map(_for_small_rows, ("phases", "likest", "permute"))

    @classmethod
    def shift(cls, fields: Any, angles: Any, axis: int) -> Any:
        plain = axis == fields.ndim - 1 and _small_and_plain(fields) and not angles.requires_grad
        return (cls._shift if plain else Backend.shift)(fields, angles, axis)

    @classmethod
    def descend(cls, points: Any, *tree: Any) -> Any:
        return (cls._descend if points.shape[1] <= _FEW_VALUES else Backend.descend)(points, *tree)

    @classmethod
    def ask_experts(cls, x: Any, groups: Any, expert: Any) -> Any:
        first = expert(next(iter(groups)))
        small = isinstance(first, Perceptron) and first.weights.numel() <= _FEW_WEIGHTS
        ask = cls._ask_perceptrons if small and not x.requires_grad else Backend.ask_experts
        return ask(x, groups, expert)


class Host:
    """Sparse analyses, factorisations and other kernels that run on the CPU for any device."""

    analyse = _compiled("factors", "Analysis")
    march = _compiled("steps", "March")
    triangles = _compiled("triangles", "Triangles")
    aggregate = _compiled("aggregation", "Aggregation")
    incomplete_factors = _compiled("incomplete", "incomplete_factors")
    incomplete_solve = _compiled("incomplete", "incomplete_solve")
    bicgstab = _compiled("incomplete", "bicgstab")
    combine = _compiled("reduced", "combine")
    checksum = _compiled("checksums", "checksum")
