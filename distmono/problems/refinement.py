"""Reference solutions, refined until two successive meshes agree."""

from collections.abc import Callable

import torch
from torch import Tensor


def refined(
    solve: Callable[[Tensor, int], Tensor],
    inputs: Tensor,
    points: int,
    most_points: int,
    allowed: Callable[[Tensor, Tensor], Tensor],
) -> Tensor | None:
    """Return `solve(inputs, points)`, (samples, n), with `points` doubled until it settles.

    A sample has settled when the norm of its change is at most `allowed(inputs, result)`. Each
    stops at its own mesh, so that its result does not depend on the others. Returns None if some
    sample is not finite, or has not settled at `most_points`.
    """
    results = solve(inputs, points).clone()
    pending = torch.arange(len(inputs), device=inputs.device)
    while len(pending):
        points *= 2
        if points > most_points:
            return None
        fine = solve(inputs[pending], points)
        if not fine.isfinite().all():
            return None
        settled = (fine - results[pending]).norm(dim=1) <= allowed(inputs[pending], fine)
        results[pending] = fine
        pending = pending[~settled]
    return results
