"""Where training systems come from: a problem's random fields, or a user's own batch."""

from typing import TypeAlias

import numpy as np
import torch

from distmono import problems
from distmono.core.arrays import norm, per_sample
from distmono.core.errors import InputError
from distmono.problems import LinearProblem
from distmono.solvers import System
from distmono.work.fingerprints import fingerprint

Source: TypeAlias = LinearProblem | System

_HELD_OUT = 5  # one of a user's systems in this many is kept for validation
_PROBES = 4  # a problem is known by this many of its systems


def check(source: object) -> None:
    if isinstance(source, problems.Nonlinear):
        raise InputError("the model of a nonlinear problem is trained by fit_coarse")
    if not isinstance(source, LinearProblem | System):
        raise InputError(
            "a solver is trained for a linear problem, such as Darcy(grid), or for a System, "
            f"not for {type(source).__name__}"
        )
    if isinstance(source, System) and (source.matrix.size < 2 or not source.f.any()):
        raise InputError("training needs 2 or more unknowns and a right-hand side that is not zero")


def problem_of(source: Source) -> LinearProblem | None:
    return source.problem if isinstance(source, System) else source


def identity(source: Source) -> str:
    """The fingerprint of a source: of a user's systems, or of a problem and a few that it draws.

    A problem's options alone would miss a change in its code.
    """
    problem = problem_of(source)
    system = source if isinstance(source, System) else draw(source, _PROBES, (0,))
    matrices = map(system.matrix.to_scipy, range(system.matrix.samples))
    entries = ((matrix.indptr, matrix.indices, matrix.data) for matrix in matrices)
    return fingerprint(problem, problems.contents(problem), system.f, entries)


def own_seed(seed: tuple[int, ...], held_out: bool = False) -> int:
    """A seed for drawing training systems or, if `held_out`, validation systems.

    It is hashed, so that no small seed that a user picks for test data gives the same systems.
    """
    return int(np.random.SeedSequence([*seed, held_out]).generate_state(1, np.uint64)[0] >> 1)


def draw(source: Source, count: int, seed: tuple[int, ...], held_out: bool = False) -> System:
    """`count` systems to train on or, if `held_out`, others to validate on."""
    own = own_seed(seed, held_out)
    if isinstance(source, System):
        return _resampled(source, count, torch.Generator().manual_seed(own), held_out)
    return source.system(**source.draw(count, own))


def _resampled(system: System, count: int, generator: torch.Generator, held_out: bool) -> System:
    """Draw `count` of the user's systems. If they are too few, repeat them with noise in `f`."""
    rows = system.f.flatten(1).any(1).nonzero()[:, 0].cpu()
    splits = len(rows) >= _HELD_OUT
    if splits:
        rows = rows[(torch.arange(len(rows)) % _HELD_OUT == 0) == held_out]
    rows = rows[torch.randperm(len(rows), generator=generator)]
    part = system.select(rows[torch.arange(count) % len(rows)])
    f = part.f.detach()
    noise = torch.randn(f.shape, dtype=f.dtype, generator=generator).to(f.device)
    level = 10 ** (1 - 2 * torch.rand(count, generator=generator))
    level[: len(rows) if splits or not held_out else 0] = 0
    noise = part.matrix.project(per_sample(level.to(f.device) * norm(f) / norm(noise), f) * noise)
    return part.with_unknowns(f + noise)
