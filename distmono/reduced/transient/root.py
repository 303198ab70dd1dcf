"""Grow the root's basis from runs on the mesh, until it gets the outputs of new systems right."""

import logging
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.core.errors import InputError
from distmono.linalg import Affine, Terms
from distmono.problems.family import Family
from distmono.reduced.transient.choice import Spread, stage_residuals
from distmono.reduced.transient.loads import Loads
from distmono.reduced.transient.pencil import Pencil, product
from distmono.reduced.transient.probe import StepResponse
from distmono.solvers import System
from distmono.solvers.projection.projected import inner_products
from distmono.solvers.projection.reductor import Reductor, typical_matrix
from distmono.solvers.solution import CONVERGED, complaint
from distmono.solvers.stepping.mesh import on_the_mesh
from distmono.solvers.stepping.runs import Runs
from distmono.solvers.stepping.schedule import GAMMA

_ROUND = 4  # systems that first test the basis, and then extend it
_MOST_ROUNDS = 32
_PASSES = 2
_CANDIDATES = 96  # among which a round chooses
_SAFETY = 3  # on the error of the last rounds, which have few systems
_ON_NEW, _ON_OWN = 0.05, 0.01  # the errors to reach on new systems and on its own, over `rtol`
_MOST_ADJOINTS = 3  # With more outputs, their adjoint runs would cost more vectors than they save.
_MESH_RTOL = 1e-9
_FAINTEST = 1e-12  # of a response; anything less is round-off


class Root(NamedTuple):
    """A basis, (rank, unknowns), with its equations.

    Attributes:
        floors: Bounds on the relative errors that it made on systems that it had not seen: in the
            outputs, and in the field.
        adjoint: Whether it holds the adjoint responses too.
    """

    vectors: Tensor
    pencil: Pencil
    loads: Loads
    floors: Tensor
    adjoint: bool


