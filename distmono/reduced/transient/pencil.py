"""A family's equations in time, projected on a basis, and the SDIRK steps of those."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from distmono import backends
from distmono.linalg import Rows, take
from distmono.solvers.projection.projected import promoted
from distmono.solvers.stepping.schedule import GAMMA, Timetable

_BLOCK_VALUES = 2**18  # in the maps or the states that exist at a time on a CPU
_GPU_BLOCK_VALUES = 2**26


class Drive(NamedTuple):
    """What moves a batch from rest: the right-hand side is `signal @ mixes @ loads`.

    Attributes:
        weights: Those of the matrix's terms, (samples, terms).
        mixes: The share of each load in each channel, (samples or 1, channels, loads).
        signal: Each channel's factor at the two stages of each step, (steps, 2, channels).
    """

    weights: Tensor
    mixes: Tensor
    signal: Tensor
    schedule: Timetable

    def select(self, rows: Rows) -> "Drive":
        return self._replace(weights=self.weights[rows], mixes=take(self.mixes, rows))

    def block_size(self, rank: int) -> int:
        """How many samples a model of this rank should take at a time."""
        most = _BLOCK_VALUES if self.weights.is_cpu else _GPU_BLOCK_VALUES
        return max(1, most // (rank * max(rank, len(self.schedule.times))))


@dataclass(frozen=True, eq=False)
class Pencil:
    """Galerkin's equations `mass dx/dt + sum_q w_q terms[q] x = loads`, for `u = x V`.

    Attributes:
        terms: (terms, rank, rank). `mass` is (rank, rank), and `loads` is (loads, rank).
        outputs: The outputs of each vector of V, (rank, outputs).
        coordinates: Each of those vectors in the root's basis, (rank, its rank).
    """

    terms: Tensor
    mass: Tensor
    loads: Tensor
    outputs: Tensor
    coordinates: Tensor

    @property
    def rank(self) -> int:
        return len(self.mass)

    def inside(self, z: Tensor) -> "Pencil":
        """The equations of the basis `z V`, where `z` is (new rank, rank)."""
        return Pencil(
            terms=z.conj() @ self.terms @ z.T,
            mass=z.conj() @ self.mass @ z.T,
            loads=self.loads @ z.mH,
            outputs=z.to(self.outputs.dtype) @ self.outputs,
            coordinates=z @ self.coordinates,
        )

    def truncated(self, rank: int) -> "Pencil":
        """The equations of the first `rank` vectors."""
        return Pencil(
            terms=self.terms[:, :rank, :rank].contiguous(),
            mass=self.mass[:rank, :rank],
            loads=self.loads[:, :rank],
            outputs=self.outputs[:rank],
            coordinates=self.coordinates[:rank],
        )

    def turned(self, turn: Tensor) -> "Pencil":
        """The same model, once the root's basis has been multiplied by the unitary `turn`."""
        return replace(self, coordinates=self.coordinates @ turn.mH)

    def adjoint(self) -> "Pencil":
        """The equations whose loads are the outputs. They take the conjugate weights."""
        loads = self.outputs.mH
        return Pencil(self.terms.mH, self.mass.mH, loads, self.loads.mH, self.coordinates)

    def states(self, drive: Drive) -> Tensor:
        """Take the steps from rest, and return x at the times, (samples, times, rank).

        With S the stage matrix, `K = S^-1 rate mass` and `b = S^-1 f`, the first stage is
        `K x + b1`. The step is then `x -> ((1 - c) K + c K K) x + c K b1 + b2`, with
        `c = 1 / GAMMA - 1`. All of these are held transposed, to act on rows.
        """
        terms, mass, loads, weights, mixes, signal = promoted(
            self.terms, self.mass, self.loads, drive.weights, drive.mixes, drive.signal
        )
        count, c = len(weights), 1 / GAMMA - 1
        matrices = torch.tensordot(weights, terms, 1)
        f = (mixes @ loads).expand(count, -1, -1)
        recur, x, kept = backends.for_device(mass.device).recur, f.new_zeros(count, self.rank), []
        rest = x
        for stretch in drive.schedule.stretches():
            inertia = stretch.rate * mass
            sides = torch.cat([inertia.T.expand(count, -1, -1), f], 1)
            solved = torch.linalg.solve_ex(matrices + inertia, sides.mT).result.mT
            k, b = solved[:, : self.rank], solved[:, self.rank :]
            maps, gains = torch.baddbmm(k, k, k, beta=1 - c, alpha=c), torch.cat([c * b @ k, b], 1)
            kept.append(recur(maps, gains, signal[stretch.steps].flatten(1), x, stretch.kept))
            x = kept[-1][:, -1]
        return drive.schedule.at_times(lambda: rest, kept)

    def seen(self, drive: Drive, view: Tensor) -> Tensor:
        """Return `x @ view` at the times, without keeping all the samples' x at once."""
        blocks = torch.arange(len(drive.weights)).split(drive.block_size(self.rank))
        return torch.cat([product(self.states(drive.select(rows)), view) for rows in blocks])

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class NestedPair:
    """A model, and the `lesser` rank at which it is cut off to estimate its error.

    The gap between the two is about the error of the lesser, and so usually exceeds that of the
    greater. It cannot show what both lack. So the estimate adds `floors`, which bound the errors
    that the greater made in training, in the outputs and in the field.
    """

    pencil: Pencil
    lesser: int
    floors: Tensor

    @cached_property
    def lesser_pencil(self) -> Pencil:
        return self.pencil.truncated(self.lesser)

    def tensors(self) -> dict[str, Tensor]:
        return self.pencil.tensors() | {"lesser": torch.tensor(self.lesser), "floors": self.floors}

    @classmethod
    def restore(cls, parts: Mapping[str, Tensor]) -> "NestedPair":
        pencil = Pencil(*(parts[field.name] for field in fields(Pencil)))
        return cls(pencil, int(parts["lesser"]), parts["floors"])


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, of which either may be complex."""
    return torch.matmul(*promoted(a, b))
