"""The two stages that train a hybrid solver: its neural corrector, and then its router."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from distmono import files
from distmono.hybrid.classical import classical
from distmono.hybrid.corrector import NeuralCorrector
from distmono.hybrid.examples import Examples
from distmono.hybrid.fit_corrector import blueprint_for, fit_corrector
from distmono.hybrid.fit_router import fit_router
from distmono.hybrid.hybrid import (
    Hybrid,
    corrector_weights,
    describe_corrector,
    restore_corrector,
    restore_router,
)
from distmono.hybrid.settings import CorrectorSettings, HybridSettings, RouterSettings
from distmono.networks import weights
from distmono.problems import sources
from distmono.problems.sources import Source
from distmono.solvers.accelerator import Signature
from distmono.work.fingerprints import work_name
from distmono.work.runner import Runner, StagedFit


@dataclass(frozen=True)
class Plan:
    """One hybrid solver to train.

    Attributes:
        source: A problem, whose random fields give the systems, or a user's own systems.
        partners: The classical correctors of the roll-outs that the network is fitted to, if they
            are not the router's. Plans that differ only in their routers share one network.
    """

    source: Source
    settings: HybridSettings
    partners: tuple[str, ...] | None = None


def train_hybrid(source: Source, settings: HybridSettings, runner: Runner, folder: str) -> Hybrid:
    """Train one hybrid solver. Finished fits in the work `folder`, which may be a URI, are kept."""
    return train_hybrids([Plan(source, settings)], runner, folder)[0]


def train_hybrids(plans: Sequence[Plan], runner: Runner, folder: str) -> list[Hybrid]:
    """Train every plan's corrector side by side, and then every router."""
    each = [_Fits(plan, files.absolute(folder)) for plan in plans]
    for label, fits in (
        ("Training correctors", [one.corrector_fit() for one in each]),
        ("Training routers", [one.router_fit() for one in each]),
    ):
        runner.train(label, list({fit.output: fit for fit in fits}.values()))
    return [one.hybrid() for one in each]


class _Fits:
    """A plan's two fits. Their files are named by what they depend on, so none is ever stale."""

    def __init__(self, plan: Plan, folder: str) -> None:
        sources.check(plan.source)
        self.source, self.settings, self.folder = plan.source, plan.settings, folder
        self.partners = plan.partners or self.settings.classical
        # Whatever would fail in a worker should fail here, before any work.
        trial = sources.draw(self.source, min(2, self.settings.corrector.samples), (0,))
        for name in {*self.partners, *self.settings.classical}:
            classical(name).prepare(trial)
        self.blueprint = blueprint_for(trial, self.settings.corrector)
        self.blueprint.build()
        self.signature = Signature.of(trial)

    @cached_property
    def _corrector(self) -> str:
        own = self.settings.corrector, self.partners, self.settings.seed
        return work_name("corrector", sources.identity(self.source), *own)

    @cached_property
    def _router(self) -> str:
        return work_name("router", self._corrector, self.settings.router, self.settings.classical)

    def corrector_fit(self) -> StagedFit:
        cost = self.signature.size * self.settings.corrector.steps
        return StagedFit(self._file(self._corrector, "json"), self._fit_corrector, cost)

    def router_fit(self) -> StagedFit:
        # The LSTM's share of the work does not grow with the system.
        return StagedFit(
            self._file(self._router, "json"), self._fit_router, 1000 + self.signature.size
        )

    def hybrid(self) -> Hybrid:
        record = files.read_json(self._file(self._router, "json"))["router"]
        return Hybrid(
            self.signature,
            self.settings.classical,
            self.blueprint,
            self._load_corrector(),
            restore_router(record, files.read_tensors(self._file(self._router, "safetensors"))),
        )

    def _fit_corrector(self, device: torch.device) -> None:
        settings = self.settings.corrector
        partners = [classical(name) for name in self.partners]
        training, validation = self._examples(settings, 0, device)
        corrector, left = fit_corrector(
            self.blueprint, partners, training, validation, settings, self.settings.seed, device
        )
        files.write_tensors(
            self._file(self._corrector, "safetensors"), corrector_weights(corrector)
        )
        record = {"corrector": describe_corrector(corrector), "error_left": left}
        files.write_json(self._file(self._corrector, "json"), record)

    def _fit_router(self, device: torch.device) -> None:
        settings = self.settings.router
        ensemble = [*map(classical, self.settings.classical), self._load_corrector()]
        training, validation = self._examples(settings, 1, device)
        router, _ = fit_router(ensemble, training, validation, settings, self.settings.seed, device)
        files.write_tensors(self._file(self._router, "safetensors"), weights(router.scorer))
        files.write_json(self._file(self._router, "json"), {"router": router.scorer.describe()})

    def _load_corrector(self) -> NeuralCorrector:
        record = files.read_json(self._file(self._corrector, "json"))["corrector"]
        tensors = files.read_tensors(self._file(self._corrector, "safetensors"))
        return restore_corrector(self.blueprint, record, tensors)

    def _examples(
        self, settings: CorrectorSettings | RouterSettings, stage: int, device: torch.device
    ) -> list[Examples]:
        # The router gets systems of its own, on which the network is no better than it will be.
        seed = self.settings.seed, stage
        return [
            Examples.of(sources.draw(self.source, count, seed, held_out).to(device))
            for count, held_out in ((settings.samples, False), (settings.validation, True))
        ]

    def _file(self, stem: str, extension: str) -> str:
        return files.join(self.folder, f"{stem}.{extension}")
