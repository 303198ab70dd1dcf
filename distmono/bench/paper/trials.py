"""The suite's tasks. Each runs some methods on one batch of unseen systems."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono import files
from distmono.bench.paper import independent
from distmono.bench.paper.cases import PROBLEMS, Cell
from distmono.core.arrays import as_numpy
from distmono.hybrid.examples import ROUND_OFF, Examples
from distmono.hybrid.hybrid import Hybrid
from distmono.job.curves import Curves, contenders, record_curves
from distmono.problems.random_fields import gaussian_field
from distmono.solvers import Correct, Corrector, Method, System
from distmono.solvers.correctors.multigrid import Multigrid
from distmono.work.fingerprints import work_name

INSTANCES = 64
MODES = (1, 5, 10)
TOLERANCE = 1e-8
"""The relative error at which `steps_to_tolerance` and `seconds_to_tolerance` are read."""

DECAYS = {"rough": 0.5, "white": 0.0}
"""The spectral `decay` of `gaussian_field` for each forcing that no network was trained on."""

_PEER_STEPS = 30

Record = dict[str, Any]


@dataclass(frozen=True)
class FourierSolve:
    """A corrector that solves the periodic problem by FFT, with `c` replaced by its mean.

    It is exact for Poisson.
    """

    def prepare(self, system: System) -> Correct:
        assert system.grid is not None
        shape, axes = system.grid.shape, tuple(range(1, system.f.ndim))
        spike = torch.zeros(1, *shape, dtype=torch.float64, device=system.device)
        spike.view(-1)[0] = 1
        laplacian = system.problem.system(
            **dict.fromkeys(system.fields, spike.new_zeros(()))
        ).matrix
        symbol = torch.fft.rfftn(laplacian.apply(spike), dim=axes).real
        if "c" in system.fields:
            symbol = symbol + system.fields["c"].mean(axes, keepdim=True)
        inverse = torch.where(symbol > 1e-12 * symbol.max(), 1 / symbol, 0)
        inverse = inverse.expand(len(system), *inverse.shape[1:])
        return lambda residual, rows: torch.fft.irfftn(
            inverse[rows] * torch.fft.rfftn(residual, dim=axes), shape, axes
        )


@dataclass(frozen=True)
class Trial:
    """A run of a cell's methods or, if `hybrid` is None, of fast classical solvers on its problem.

    Attributes:
        stamp: Identifies the training, so that a stale result on file is not reused.
    """

    cell: Cell
    hybrid: Hybrid | None
    forcing: str
    seed: int
    stamp: str
    folder: str

    def run(self) -> list[Record]:
        """Return a record for each method, read from file if an earlier run finished the trial."""
        inputs = self.cell, self.hybrid is None, self.forcing, self.seed, self.stamp
        path = files.join(self.folder, f"{work_name('trial', *inputs)}.json")
        if not files.exists(path):
            files.write_json(path, self._measure())
        return files.read_json(path)

    def _measure(self) -> list[Record]:
        cell, examples = self.cell, self._examples()
        labels: Record = {"case": cell.case, "problem": cell.problem, "forcing": self.forcing}
        if self.hybrid is None:
            peers: dict[str, Corrector] = {
                "v-cycle": Multigrid("V"),
                "w-cycle": Multigrid("W"),
                "fft": FourierSolve(),
            }
            methods = {name: Method([one], update="plain") for name, one in peers.items()}
            labels |= {"family": "fast", "control": False, "correctors": 1}
            curves = record_curves(methods, examples, _PEER_STEPS, _modes)
        else:
            methods = contenders(self.hybrid, examples, cell.period)
            methods["only"] = methods[cell.classical[-1]]
            labels |= {"family": cell.family, "control": cell.control}
            labels |= {"correctors": len(self.hybrid.names), "network": self.hybrid.blueprint.kind}
            curves = record_curves(
                {n: methods[n] for n in self._names()}, examples, cell.steps, _modes
            )
        return [
            labels
            | {"method": name}
            | _summary(one, len(methods[name].correctors))
            | (self._independent(examples) if name == "only" else {})
            for name, one in curves.items()
        ]

    def _independent(self, examples: Examples) -> Record:
        """The classical corrector's figures on the same forcings, by a separate implementation."""
        cell = self.cell
        if not cell.problem.startswith("poisson") or cell.family not in independent.FAMILIES:
            return {}
        errors = independent.poisson_errors(
            as_numpy(examples.system.fields["f"]), cell.family, cell.steps
        )
        return {
            "independent_error": float(errors[:, -1].mean()),
            "independent_auc": float(errors.sum(1).mean()),
        }

    def _names(self) -> tuple[str, ...]:
        if self.cell.case == "ensemble":
            return "energy", "learned", "oracle"
        if self.cell.control:
            return "hints", "once", "learned", "oracle"
        if self.forcing in DECAYS:
            return "only", "once", "learned", "oracle"
        return "only", "network", "hints", "once", "energy", "learned", "oracle"

    def _examples(self) -> Examples:
        problem = PROBLEMS[self.cell.problem]
        fields = problem.draw(INSTANCES, self.seed)
        if self.forcing in DECAYS:
            rng = np.random.default_rng([self.seed, 1])
            fields["f"] = gaussian_field(problem.grid, INSTANCES, rng, DECAYS[self.forcing])
        return Examples.of(problem.system(**fields))


def _modes(errors: Tensor) -> Tensor:
    """Return the amplitudes of the errors' Fourier `MODES`, (samples, modes).

    The router paper's mode k is the unnormalised DFT at k, or at (k, k) in 2D.
    """
    axes = tuple(range(1, errors.ndim))
    diagonal = [list(MODES) for _ in axes]
    return torch.fft.rfftn(errors, dim=axes)[:, *diagonal].abs()


def _summary(curves: Curves, correctors: int) -> Record:
    """Means over the batch, and the first sample's history for the figures."""
    record: Record = {
        "error": curves.error[:, -1].mean(),
        "auc": curves.auc.mean(),
        "seconds": curves.seconds[-1],
        "error_sd": curves.error[:, -1].std(),
        "auc_sd": curves.auc.std(),
        "residual": curves.residual[:, -1].mean(),
        "residual_auc": curves.residual[:, 1:].sum(1).mean(),
    }
    for k, amplitudes in zip(MODES, curves.probes.unbind(2), strict=True):
        record[f"mode{k}_error"] = amplitudes[:, -1].mean()
        record[f"mode{k}_auc"] = amplitudes[:, 1:].sum(1).mean()
    record = {name: float(value) for name, value in record.items()}
    if correctors > 1:
        # At round-off every choice is as good as another, so those steps are not counted.
        counted = curves.error[:, :-1] > ROUND_OFF * curves.error[:, :1]
        neural = counted & (curves.choices == correctors - 1)
        record["network_steps"] = float(neural.sum(1).double().mean())
    if (steps := curves.steps_to(TOLERANCE)) is not None:
        record |= {
            "steps_to_tolerance": steps,
            "seconds_to_tolerance": float(curves.seconds[steps]),
        }
    return record | {"history": curves.error[0].tolist()}
