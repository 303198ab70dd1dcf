"""Networks as data: a JSON description and named tensors rebuild one, without a pickle."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.core.registry import Registry
from distmono.networks.coefficient import CoefficientNetwork
from distmono.networks.cycle import CycleNetwork
from distmono.networks.deeponet import DeepONet
from distmono.networks.finite_rank import FiniteRankNetwork
from distmono.networks.fno import FNO
from distmono.networks.interpolant import Interpolant
from distmono.networks.neuraloperator import neuraloperator_fno
from distmono.networks.space import Space

Factory = Callable[..., nn.Module]

_BUILT_IN: dict[str, Factory] = {
    "coefficient": CoefficientNetwork,
    "cycle": CycleNetwork,
    "finite-rank": FiniteRankNetwork,
    "fno": FNO,
    "interpolant": Interpolant,
    "deeponet": DeepONet,
    "neuraloperator": neuraloperator_fno,
}
EXPERTS = Registry("expert kind", "distmono.experts", _BUILT_IN)


def register_expert(kind: str, factory: Factory) -> None:
    """Name your own network, so that it can be an expert and be rebuilt from a model folder.

    `factory(source, target, **options)` returns an `nn.Module` that maps (batch, *source.shape)
    to (batch, *target.shape). An installed package can offer one to every process, the command
    line included, as an entry point in the group `distmono.experts`.
    """
    EXPERTS.add(kind, factory)


class Blueprint:
    """A kind of network, its spaces and its options, with the kind's defaults written out."""

    def __init__(
        self, kind: str, source: Space, target: Space, options: Mapping[str, Any] | None = None
    ) -> None:
        self.kind, self.source, self.target = kind, source, target
        # Held here so that it travels to workers, which never ran the caller's `register_expert`.
        self._factory = EXPERTS[kind]
        parameters = list(inspect.signature(self._factory).parameters.values())[2:]
        defaults = {
            p.name: p.default for p in parameters if isinstance(p.default, int | float | str)
        }
        self.options = defaults | dict(options or {})
        try:
            inspect.signature(self._factory).bind(source, target, **self.options)
        except TypeError as error:
            names = ", ".join(p.name for p in parameters) or "none"
            raise InputError(f"the {kind} expert: {error}; its options are: {names}") from error
        if kind in _BUILT_IN:
            for name, value in self.options.items():
                if isinstance(defaults[name], int) and (type(value) is not int or value < 1):
                    raise InputError(f"{name} must be a positive whole number, not {value!r}")
            self._check_size()

    def _check_size(self) -> None:
        """Refuse a mistyped size before building, which could take all the memory there is."""
        sizes = {name: n for name, n in self.options.items() if type(n) is int}
        for name, size in sizes.items():
            limit = limits.LAYERS if name.endswith(("depth", "cycles", "layers")) else limits.WIDTH
            limit.check(size, f"the {self.kind} expert's {name}")
        # A layer has width^2 weights, for each mode or each point of its kernel if it has those.
        width = sizes.get("width", 1)
        layers = max(sizes.get("depth", 1), 40 * sizes.get("cycles", 0))
        points = self.source.points.shape
        modes = math.prod(min(2 * sizes["modes"], n) for n in points) if "modes" in sizes else 1
        taps = sizes.get("kernel", 1) ** len(points)
        weights = layers * width * (width * modes + taps)
        memory.require(4 * weights, f"the weights of one {self.kind} expert")

    def build(self, seed: int = 0) -> nn.Module:
        """A new network. If it has a method `adapt(x, y)`, call that before fitting it."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self._factory(self.source, self.target, **self.options)

    def load(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """The network whose `weights` are `tensors`, frozen for prediction."""
        return load_weights(self.build(), tensors).requires_grad_(False)

    def describe(self) -> dict[str, Any]:
        spaces = {"source": self.source.describe(), "target": self.target.describe()}
        return {"kind": self.kind, **spaces, "options": self.options}

    @classmethod
    def restore(cls, description: Mapping[str, Any]) -> "Blueprint":
        source, target = (Space.restore(description[side]) for side in ("source", "target"))
        return cls(description["kind"], source, target, description["options"])


def weights(network: nn.Module) -> dict[str, Tensor]:
    """A copy of a network's state that safetensors can hold: real, contiguous and on the CPU."""
    return {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in real_state(network).items()
    }


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Give `network` these `weights`, and put it in evaluation mode."""
    if isinstance(network, Interpolant):
        network.make_room(tensors)
    state = real_state(network)
    for name in sorted(state.keys() | tensors.keys()):
        if name not in state or name not in tensors or state[name].shape != tensors[name].shape:
            raise InputError(f"the stored weights do not fit the network, first at {name!r}")
        state[name].copy_(tensors[name])
    return network.eval()


def real_state(network: nn.Module) -> dict[str, Tensor]:
    """The tensors of a network's state by name, as real views. Other entries are left out."""
    return {
        name: torch.view_as_real(value) if value.is_complex() else value
        for name, value in network.state_dict().items()
        if isinstance(value, Tensor)
    }
