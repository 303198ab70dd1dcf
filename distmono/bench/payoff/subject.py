"""A family under test, with the model and the SuperLU solves that all its cases share."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from distmono.bench.payoff import families
from distmono.bench.payoff.case import RTOL, UnavailableError, Workbench, require
from distmono.core.arrays import as_numpy
from distmono.job.contest import Contest
from distmono.job.verdict import TEST_SEED
from distmono.model.fitting import fit_coarse
from distmono.model.model import Model
from distmono.problems import Family
from distmono.reduced.bases import ReducedBases
from distmono.solvers import Solution, solve
from distmono.work.timing import CPU, Stopwatch, Timing

ASSEMBLED: dict[str, Callable[[], Family]] = {
    "three-materials": partial(families.sectors, 3),
    "five-materials": partial(families.sectors, 5),
    "nine-materials": partial(families.sectors, 9),
    "sweep": families.sweep,
    "stokes": families.stokes,
    "elasticity": families.elasticity,
}
STORED: dict[str, Callable[[str], Family]] = {
    "thruster": families.thruster,
    "anemometer": families.anemometer,
}

_PEER_SAMPLES, _PEER_SECONDS = 16, 2.0
_WIDE_ROWS = 40  # entries, as in 3D, where SuperLU's default ordering would take minutes to lose
_REHEARSED = 1000  # unknowns


class DirectSolves(NamedTuple):
    """A direct solver's median seconds a system, and its fields for the first test samples."""

    seconds: float
    u: np.ndarray


@dataclass(eq=False)
class Subject:
    """A family, and what has been measured of it. Each part is made when a case first needs it."""

    family: Family

    @classmethod
    def named(cls, name: str, bench: Workbench) -> "Subject":
        def make() -> Subject:
            if name in STORED:
                return cls(STORED[name](bench.data_file(f"families/{name}.mat")))
            require("skfem", "scikit-fem")
            return cls(ASSEMBLED[name]())

        return bench.once(("subject", name), make)

    def weights(self, count: int, seed: int = TEST_SEED) -> np.ndarray:
        """Weights that training has not seen. A smaller `count` gives the first of a larger one."""
        return as_numpy(self.family.weights_for(self.family.draw(count, seed)))

    @cached_property
    def training(self) -> Timing:
        """The CPU time of `fit_coarse` with its verdict and default settings, and its model."""
        _load_kernels(self.family)
        unused = Family.decoded(self.family.encoded())  # No other case's analysis is cached in it.
        with Stopwatch(CPU) as watch:
            model = fit_coarse(unused, rtol=RTOL)
        return Timing(watch.seconds, model)

    @property
    def model(self) -> Model:
        return self.training.result

    @property
    def bases(self) -> ReducedBases:
        (bases,) = self.model.accelerators
        assert isinstance(bases, ReducedBases)
        return bases

    def solve(self, weights: np.ndarray, model: Any, field: bool, rtol: float = RTOL) -> Solution:
        """Do all that a user waits for, from the weights to the verified answers."""
        return solve(self.family.system(weights), rtol=rtol, model=model, field=field)

    @cached_property
    def superlu(self) -> DirectSolves:
        if (found := self.direct("SuperLU")) is None:
            raise UnavailableError("no setting of SuperLU meets the tolerance")
        return found

    def direct(self, name: str) -> DirectSolves | None:
        """Time a peer with its best setting, not counting assembly; None if it has no setting."""
        system = self.family.system(self.weights(_PEER_SAMPLES))
        is_wide = system.matrix.to_scipy(0).nnz > _WIDE_ROWS * system.unknowns
        tried = "symmetric" if name == "SuperLU" and is_wide else ""
        if (tuned := Contest(self.family, {}, rtol=RTOL, tried=tried).tune(name)) is None:
            return None
        watch = Stopwatch(CPU)
        fields: list[np.ndarray] = []
        while len(fields) < len(system) and watch.seconds < _PEER_SECONDS:
            matrix, f = system.matrix.to_scipy(len(fields)), as_numpy(system.f[len(fields)])
            with watch:
                fields.append(tuned[1](matrix, f))
        return DirectSolves(statistics.median(watch.laps), np.array(fields))


def _load_kernels(family: Family) -> None:
    """Train on a corner of the family's matrices, which calls the same kernels in little time."""
    corners = [matrix[:_REHEARSED, :_REHEARSED] for matrix in family.matrices]
    ones = np.ones(corners[0].shape[0])
    weights = family.weights_for(family.draw(1024, 0))[:, : len(corners)]
    small = Family(corners, ones, weights=weights, outputs=ones[None])
    fit_coarse(small, rtol=1e-3, samples=1024, leaves=4, rank=16)
