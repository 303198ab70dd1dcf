"""A basis that is learned from the systems that it is asked to solve.

Each round tries the basis on a few systems, solves for the errors of the worst on the mesh, and
adds them. Nothing reads a clock, and the dense algebra runs in blocks of a fixed size on one thread
each, so the same calls give the same bits.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmono.backends import Host
from distmono.core.arrays import as_numpy, norm
from distmono.linalg import Affine, Matrix
from distmono.linalg.outputs import Outputs
from distmono.solvers import blocks
from distmono.solvers.correctors.shared_factors import LANES
from distmono.solvers.projection import costs
from distmono.solvers.projection.basis import Basis
from distmono.solvers.projection.estimator import Invert
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.solvers.projection.outlook import Outlook
from distmono.solvers.projection.reductor import Reductor
from distmono.solvers.projection.residuals import Yardstick, row_scales

_FIRST_WAVE, _GROWTH, _LARGEST_WAVE = 1024, 8, 65536
_FEWEST_PROBED, _MOST_PROBED = 16, 48
_MISSES_WORTH_A_ROUND = LANES  # Fewer are solved on the mesh in the time of one round.
_TOO_RARE = 0.08  # Misses as rare as this are found sooner by trying the whole wave.
_LEAST_CHECK = 8  # A check of fewer samples on the mesh takes as long as one of this many.
_PASSES = 2  # It also forms the residual, and so costs this many checks by a kernel.
_DERIVATIVES, _FAR = 2, 100  # of each solution, while residuals exceed so many times `rtol`
_IDLE_ROUNDS = 4  # in which the share of misses does not fall


class Query(NamedTuple):
    """A batch of a family, and what is asked of it.

    Attributes:
        shares: The weights of the terms of `f`, (samples or 1, loads).
        out: Takes the fields or, if `field` is false, the outputs: (samples, unknowns or outputs).
        horizon: How many systems are expected in all, in this call and in later ones.
        classical: The modelled cost of one system on the mesh.
        inverse: `inverse(matrices, f)` gives what solves on the mesh, for `f` and others like it.
    """

    matrices: Affine
    shares: Tensor
    rtol: float
    field: bool
    out: Tensor
    horizon: int
    classical: float
    inverse: Callable[[Matrix, Tensor], Invert]


class Reply(NamedTuple):
    """For each sample: whether `out` has its answer, `|f - A u| / |f|`, and if that will do."""

    answered: np.ndarray
    residual: np.ndarray
    converged: np.ndarray


class Glance(NamedTuple):
    """A few verified samples' coefficients `x` in the first of the `vectors`, and residuals.

    `outputs` are those of each of these vectors, (outputs, rank).
    """

    x: np.ndarray
    residual: np.ndarray
    vectors: Tensor
    outputs: Tensor

    def fields(self) -> np.ndarray:
        u = np.empty((len(self.x), self.vectors.shape[1]), self.x.dtype)
        Host.combine(u, self.x, self.vectors.numpy())
        return u


class OnlineBasis:
    """The growing basis of one family, on the CPU. Several threads may ask it at once.

    Residuals are computed on the mesh, until that has cost as much as the triangles that give them
    without it. Those serve the vectors that the basis had then, and are renewed by the same rule.
    """

    def __init__(
        self, matrices: Affine, loads: Tensor, outputs: Outputs | None, most_bytes: int
    ) -> None:
        self.loads, self.outputs = loads, outputs
        self.dtype = loads.numpy().dtype
        self._reductor = Reductor(matrices, loads)
        self._yardstick = Yardstick.of(self._reductor.typical, loads)
        self._scales = row_scales(self._reductor.typical)
        self._outlook = Outlook(self._reductor.typical, len(loads), most_bytes)
        self._solved = matrices.weights.detach()[:0]
        self._meshless: Hierarchy | None = None
        self._checks_on_the_mesh, self._lock = 0, threading.Lock()

    @property
    def basis(self) -> Basis:
        return self._reductor.basis

    @property
    def nbytes(self) -> int:
        """The memory that it holds: the vectors twice, since they are kept in two norms."""
        small = 0 if self._meshless is None else 4 * self._meshless.root.nbytes
        return 2 * self.basis.vectors.nbytes + small

    def answer(self, query: Query) -> Reply:
        """Answer what the basis can, after letting it grow for as long as that promises to pay."""
        count = len(query.out)
        reply = Reply(np.zeros(count, bool), np.full(count, np.inf), np.zeros(count, bool))
        work, left = _Work(query, reply, _table(query)), query.horizon
        with self._lock, torch.no_grad():
            for wave in _waves(count):
                if not self._is_promising(query, left):
                    break
                missed = self._try(work, wave)
                self._outlook.count(len(wave) - len(missed), len(wave))
                self._learn(work, missed, left / len(wave), left)
                left -= len(wave)
        return reply

    def at_once(self, table: np.ndarray, rtol: float) -> Glance | None:
        """Answer a few rows of weights and shares by the kernel alone, if all meet `rtol`."""
        model = self._meshless
        if model is None or table.dtype != self.dtype:
            return None
        x, relative, _ = model.by_kernel(table, np.zeros(len(table), np.int64), math.inf, True)
        if not relative[:, 1].max() <= rtol:
            return None
        self._outlook.count(len(table), len(table))
        return Glance(x, relative[:, 0], self.basis.vectors, model.root.outputs)

    def _learn(self, work: "_Work", missed: np.ndarray, weight: float, left: int) -> None:
        """Grow the basis and try it on `missed`, until too few of those are left or none gain."""
        while len(missed):
            solved = _on_one_thread(self._grow, work, missed, weight, left)
            if not len(solved):
                return
            if not self._is_promising(work.query, left):
                self._try(work, solved)
                return
            before, missed = missed, self._try(work, missed)
            if 2 * len(missed) > len(before):
                return

    def _is_promising(self, query: Query, left: int) -> bool:
        return self._outlook.pays(query.rtol, query.classical, left, len(query.out))

    def _try(self, work: "_Work", rows: np.ndarray) -> np.ndarray:
        """Answer the samples `rows`, and return those that miss the tolerance."""
        rank = self._reductor.rank
        if self._meshless is not None:
            rows = self._without_the_mesh(work, rows, self._meshless)
        tried_rank = 0 if self._meshless is None else self._meshless.root.rank
        if not len(rows) or rank == tried_rank:
            return rows
        self._checks_on_the_mesh += max(_LEAST_CHECK, len(rows))
        typical = self._reductor.typical
        if self._checks_on_the_mesh * _PASSES * costs.verification(typical) > costs.triangles(
            typical, rank
        ):
            made = _on_one_thread(Hierarchy.spanning, self.basis, typical, self.loads, self.outputs)
            self._meshless, self._checks_on_the_mesh = made, 0
            return self._without_the_mesh(work, rows, made)

        def check(some: np.ndarray) -> None:
            u, _, relative = self._on_the_mesh(work, some)
            if not work.query.field:
                assert self.outputs is not None
                u = self.outputs(u)
            work.query.out[some] = u
            work.record(some, as_numpy(relative))

        pieces = [rows[own] for own in blocks.split_evenly(len(rows), typical.size)]
        blocks.run_all(check, pieces, pooled=True)
        return rows[~work.reply.converged[rows]]

    def _without_the_mesh(self, work: "_Work", rows: np.ndarray, model: Hierarchy) -> np.ndarray:
        query, nodes = work.query, np.zeros(len(rows), np.int64)
        y, relative, _ = model.by_kernel(work.table[rows], nodes, math.inf, query.field)
        if query.field:
            _expand(query.out, rows, torch.from_numpy(y), self.basis.vectors[: model.root.rank])
        else:
            query.out.numpy()[rows] = y
        work.record(rows, relative)
        return rows[~work.reply.converged[rows]]

    def _on_the_mesh(self, work: "_Work", rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The basis's solutions, their residuals, and the `Yardstick.relative` norms of those."""
        matrices, shares = work.select(rows)
        f = residual = shares @ self.loads.to(shares.dtype)
        u = torch.zeros_like(f)
        if self._reductor.rank:
            x = self.basis.equations.coefficients(matrices.weights, shares)
            u = self.basis.expand(x.nan_to_num(0, 0, 0))
            residual = f - matrices.apply(u)
        norms = torch.stack([norm(residual), norm(self._scales * residual)], 1)
        return u, residual, self._yardstick.relative(norms, matrices.weights, shares)

    def _grow(self, work: "_Work", missed: np.ndarray, weight: float, left: int) -> np.ndarray:
        """Learn from the samples `missed`, each of which stands for `weight` of those `left`.

        Returns the samples that were solved on the mesh.
        """
        query, solved = work.query, [missed[:0]]
        missing = [1.0]  # after each round, the share of the probed samples that still miss
        order, start = np.random.default_rng(0).permutation(missed), 0
        while (
            missing[-1] * len(missed) * weight > _MISSES_WORTH_A_ROUND
            and missing[-1] > _TOO_RARE
            and self._is_promising(query, left)
            and self._outlook.has_room(self._reductor.rank, query.classical, len(query.out))
        ):
            to_fill_the_lanes = int(LANES / missing[-1])
            size = min(len(missed), _MOST_PROBED, max(_FEWEST_PROBED, to_fill_the_lanes))
            rows, start = order[(start + np.arange(size)) % len(order)], start + size
            u, residual, relative = self._on_the_mesh(work, rows)
            judged = relative[:, 1].nan_to_num(math.inf, math.inf)
            worst = judged.argsort(descending=True, stable=True)[:LANES]
            worst = worst[judged[worst] > query.rtol]
            missing.append(float((judged > query.rtol).double().mean()))
            if len(worst):
                solved.append(rows[as_numpy(worst)])
                matrices = work.select(solved[-1])[0]
                vectors = self._snapshots(query, matrices, u[worst], residual[worst], judged[worst])
                vectors = vectors[: self._outlook.most - self._reductor.rank]
                self._reductor.add(vectors)
                self._outlook.note(as_numpy(judged), len(vectors))
            if len(worst) == len(missed) or _is_idle(missing):
                break
        return np.unique(np.concatenate(solved))

    def _snapshots(
        self, query: Query, matrices: Affine, u: Tensor, residual: Tensor, judged: Tensor
    ) -> Tensor:
        """The errors of the solutions `u` and, while those are large, some derivatives.

        A derivative needs no new factors. It is taken towards the weights of another system that
        was solved, so that it stays among those that occur.
        """
        invert = query.inverse(matrices, residual)
        # An error needs only the digits that bring its own system within the tolerance.
        rtol = min(1e-2, max(1e-10, 0.03 * query.rtol / float(judged.max())))
        found = [invert(residual, rtol)]
        self._solved = torch.cat([self._solved[-_DERIVATIVES:], matrices.weights])
        if judged.min() > _FAR * query.rtol and len(self._solved) > _DERIVATIVES:
            for shift in range(1, _DERIVATIVES + 1):
                others = self._solved.roll(shift, 0)[-len(u) :]
                change = matrices.with_parts([others - matrices.weights])
                found.append(invert(change.apply(u + found[0]), rtol))
        return torch.cat(found)


