"""The tensor interface to the Triton multigrid kernel.

Many systems take one launch, in which each has a thread block to itself. A few large systems would
then leave most of the GPU idle, so they are *tiled*: an instruction on a large level is a launch of
its own over many blocks, and consecutive small levels share one launch.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from distmono.backends.outcome import FusedSolve, Goal, Iterates
from distmono.backends.torch import multigrid as reference
from distmono.backends.triton import conjugate, machine
from distmono.backends.triton.program import Program, program
from distmono.backends.triton.stencils import handed, launching_on, suits, wrap_bits
from distmono.core.arrays import norm, per_sample, ratio
from distmono.core.devices import resident_array
from distmono.linalg.matrix import Product, Rows, take
from distmono.linalg.stencil import Stencil

BLOCK, WARPS = 512, 8
SMALL = 4096
"""The number of points that one thread block processes in about the time of a launch."""

_MOST_TILES = 1024
_FILLS_A_GPU = 256  # blocks of threads


def multigrid_cycle(matrix: Stencil, visits: int) -> Product:
    if not suits(matrix):
        return reference.multigrid_cycle(matrix, visits)
    code = program(matrix.grid, matrix.shift is not None, visits, False)
    tables = torch.empty(matrix.samples, code.tables, dtype=torch.float32, device=matrix.device)
    launcher = _Launcher(code, matrix, tables)
    launcher.run(0, code.loop, launcher.owners, tables)

    def correct(residual: Tensor, rows: Rows) -> Tensor:
        owners = take(launcher.owners, rows).expand(len(residual)).contiguous()
        vectors, size = tables.new_empty(len(residual), code.vectors), norm(residual)
        vectors[:, code.f : code.f + matrix.size] = ratio(residual.flatten(1), size[:, None])
        launcher.run(code.loop, len(code.instructions), owners, vectors)
        unit = vectors[:, code.x : code.x + matrix.size].reshape(residual.shape)
        return per_sample(size * launcher.gauges[owners], unit) * unit

    return correct


def multigrid_cg(like: Stencil) -> FusedSolve | None:
    """Return a solve by multigrid-preconditioned CG, for any stencil on the grid of `like`.

    It is None if the kernels do not support the stencil.
    """
    return _solve if suits(like) else None


def _solve(matrix: Stencil, f: Tensor, goal: Goal) -> Iterates:
    code, count = program(matrix.grid, matrix.shift is not None, 1, True), len(f)
    memory, end = f.new_empty(count, code.vectors, dtype=torch.float32), len(code.instructions)
    launcher, (u, r, q) = _Launcher(code, matrix, memory), (f.new_empty(f.shape) for _ in range(3))
    tiled = _tiles(matrix.size, count) > 1
    width = conjugate.SCALARS.value + conjugate.SUMS.value * (_MOST_TILES if tiled else 1)
    state, limits = f.new_empty(count, width), (goal.sizes, goal.max_steps)
    batch = f.contiguous(), u, r, q, state, *(limit.contiguous() for limit in limits)
    given = launcher.owners, memory, batch, goal.patience
    if tiled:
        launcher.run(0, code.loop, *given)
        while state[:, conjugate.GOING.value].any():
            launcher.run(code.loop, end, *given)
    else:
        launcher.run(0, end, *given, repeats=True)
    return Iterates(
        u, state[:, conjugate.STEPS.value].long(), state[:, conjugate.GIVEN_UP.value] != 0
    )


def _tiles(unknowns: int, systems: int) -> int:
    if systems >= _FILLS_A_GPU or unknowns <= SMALL * max(4, systems / 8):
        return 1
    return min(_MOST_TILES, triton.cdiv(unknowns, BLOCK))


class _Launcher:
    """Launches ranges of a program's instructions, for matrices with a row of `tables` each.

    Attributes:
        gauges: The factor that scales each matrix's entries to about one in its tables, (samples,).
    """

    def __init__(self, code: Program, matrix: Stencil, tables: Tensor) -> None:
        self._code, self._matrix, self._tables = code, matrix, tables
        self._parts = handed(matrix.faces, matrix.shift)
        typical = sum(part.detach().flatten(1).mean(1) for part in matrix.parts)
        self.gauges = (
            (1 / torch.as_tensor(typical)).nan_to_num(1, 1).expand(len(tables)).contiguous()
        )
        self.owners = torch.arange(len(tables), device=tables.device)

    def run(
        self,
        first: int,
        last: int,
        owners: Tensor,
        memory: Tensor,
        batch: Sequence[Tensor] = (),
        patience: float = math.inf,
        repeats: bool = False,
    ) -> None:
        """Launch the instructions from `first` up to `last`, for each row of `memory`.

        `owners` gives each row's matrix. `batch` holds the arrays of conjugate gradients; without
        it, no instruction is conditional. With `repeats`, the kernel loops until each system stops.
        """
        code, matrix, tiles = self._code, self._matrix, _tiles(self._matrix.size, len(memory))
        never, words = len(code.instructions) + 1, resident_array(code.words, memory.device)
        jumps = code.loop if batch else never, last if repeats else never
        data = (
            *(self._tables, self._tables.stride(0), owners, memory, memory.stride(0)),
            *(
                *self._parts,
                self.gauges,
                tuple(batch or [self.gauges] * 6 + [owners]),
                float(patience),
            ),
            *(matrix.size, wrap_bits(matrix.periodic), tiles, len(matrix.shape)),
            *(matrix.shift is not None, BLOCK, _MOST_TILES if tiles > 1 else 1),
        )
        with launching_on(memory.device):
            for start, stop, spread in self._launches(first, last, tiles):
                only = int(code.instructions[start].op) if spread > 1 else 0
                # With two points a thread, the whole kernel in 3D would take most of the registers.
                warps = WARPS * 2 if len(matrix.shape) == 3 and not only else WARPS
                machine.run[len(memory), spread](
                    words, start, stop, *jumps, *data, only, num_warps=warps, num_stages=1
                )

    def _launches(self, first: int, last: int, tiles: int) -> list[tuple[int, int, int]]:
        """Group instructions into launches. Return (start, stop, tiles) for each."""
        sizes, found = [one.size for one in self._code.instructions], []
        for large, group in itertools.groupby(
            range(first, last), lambda at: tiles > 1 and sizes[at] > SMALL
        ):
            own = list(group)
            if large:
                found += [(at, at + 1, min(tiles, triton.cdiv(sizes[at], BLOCK))) for at in own]
            else:
                found.append((own[0], own[-1] + 1, 1))
        return found
