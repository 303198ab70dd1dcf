"""Multigrid by aggregation with K-cycles, after Napov and Notay (2012), and CG around it.

It is for networks of conductances. Aggregates follow the strong ones, in whatever direction they
run, and cells that conduct nothing are no part of the network.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from distmono.backends.numba import sweeps
from distmono.backends.numba.compiler import gives_up
from distmono.backends.numba.graphs import Network
from distmono.backends.numba.sweeps import LowerHalf
from distmono.linalg import Stencil
from distmono.linalg.nullspace import EMPTY
from distmono.work import stopping

_COARSEST = 1500
_ITERATE, _DIRECTION, _IMAGE, _CORRECTION, _WORK, _RESIDUAL = range(6)  # a level's vectors

LevelVectors = list[np.ndarray]
"""The work vectors of each level, (6, nodes + 1). The last entry stands for nodes left out."""


class Aggregation:
    """The hierarchy of one regular network, or of one definite stencil with its null space pinned.

    A call applies one K-cycle to a residual, (n,). The cycle is slightly nonlinear, because of its
    inner Krylov steps. Several threads may use one hierarchy at once.
    """

    def __init__(self, matrix: scipy.sparse.csr_array | Stencil) -> None:
        self._cells: np.ndarray | slice = slice(None)
        if isinstance(matrix, Stencil):
            network = self._conducting(matrix)
        else:
            network = Network.of_matrix(matrix)
        self._halves, self._groups = [LowerHalf.of(network)], list[np.ndarray]()
        while (size := len(network.leak)) > _COARSEST:
            network, groups = network.coarsened(1 / self._halves[-1].inverse)
            if 3 * len(network.leak) > 2 * size:
                raise ArithmeticError("the aggregates do not grow")
            self._halves.append(LowerHalf.of(network))
            self._groups.append(groups)
        self._coarsest = np.copy
        if size:
            self._coarsest = splu(self._halves[-1].to_scipy(), "MMD_AT_PLUS_A").solve
        finest = self._halves[0]
        self._row_scales = finest.inverse / (2 - finest.leak * finest.inverse)

    def _conducting(self, stencil: Stencil) -> Network:
        if stencil.nullspace is None:
            return Network.of_stencil(stencil, np.arange(stencil.size))
        labels = stencil.nullspace.labels[0].numpy(force=True)
        self._cells = np.flatnonzero(labels != EMPTY)
        network = Network.of_stencil(stencil, self._cells)
        own = labels[self._cells]
        floating = np.flatnonzero(own > EMPTY)
        pins = floating[np.unique(own[floating], return_index=True)[1]]
        network.leak[pins] += network.conductances[network.starts[pins]]
        return network

    def __call__(self, residual: np.ndarray) -> np.ndarray:
        space = self._space(residual)
        self._cycle(0, space)
        return self._spread(space[0][_CORRECTION], residual)

    def conjugate_gradients(
        self, f: np.ndarray, goal: np.ndarray, max_steps: int, patience: float
    ) -> tuple[np.ndarray, int, bool]:
        """Solve from zero to one sample's `Goal`. Return `u`, the steps and whether it gave up."""
        space, steps, earlier, given_up = self._space(f), 0, math.inf, False
        for sizes in itertools.islice(self._steps(0, space), max_steps):
            stopping.check()
            with np.errstate(all="ignore"):
                steps, excess = steps + 1, (sizes / goal).max()
            if not 1 < excess < math.inf:
                break
            if steps.bit_count() == 1:
                given_up, earlier = gives_up(steps, excess, earlier, patience), excess
                if given_up:
                    break
        return self._spread(space[0][_ITERATE], f), steps, given_up

    def _space(self, f: np.ndarray) -> LevelVectors:
        space = [np.zeros((6, len(half.leak) + 1)) for half in self._halves]
        space[0][_RESIDUAL, :-1] = f[self._cells]
        return space

    def _spread(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        u = np.zeros_like(like)
        u[self._cells] = values[:-1]
        return u

    def _steps(self, level: int, space: LevelVectors) -> Iterator[tuple[float, float]]:
        """Take steps of flexible CG on a level's residual, and yield its two norms after each."""
        vectors, half, curvature = space[level], self._halves[level], math.inf
        z, w, r = vectors[_CORRECTION, :-1], vectors[_WORK, :-1], vectors[_RESIDUAL, :-1]
        scales = half.inverse if level else self._row_scales
        while len(r):
            self._cycle(level, space)
            energy, slope, overlap = sweeps.multiply(w, z, r, vectors[_IMAGE], half)
            turn = overlap / curvature
            curvature = energy - turn * overlap
            if not 0 < curvature < math.inf:
                return
            yield sweeps.advance(vectors, r, scales, turn, slope / curvature)

    def _cycle(self, level: int, space: LevelVectors) -> None:
        """Turn a level's residual into its correction.

        The next level is solved by two Krylov steps, which make up for the crudeness of piecewise
        constant interpolation, or exactly if it is the coarsest.
        """
        z, work, r = (space[level][row, :-1] for row in (_CORRECTION, _WORK, _RESIDUAL))
        if level == len(self._groups):
            z[:] = self._coarsest(r)
            return
        below, own = space[level + 1], (r, self._groups[level], self._halves[level])
        sweeps.down(z, work, below[_RESIDUAL], *own)
        if level + 1 == len(self._groups):
            self._cycle(level + 1, space)
            sweeps.up(z, work, below[_CORRECTION], *own)
        else:
            below[_ITERATE] = 0
            list(itertools.islice(self._steps(level + 1, space), 2))
            sweeps.up(z, work, below[_ITERATE], *own)