class _Work(NamedTuple):
    """One call's query and reply. `table` holds the weights and then the shares."""

    query: Query
    reply: Reply
    table: np.ndarray

    def select(self, rows: np.ndarray) -> tuple[Affine, Tensor]:
        matrices, shares = self.query.matrices, self.query.shares.detach()
        own = matrices.with_parts([matrices.weights.detach()[rows]])
        return own, shares.expand(matrices.samples, -1)[rows]

    def record(self, rows: np.ndarray, relative: np.ndarray) -> None:
        self.reply.answered[rows] = np.isfinite(relative[:, 1])
        self.reply.residual[rows] = relative[:, 0]
        self.reply.converged[rows] = relative[:, 1] <= self.query.rtol


def _table(query: Query) -> np.ndarray:
    weights, shares = as_numpy(query.matrices.weights), as_numpy(query.shares)
    terms = weights.shape[1]
    table = np.empty((len(weights), terms + shares.shape[1]), query.out.numpy().dtype)
    table[:, :terms], table[:, terms:] = weights, shares
    return table


def _waves(count: int) -> Iterator[np.ndarray]:
    """Split a batch into random parts of growing size, so that a sweep is sampled as a whole."""
    if count <= _FIRST_WAVE:
        yield np.arange(count)
        return
    order, start, size = np.random.default_rng(0).permutation(count), 0, _FIRST_WAVE
    while start < count:
        yield np.sort(order[start : start + size])
        start, size = start + size, min(_LARGEST_WAVE, _GROWTH * size)


