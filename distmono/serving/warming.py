"""A replica's first calls, so that kernels compile at its start and not in a request's time."""

import fcntl
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distmono.core.errors import InputError
from distmono.model.model import Model
from distmono.problems import LinearProblem
from distmono.problems.problem import grid_of
from distmono.solvers import solve

_TILED_POINTS = 2**16  # A GPU solves a system of so many with other kernels than small ones.


def warm_predictions(model: Model, ask: Callable[[Model, Any], object]) -> None:
    """Call `ask` on a dummy input."""
    if model.predictor:
        inputs = {port.name: np.ones((1, *port.shape)) for port in model.predictor.inputs}
        with _one_at_a_time("versions.py"), suppress(InputError):
            ask(model, inputs)


def warm_solves(model: Model, device: torch.device) -> None:
    """Take two steps on the model's problem and, on a GPU, on a large grid as well."""
    if not isinstance(model.problem, LinearProblem):
        return
    problems: list[Any] = [model.problem]
    if device.type == "cuda" and (grid := grid_of(model.problem)):
        side = 1 + math.ceil(_TILED_POINTS ** (1 / grid.ndim))
        problems.append(replace(problems[0], grid=grid.with_shape((side,) * grid.ndim)))
    with _one_at_a_time("solves.py"), warnings.catch_warnings(action="ignore"):
        for problem in problems:
            with suppress(InputError):
                solve(problem.system(**problem.draw(1, 0)), max_steps=2, device=device)


@contextmanager
def _one_at_a_time(source: str) -> Iterator[None]:
    """Let one of a machine's replicas compile, so that the others find its kernels in the cache.

    The lock is on a source file beside this one, since replicas that share it share that cache.
    """
    with Path(__file__).with_name(source).open("rb") as file:
        with suppress(OSError):  # Where the file system refuses, each compiles for itself.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
