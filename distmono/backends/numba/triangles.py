"""Solves with one matrix's LU factors, eight vectors at a time, and CG preconditioned by them.

Reading the factors is most of a solve's cost, and the eight lanes share it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono.backends.numba.affine import (
    EACH,
    blank,
    find_scales,
    give_group,
    multiply,
    rows_of,
    take_group,
)
from distmono.backends.numba.compiler import gives_up, kernel
from distmono.backends.numba.lanes import (
    LANES,
    gather,
    less_product,
    load,
    plus,
    plus_square,
    scatter,
    store,
    times,
    zero,
)
from distmono.backends.numba.strips import StripFactors, in_strips, invert
from distmono.backends.outcome import Goal, Iterates
from distmono.linalg.affine import Affine, Segments


class Triangles:
    """SuperLU's factors of one matrix, rearranged for solves with eight vectors at a time."""

    def __init__(self, factors: Any, symmetric: bool) -> None:
        self._factors = in_strips(factors, symmetric)

    def solve(self, f: Tensor) -> Tensor:
        """Solve for `f`, (samples, unknowns), which must be complex if the matrix is."""
        out = f.new_empty(f.shape)
        _solve(out.numpy(), rows_of(f), self._factors)
        return out

    def conjugate_gradients(self, matrix: Affine, f: Tensor, goal: Goal) -> Iterates:
        """Solve symmetric systems by CG from zero, preconditioned by these factors.

        For complex symmetric matrices this is COCG.
        """
        u, steps = f.new_empty(f.shape), torch.zeros_like(goal.max_steps)
        given_up = torch.zeros_like(steps, dtype=torch.bool)
        terms, outcome = matrix.terms, (u.numpy(), steps.numpy(), given_up.numpy())
        limits = goal.sizes.contiguous().numpy(), goal.max_steps.numpy(), float(goal.patience)
        weights = rows_of(terms.of_parts(matrix.weights))
        _iterate(*outcome, rows_of(f), weights, terms.segments, self._factors, *limits)
        return Iterates(u, steps, given_up)


@kernel
def _solve(out: np.ndarray, f: np.ndarray, factors: StripFactors) -> None:
    x, work = blank(f.shape[1], f), blank(len(factors.pivots), f)
    for first in range(0, len(out), LANES):
        take_group(x, f, first)
        invert(x, x, work, factors)
        give_group(out, first, x)


@kernel
def _dots(out: np.ndarray, column: int, x: np.ndarray, y: np.ndarray) -> None:
    """Set `out[lane, column]` to minus each lane's unconjugated dot product of `x` and `y`."""
    total = zero(x)
    for i in range(len(x)):
        total = less_product(total, load(x, i), load(y, i))
    scatter(out, EACH, column, total)


@kernel
def _iterate(
    out: np.ndarray,
    steps: np.ndarray,
    given_up: np.ndarray,
    f: np.ndarray,
    weights: np.ndarray,
    terms: Segments,
    factors: StripFactors,
    goal: np.ndarray,
    max_steps: np.ndarray,
    patience: float,
) -> None:
    """Run preconditioned CG on eight systems at a time; fill `out`, `steps` and `given_up`.

    A lane that has finished takes steps of length zero, so no sample depends on the others.
    """
    n = f.shape[1]
    u, r, z, p, w = blank(n, f), blank(n, f), blank(n, f), blank(n, f), blank(weights.shape[1], f)
    work, scales = blank(len(factors.pivots), f), blank(n, terms.values)
    now, before, curvature, turn, length = 0, 1, 2, 3, 4  # the columns of `numbers`
    numbers, squares, earlier = np.empty((LANES, 5), f.dtype), np.empty((LANES, 2)), np.empty(LANES)
    going = np.empty(LANES, np.bool_)
    for first in range(0, len(out), LANES):
        take_group(w, weights, first)
        take_group(r, f, first)
        find_scales(scales, weights, first, terms)
        u[:], p[:], z[:], numbers[:], going[:], step = 0, 0, 0, 0, True, 0
        while True:
            plain = scaled = zero(scales)
            along = gather(numbers, EACH, length)
            for i in range(n):
                store(u, i, plus(load(u, i), times(along, load(p, i))))
                left = less_product(load(r, i), along, load(z, i))
                store(r, i, left)
                plain = plus_square(plain, left)
                scaled = plus_square(scaled, times(load(scales, i), left))
            scatter(squares, EACH, 0, plain)
            scatter(squares, EACH, 1, scaled)
            for lane in range(LANES):
                k = min(first + lane, len(out) - 1)
                if going[lane]:
                    sizes = np.sqrt(squares[lane, 0]), np.sqrt(squares[lane, 1])
                    excess = max(sizes[0] / goal[k, 0], sizes[1] / goal[k, 1])
                    going[lane], steps[k] = 1 < excess < np.inf and step < max_steps[k], step
                    if going[lane] and step & (step - 1) == 0:
                        given_up[k] = step > 0 and gives_up(step, excess, earlier[lane], patience)
                        going[lane], earlier[lane] = not given_up[k], excess
            if not going.any():
                break
            invert(z, r, work, factors)
            _dots(numbers, now, r, z)
            _divide(numbers, turn, now, before, going)
            share = gather(numbers, EACH, turn)
            for i in range(n):
                store(p, i, plus(load(z, i), times(share, load(p, i))))
            multiply(z, p, w, terms)
            _dots(numbers, curvature, p, z)
            _divide(numbers, length, now, curvature, going)
            for lane in range(LANES):
                numbers[lane, before] = numbers[lane, now]
            step += 1
        give_group(out, first, u)


@kernel
def _divide(numbers: np.ndarray, out: int, above: int, below: int, going: np.ndarray) -> None:
    for lane in range(LANES):
        usable = going[lane] and numbers[lane, below] != 0
        numbers[lane, out] = numbers[lane, above] / numbers[lane, below] if usable else 0