class RootGrowth:
    """Adds the POD modes of what the basis lacks of a system's step response, until it serves.

    With few outputs it adds those of the adjoint probe too. The outputs' error is then the product
    of two small errors, which matters when an output is a small difference of large values.

    Args:
        weights: Those of the matrix's terms for the systems to choose from, (samples, terms).
    """

    def __init__(
        self, family: Family, weights: Tensor, probe: StepResponse, uniform_start: bool, seed: int
    ) -> None:
        self.family, self.weights, self.probe = family, weights, probe
        self.spread = Spread(weights)
        self.random = torch.Generator().manual_seed(seed)
        rates = torch.full((len(self.weights), 1), 1 / (GAMMA * probe.dt), dtype=torch.float64)
        terms = Terms([*family.matrices, family.capacity])
        self.stages = stages = Affine(
            terms, torch.cat([self.weights, rates], 1), self._system([0]).backend
        )
        self.loads = Loads.of(family, typical_matrix(stages), uniform_start)
        self.reductor = Reductor(stages, self.loads.vectors, exact=False)
        self.metric = ratio(self.loads.scales.new_ones(()), self.loads.scales)
        outputs = family.observer
        self.adjoint = outputs is not None and outputs.count <= _MOST_ADJOINTS
        self.threshold = 0.1

    def grown(self, rtol: float, most: int) -> Root:
        """Grow until `_PASSES` rounds in a row find the basis good, or it has `most` vectors."""
        passed: list[Tensor] = []
        for number in range(_MOST_ROUNDS):
            rows = self._next_systems()
            weights, mixes = self.weights[rows], self._load_mixes(_ROUND)
            f = product(mixes, self.loads.vectors).to(self.reductor.basis.vectors)
            runs = self._probed(self._system(rows).with_unknowns(f), self.family.capacity)
            if self.reductor.rank:
                passed.append(self._errors(weights, mixes, runs, in_field=True))
                is_final = self.reductor.rank >= most or number >= _MOST_ROUNDS - _PASSES
                logging.getLogger(__name__).debug("rank %d: %s", self.reductor.rank, passed[-1])
                if passed[-1][0] <= _ON_NEW * rtol or is_final:
                    if len(passed) == _PASSES:
                        break
                    continue
                passed.clear()
            both = [runs, self._adjoint_runs(rows)] if self.adjoint else [runs]
            self.threshold *= 4  # A richer basis may need less of each new system.
            for k in range(_ROUND):
                self._serve(weights[k, None], mixes[k, None], [one[k] for one in both], rtol, most)
        floors = _SAFETY * torch.stack(passed).amax(0)
        return Root(self.reductor.basis.vectors, self._pencil(), self.loads, floors, self.adjoint)

    def _next_systems(self) -> Tensor:
        """The rows of one system that is far from the others, and of those that look worst.

        The outputs' error is about the residual, times the adjoint's if the basis holds that.
        """
        if not self.reductor.rank:
            return torch.tensor(self.spread.farthest(_ROUND))
        rows = torch.randperm(len(self.weights), generator=self.random)[:_CANDIDATES]
        pencil, vectors, stages = (
            self._pencil(),
            self.reductor.basis.vectors,
            self.stages.select(rows),
        )
        weights, mixes = self.weights[rows], self._load_mixes(len(rows))
        x = pencil.seen(self.probe.drive(weights, mixes), pencil.coordinates)
        scores = stage_residuals(pencil, vectors, stages, mixes, self.loads.vectors, x)
        scores = ratio(scores, norm(product(x, pencil.outputs) if pencil.outputs.numel() else x))
        if self.adjoint:
            mixes, adjoint = self._normal(len(rows), pencil.outputs.shape[1]), pencil.adjoint()
            x = adjoint.seen(self.probe.drive(weights.conj(), mixes), pencil.coordinates)
            scores *= stage_residuals(adjoint, vectors, stages.adjoint(), mixes, self._sensors, x)
        return torch.tensor(self.spread.highest(rows, scores, _ROUND - 1) + self.spread.farthest(1))

    @cached_property
    def _sensors(self) -> Tensor:
        """The adjoint's loads, (outputs, unknowns)."""
        return torch.from_numpy(self.family.outputs.conj().toarray())

    def _system(self, rows: Tensor | list[int]) -> System:
        weights = self.weights[rows]
        spare = self.family.count - weights.shape[1]
        return self.family.system(torch.nn.functional.pad(weights, (0, spare), value=1))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=self.random)

    def _load_mixes(self, count: int) -> Tensor:
        return self.loads.shares * self._normal(count, len(self.loads.shares))

    def _probed(self, system: System, capacity: object) -> Tensor:
        """The frames of the probe on the mesh, (samples, frames, unknowns)."""
        runs = Runs.of(system, 0.0, self.probe.schedule, capacity, self.probe.signal)
        record = on_the_mesh(runs, _MESH_RTOL, field=True, limited=False)
        failed = (record["status"] != CONVERGED) & (record["status"] != "round-off")
        if failed.any():
            raise InputError(f"the family cannot be run in time: {complaint(record['status'])}")
        if not record["y"].isfinite().all():
            raise InputError("the family's runs overflow within that duration; give a shorter one")
        return record["y"]

    def _adjoint_runs(self, rows: Tensor) -> Tensor:
        system, sensors = self._system(rows), self._sensors
        if sensors.is_complex() and not self.reductor.basis.vectors.is_complex():
            sensors = torch.cat([sensors.real, sensors.imag])
        f = product(self._normal(len(rows), len(sensors)), sensors).to(self.reductor.basis.vectors)
        adjoint = system.with_unknowns(f, system.matrix.adjoint())
        return self._probed(adjoint, self.family.capacity.T)

    def _pencil(self) -> Pencil:
        basis, outputs = self.reductor.basis, self.family.observer
        matrices, vectors = basis.equations.matrices, basis.vectors
        return Pencil(
            terms=matrices[:-1],
            mass=matrices[-1],
            loads=basis.equations.loads,
            outputs=vectors[:, :0] if outputs is None else outputs(vectors),
            coordinates=torch.eye(len(vectors), dtype=vectors.dtype),
        )

    def _errors(self, weights: Tensor, mixes: Tensor, runs: Tensor, in_field: bool) -> Tensor:
        """The largest errors of the outputs and, if `in_field`, then of the field.

        If the family has no outputs, the field stands for them.
        """
        pencil, outputs, errors = self._pencil(), self.family.observer, []
        x = pencil.states(self.probe.drive(weights, mixes))
        if outputs is not None:
            wanted = outputs(runs.flatten(0, 1)).unflatten(0, runs.shape[:2])
            errors.append(self.probe.errors(product(x, pencil.outputs), wanted).max())
        if in_field or outputs is None:
            fields = (one[None] @ self.reductor.basis.vectors for one in x)
            each = [self.probe.errors(u, run[None]) for u, run in zip(fields, runs, strict=True)]
            errors.append(torch.cat(each).max())
        return torch.stack([errors[0], errors[-1]])

    def _serve(
        self, weights: Tensor, mixes: Tensor, runs: list[Tensor], rtol: float, most: int
    ) -> None:
        """Add the modes of `runs` that are above the threshold, and lower it until they suffice."""
        strengths, modes = map(torch.cat, zip(*map(self._missing_modes, runs), strict=True))
        waiting = strengths > _FAINTEST
        while self.reductor.rank < most:
            chosen = waiting & (strengths > self.threshold)
            if chosen.any() or not self.reductor.rank:
                self.reductor.add(modes[chosen] if chosen.any() else modes[:1])
                waiting &= ~chosen
            error = self._errors(weights, mixes, runs[0][None], in_field=False)[0]
            if error <= _ON_OWN * rtol or not waiting.any():
                break
            self.threshold /= 2
        self.reductor.truncate(most)

    def _missing_modes(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The POD of the part of a run's responses outside the basis: strengths, and modes."""
        vectors, filters = self.reductor.basis.vectors, self.probe.filters.to(frames.dtype)
        sizes = norm(filters @ (self.metric * frames))
        outside = frames - inner_products(self.metric.square() * frames, vectors) @ vectors
        triangle = torch.linalg.qr((self.metric * outside).T, mode="r").R
        unit = ratio(filters, sizes[:, None, None]).flatten(0, 1)
        mixes, strengths, _ = torch.linalg.svd(unit @ triangle.T, full_matrices=False)
        return strengths, mixes.mH @ unit @ outside
