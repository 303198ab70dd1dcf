"""A wrapper that makes any network a corrector, by normalising the residual."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distmono.core.arrays import norm, per_sample, ratio
from distmono.core.devices import resident
from distmono.core.errors import InputError
from distmono.hybrid.linear import LinearNetwork
from distmono.linalg import Rows, take
from distmono.problems.grid_system import GridSystem
from distmono.solvers import Correct, System


@dataclass(frozen=True, eq=False)
class NeuralCorrector:
    """Applies a network `G` as `gain * s * G(r / s)`, where `s` normalises the residual `r`.

    A network is accurate only on inputs like those it was fitted to, and residuals shrink by
    orders of magnitude. Scaled, it is as useful at the last step as at the first.

    Args:
        network: Maps (batch, channels, *grid.shape) in single precision to a correction, with or
            without its axis of channels. The residual is the first channel, or the first two if it
            is complex. A system without a grid counts as a line of unknowns.
        size: The root mean square of the residuals that the network expects.
        gain: Multiplies its output.
        coefficients: The fields that follow the residual, each with the mean and the spread that
            standardise it. Without a grid the one field is the matrix's "diagonal".
    """

    network: Callable[[Tensor], Tensor]
    size: float = 1.0
    gain: float = 1.0
    coefficients: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def prepare(self, system: System) -> Correct:
        network = resident(self.network, system.matrix.device)
        context = self.context(system)
        if isinstance(network, LinearNetwork):
            with torch.no_grad():
                context = network.gates(context)

        @torch.no_grad()
        def correct(residual: Tensor, rows: Rows) -> Tensor:
            x, scale = self.scaled(system, residual)
            if isinstance(network, LinearNetwork):
                y = network.correct(x, take(context, rows))
            else:
                y = network(joined(x, take(context, rows)))
            if y.numel() != x.numel():
                raise InputError(
                    f"the network answers with shape {tuple(y.shape)}, not {tuple(x.shape)}"
                )
            return per_sample(self.gain * scale, residual) * _unknowns(system, y.reshape(x.shape))

        return correct

    def scaled(self, system: System, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised residuals, (samples, 1 or 2, *grid), and their divisors, (samples,)."""
        scale = norm(residual) / (self.size * math.sqrt(system.matrix.size))
        shrink = per_sample(ratio(torch.ones_like(scale), scale), residual)
        return channels(system, shrink * residual), scale

    def context(self, system: System) -> Tensor:
        """The standardised coefficient fields, (samples or 1, channels, *grid.shape)."""
        fields = coefficients_of(system)
        if missing := self.coefficients.keys() - fields.keys():
            raise InputError(f"the network needs {', '.join(missing)}, which the system lacks")
        shape = system.matrix.shape if system.grid is None else system.grid.shape
        parts = [torch.empty(1, 0, *shape, device=system.matrix.device)]
        for name, (mean, spread) in self.coefficients.items():
            parts.append(_real((fields[name].detach() - mean) / spread))
        return joined(*parts)


def coefficients_of(system: System) -> dict[str, Tensor]:
    """A system's coefficient fields by name or, without a grid, the diagonal of its matrix."""
    if system.grid is None:
        return {"diagonal": system.matrix.diagonal()}
    return {name: values for name, values in system.fields.items() if name != "f"}


def channels(system: System, unknowns: Tensor) -> Tensor:
    """Unknowns in a network's layout: float32 (samples, 1, *grid), or 2 channels if complex."""
    return _real(system.on_grid(unknowns) if isinstance(system, GridSystem) else unknowns)


def joined(*parts: Tensor) -> Tensor:
    """Concatenate batches along the channel axis, broadcasting any batch of one sample."""
    samples = max(map(len, parts))
    return torch.cat([part.expand(samples, *part.shape[1:]) for part in parts], dim=1)


def _real(fields: Tensor) -> Tensor:
    if fields.is_complex():
        return torch.stack([fields.real, fields.imag], dim=1).float()
    return fields[:, None].float()


def _unknowns(system: System, y: Tensor) -> Tensor:
    fields = torch.complex(y[:, 0], y[:, 1]) if y.shape[1] == 2 else y[:, 0]
    return fields if system.grid is None else fields[:, *system.grid.unknowns]
