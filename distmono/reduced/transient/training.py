"""Train a family's model in time: the root on the mesh, and then the leaves inside it."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.problems import sources
from distmono.problems.family import Family
from distmono.problems.weighting import extremes
from distmono.reduced.training import SEED_STREAM, CoarseSettings
from distmono.reduced.transient import limiting
from distmono.reduced.transient.accelerator import OnMesh, Transient
from distmono.reduced.transient.answers import PencilTree
from distmono.reduced.transient.choice import Spread
from distmono.reduced.transient.leaves import LeafFitting
from distmono.reduced.transient.probe import StepResponse
from distmono.reduced.transient.root import RootGrowth
from distmono.solvers import System
from distmono.solvers.accelerator import Signature
from distmono.solvers.projection.projected import promoted
from distmono.trees.cache import LeafCache
from distmono.work.fingerprints import work_name
from distmono.work.runner import Runner, StagedFit

_LEAVES = 16  # unless `leaves` is set
_MOST_LEAVES = 256
_SYSTEMS = 8192  # that are drawn, unless `samples` is set
_EXTREME = 8  # One system in so many lies on the edges of the ranges.
_MOST_SHARED = 4  # times `rank`, for the root
_WITNESSES = 16  # systems on which the maximum principle is watched


def check_in_time(source: object, settings: CoarseSettings) -> None:
    """Raise `InputError` if the settings ask for a model in time of what can have none."""
    if settings.dt is not None and not (isinstance(source, Family) and source.capacity is not None):
        raise InputError("a model in time needs a Family with capacity=, which may be just 1")


def train_transient(family: Any, settings: CoarseSettings, runner: Runner, work: str) -> Transient:
    """Train a `Family` for the steps that `settings` give. Files are kept in the folder `work`."""
    check_in_time(family, settings)
    assert settings.dt is not None
    assert settings.duration is not None
    weights = _training_weights(family, settings)
    stem = files.join(work, work_name("transient", family.digest_in_time, weights, settings))
    fit = _Fit(stem, family, weights, StepResponse(settings.dt, settings.duration), settings)
    runner.train("Fitting the model in time", [StagedFit(f"{stem}.json", fit.run)])
    record = files.read_json(f"{stem}.json")
    _report_a_miss(record["facts"]["root's error"], settings.rtol)
    tree, mesh = ({0: files.read_bytes(f"{stem}-{name}")} for name in ("tree", "mesh"))
    return Transient(
        signature=Signature.of(family.system(weights[:1])),
        family=family.digest_in_time,
        dt=settings.dt,
        duration=settings.duration,
        tree=LeafCache(tree.__getitem__, PencilTree.decoded),
        mesh=LeafCache(mesh.__getitem__, OnMesh.decoded),
        **record,
    )


def _report_a_miss(error: float | None, rtol: float) -> None:
    if error is None or error > 1:
        cause = "Its projection is unstable, as that of a wave written in first order may be."
    elif error > rtol / 2:
        cause = f"Its error is {error:.0e}; a higher rank may lower that."
    else:
        return
    logging.getLogger(__name__).warning(
        f"The model in time cannot reach rtol={rtol:g}, so such runs will go to the mesh. {cause}"
    )


def _training_weights(family: Family, settings: CoarseSettings) -> Tensor:
    """Random weights in a random order, of which some are extreme, (samples, terms and loads)."""
    weighting, seed = family.weighting, sources.own_seed((settings.seed, SEED_STREAM))
    count = max(64, min(settings.samples or _SYSTEMS, _SYSTEMS))
    weights = weighting.weights(weighting.draw(count, seed))
    if (edges := extremes(weighting, len(weights[::_EXTREME]), seed + 1)) is not None:
        weights[::_EXTREME] = edges
    return weights


@dataclass(frozen=True, eq=False)
class _Fit:
    stem: str
    family: Family
    weights: Tensor
    probe: StepResponse
    settings: CoarseSettings

    @torch.no_grad()
    def run(self, device: torch.device) -> None:
        """Train on the CPU, where sparse factors are made whatever the device."""
        family, settings, probe = self.family, self.settings, self.probe
        weights = self.weights[:, : len(family.terms)]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            growth = RootGrowth(family, weights, probe, settings.uniform_start, settings.seed)
            root = growth.grown(settings.rtol, _MOST_SHARED * settings.rank)
            departures = limiting.departures(self._witnesses(root.loads.vectors), probe)
        # Leaves that are far more accurate than their root would only be slower.
        rtol = min(max(settings.rtol, 4 * float(root.floors[0])), 0.1)
        most = min(settings.leaves or _LEAVES, _MOST_LEAVES)
        leaves = LeafFitting(root, weights, probe, rtol, settings.seed).fitted(most)
        frame, triangle = torch.linalg.qr((leaves.turn @ root.vectors).T)
        tree = PencilTree(*leaves[:4], triangle=triangle.T)
        files.write_bytes(f"{self.stem}-tree", tree.encoded())
        files.write_bytes(f"{self.stem}-mesh", OnMesh(frame.T, root.loads).encoded())
        facts = {
            "rank": root.pencil.rank,
            "ranks": [pair.pencil.rank for pair in leaves.pairs],
            "root's error": float(root.floors[0]) if root.floors[0].isfinite() else None,
            "has mass everywhere": bool(family.capacity.diagonal().all()),
        }
        kept = None if departures is None else departures.nan_to_num(1, 1).tolist()
        files.write_json(f"{self.stem}.json", {"facts": facts, "departures": kept})

    def _witnesses(self, loads: Tensor) -> System:
        """Systems from all over the ranges, under each load in turn and under their own."""
        weights = self.weights[Spread(self.weights).farthest(_WITNESSES)]
        system = self.family.system(weights)
        f, loads = promoted(system.f.clone(), loads)
        f[1::2] = loads[torch.arange(_WITNESSES // 2) % len(loads)]
        return system.with_unknowns(f)
