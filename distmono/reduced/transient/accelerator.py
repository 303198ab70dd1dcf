"""The accelerator that answers `evolve` for a family, within what its training has shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono.core.arrays import as_numpy, needs_gradient, norm
from distmono.files import tensors
from distmono.problems.family_system import FamilySystem
from distmono.reduced.transient import limiting
from distmono.reduced.transient.answers import Offsets, PencilTree
from distmono.reduced.transient.loads import Loads
from distmono.reduced.transient.pencil import Drive
from distmono.solvers import System
from distmono.solvers.accelerator import Accelerator, Signature, Stored
from distmono.solvers.projection.projected import promoted
from distmono.solvers.stepping.runs import Estimated, Runs
from distmono.trees.cache import LeafCache, read_leaf

_TREE, _MESH = "tree-{}.safetensors", "mesh-{}.safetensors"
_SHORTEST = 0.499  # of the trained step; cutting an interval into equal steps may halve them
_MISFIT = 1e3  # the error that is allowed for, as a multiple of the misfit of a start's load


@dataclass(frozen=True, eq=False)
class OnMesh:
    """The parts of a model that have the mesh's size. Only a field or a start needs them.

    `frame` is an orthonormal basis of the root's space, (rank, unknowns).
    """

    frame: Tensor
    loads: Loads

    def encoded(self) -> bytes:
        loads = self.loads
        own = {"vectors": loads.vectors, "scales": loads.scales, "shares": loads.shares}
        return tensors.encoded({"frame": self.frame} | own)

    @classmethod
    def decoded(cls, content: bytes, device: torch.device) -> "OnMesh":
        parts = {name: part.to(device) for name, part in tensors.decoded(content).items()}
        return cls(parts.pop("frame"), Loads(**parts))


@dataclass(frozen=True, eq=False)
class Transient(Accelerator):
    """Reduced models of a family in time, for steps of about `dt` or longer, up to `duration`.

    Attributes:
        family: The family's `digest_in_time`.
        tree: Holds the one `PencilTree`, and `mesh` the one `OnMesh`, each read on first use.
        departures: The `limiting.departures`, if the family has a maximum principle.
        facts: The ranks, and the root's measured errors, for reports.
    """

    signature: Signature
    family: str
    dt: float
    duration: float
    tree: LeafCache[PencilTree]
    mesh: LeafCache[OnMesh]
    departures: list[float] | None
    facts: dict[str, Any]

    name = "transient"

    def suits(self, system: System) -> bool:
        is_own = isinstance(system, FamilySystem) and system.shares is not None
        return is_own and system.problem.digest_in_time == self.family

    def evolved(self, runs: Runs, rtol: float, field: bool) -> Estimated | None:
        system, starts = runs.system, bool(runs.u0.any())
        # A derivative may leave the space of the loads, where nothing was learned.
        has_open_gradient = needs_gradient(runs.u0) or (starts and system.needs_gradient)
        if not (runs.has_own_capacity and self._covers(runs)) or has_open_gradient:
            return None
        tree = self.tree.get(0, system.device)
        drive, doubt = self._drive(runs, len(tree.root.pencil.loads), starts)
        doubt = doubt + self._departure(drive) + self._at_time_zero(runs, drive)
        doubt = doubt.masked_fill(tree.chart.outside(drive.weights).to(doubt.device), torch.inf)
        hopeful = (doubt < rtol).nonzero()[:, 0]
        if not len(hopeful) or not (starts or tree.root.floors[int(field)] < rtol):
            return None
        start = self._offsets(runs, field)
        y, error, by_root = tree.changes(drive, start, hopeful, rtol - doubt, self._margin(drive))
        if field:
            frame = self.mesh.get(0, system.device).frame
            y, triangle, frame = promoted(y, tree.triangle, frame)
            y = runs.u0[:, None] + y @ triangle @ frame
        elif starts:
            y = start.outputs[:, None] + y
        names = np.array([self.name, f"{self.name}+ancestor"])
        return Estimated(y, error + doubt, names[as_numpy(by_root.long())])

    def _covers(self, runs: Runs) -> bool:
        """Whether the steps are ones that training has resolved."""
        times, lengths, counts = runs.schedule
        lengths, slack = lengths[counts > 0], 1 + 1e-6
        if not len(lengths) or times[-1] > slack * self.duration:
            return False
        # Longer steps than those of training may break a maximum principle that those kept.
        too_long = self.departures is not None and lengths.max() > slack * self.dt
        return lengths.min() >= _SHORTEST * self.dt and not too_long

    def _drive(self, runs: Runs, loads: int, starts: bool) -> tuple[Drive, Tensor]:
        """The drive of the change since the start, and the error that it may itself cause."""
        system, signal = runs.system, runs.signal.stages
        shares, weights = system.shares, system.matrix.parts[0].expand(len(runs), -1)
        assert shares is not None
        mixes = shares[:, None] if signal.shape[2] == 1 else torch.diag_embed(shares)
        mixes = torch.nn.functional.pad(mixes, (0, loads - shares.shape[1]))
        doubt = torch.zeros(len(runs), dtype=torch.float64, device=system.device)
        if starts:
            own = self.mesh.get(0, system.device).loads
            fit, misfit = own.of_start(system.matrix, runs.u0, len(runs))
            mixes = torch.cat([mixes.expand(len(runs), -1, -1), -fit[:, None]], 1)
            signal, doubt = torch.nn.functional.pad(signal, (0, 1), value=1), _MISFIT * misfit
        return Drive(weights, mixes, signal, runs.schedule), doubt

    def _margin(self, drive: Drive) -> float:
        """The factor on the estimates. Shorter steps let a signal be rougher than training's."""
        _, lengths, counts = drive.schedule
        shortening = self.dt / lengths[counts > 0].min()
        if shortening < 1 + 1e-6:
            return 1.0
        _, _, is_rough = limiting.kinds(drive.signal)
        return float(shortening**2) if is_rough else 1.0

    def _departure(self, drive: Drive) -> float:
        if self.departures is None:
            return 0.0
        return float((torch.tensor(self.departures) * limiting.kinds(drive.signal)).sum())

    def _at_time_zero(self, runs: Runs, drive: Drive) -> Tensor | float:
        """Infinity for the runs whose result at time zero is wanted, and may differ from `u0`."""
        if runs.schedule.counts[0] or self.facts["has mass everywhere"]:
            return 0.0
        start = runs.signal.start
        start = torch.nn.functional.pad(start, (0, drive.signal.shape[2] - len(start)), value=1)
        start, mixes = promoted(start, drive.mixes)
        return torch.where(norm(start @ mixes) > 1e-12 * norm(mixes), torch.inf, 0)

    def _offsets(self, runs: Runs, field: bool) -> Offsets:
        u0, outputs = runs.u0.detach(), runs.system.outputs
        seen = u0[:, :0] if outputs is None else outputs(u0)
        if not field:
            return Offsets(seen, None)
        u0, frame = promoted(u0, self.mesh.get(0, u0.device).frame)
        inside = u0 @ frame.mH
        return Offsets(seen, torch.cat([inside, norm(u0 - inside @ frame)[:, None]], 1))

    def info(self) -> dict[str, Any]:
        return {"kind": str(self.signature), "dt": self.dt, "duration": self.duration} | self.facts

    def describe(self) -> dict[str, Any]:
        names = "family", "dt", "duration", "departures", "facts"
        return {name: getattr(self, name) for name in names}

    def contents(self) -> Iterator[tuple[str, bytes]]:
        yield _TREE.format(0), self.tree.read(0)
        yield _MESH.format(0), self.mesh.read(0)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        signature, record, read, _ = stored
        return cls(
            signature=signature,
            family=record["family"],
            dt=float(record["dt"]),
            duration=float(record["duration"]),
            tree=LeafCache(partial(read_leaf, read, _TREE), PencilTree.decoded),
            mesh=LeafCache(partial(read_leaf, read, _MESH), OnMesh.decoded),
            departures=record["departures"],
            facts=record["facts"],
        )