def _is_idle(missing: list[float]) -> bool:
    """Whether the last systems resist, as those do whose residuals are round-off."""
    before, lately = missing[:-_IDLE_ROUNDS], missing[-_IDLE_ROUNDS:]
    return min(before, default=1) < 0.5 and min(lately) >= min(before)


def _expand(out: Tensor, rows: np.ndarray, x: Tensor, vectors: Tensor) -> None:
    """Set `out[rows] = x @ vectors`."""
    if len(rows) < LANES:
        u = np.empty((len(rows), out.shape[1]), out.numpy().dtype)
        Host.combine(u, x.numpy(), vectors.numpy())
        out.numpy()[rows] = u
        return

    def expand(own: slice) -> None:
        first, last = int(rows[own.start]), int(rows[own.stop - 1])
        are_consecutive = last + 1 - first == own.stop - own.start
        if are_consecutive:
            torch.mm(x[own], vectors, out=out[first : last + 1])
        else:
            out[rows[own]] = x[own] @ vectors

    blocks.run_all(expand, blocks.split_evenly(len(rows), vectors.shape[1]), pooled=True)


def _on_one_thread(work: Callable[..., Any], *arguments: Any) -> Any:
    return blocks.run_all(lambda given: work(*given), [arguments], pooled=True)[0]
