"""A trained hybrid solver, and how its two networks are stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
from torch import Tensor, nn

from distmono.hybrid.classical import classical
from distmono.hybrid.corrector import NeuralCorrector, coefficients_of
from distmono.hybrid.router import LearnedRouter, Scorer
from distmono.networks import Blueprint, load_weights, weights
from distmono.solvers import Corrector, Method, System
from distmono.solvers.accelerator import Accelerator, Signature, Stored

_CORRECTOR, _ROUTER = "corrector.safetensors", "router.safetensors"
_MAX_STEPS = 100  # by then a classical method would have been the better bet


@dataclass(frozen=True, eq=False)
class Hybrid(Accelerator):
    """Classical correctors, a neural one, and the router that was trained to choose among them.

    Attributes:
        classical: The names of the classical correctors.
        blueprint: The description that rebuilds the neural corrector's network.
    """

    signature: Signature
    classical: tuple[str, ...]
    blueprint: Blueprint
    corrector: NeuralCorrector
    router: LearnedRouter

    name = "hybrid"
    corrects = True

    @property
    def names(self) -> tuple[str, ...]:
        """The correctors' names, in the order in which the router numbers them."""
        return (*self.classical, "network")

    @property
    def correctors(self) -> tuple[Corrector, ...]:
        return (*map(classical, self.classical), self.corrector)

    def suits(self, system: System) -> bool:
        """Whether `system` has the trained signature and all that the correctors need.

        The smoothers need a diagonal with no zero, and the network needs its coefficient fields.
        """
        return (
            super().suits(system)
            and self.corrector.coefficients.keys() <= coefficients_of(system).keys()
            and self.corrector.context(system.select(slice(1))).shape[1]
            == self.blueprint.source.channels - self.blueprint.target.channels
            and bool(system.matrix.diagonal().all())
        )

    def method(self, system: System) -> Method:
        """The routed correctors, under a Krylov update so that no step does harm."""
        return Method(self.correctors, self.router, max_steps=_MAX_STEPS, name="learned")

    def info(self) -> dict[str, Any]:
        return {
            "problem": self.signature.problem,
            "shape": list(self.blueprint.target.points.shape),
            "correctors": list(self.names),
            "network": self.blueprint.kind,
            "corrector_parameters": _parameters(self.corrector.network),
            "router_parameters": _parameters(self.router.scorer),
        }

    def describe(self) -> dict[str, Any]:
        return {
            "classical": list(self.classical),
            "network": self.blueprint.describe(),
            "corrector": describe_corrector(self.corrector),
            "router": self.router.scorer.describe(),
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        yield _CORRECTOR, safetensors.torch.save(corrector_weights(self.corrector))
        yield _ROUTER, safetensors.torch.save(weights(self.router.scorer))

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        signature, record, read, _ = stored
        blueprint = Blueprint.restore(record["network"])
        network, scorer = (safetensors.torch.load(read(name)) for name in (_CORRECTOR, _ROUTER))
        corrector = restore_corrector(blueprint, record["corrector"], network)
        router = restore_router(record["router"], scorer)
        hybrid = cls(signature, tuple(record["classical"]), blueprint, corrector, router)
        if len(hybrid.correctors) != router.scorer.correctors:
            raise ValueError("its router is for another number of correctors")
        return hybrid


def describe_corrector(corrector: NeuralCorrector) -> dict[str, Any]:
    # A list, because the order of the channels must survive any JSON writer.
    coefficients = [[name, *scales] for name, scales in corrector.coefficients.items()]
    return {"size": corrector.size, "gain": corrector.gain, "coefficients": coefficients}


def corrector_weights(corrector: NeuralCorrector) -> dict[str, Tensor]:
    assert isinstance(corrector.network, nn.Module)
    return weights(corrector.network)


def restore_corrector(
    blueprint: Blueprint, record: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> NeuralCorrector:
    return NeuralCorrector(
        blueprint.load(tensors),
        float(record["size"]),
        float(record["gain"]),
        {name: (float(mean), float(spread)) for name, mean, spread in record["coefficients"]},
    )


def restore_router(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> LearnedRouter:
    scorer = Scorer.seeded(0, **record)
    load_weights(scorer, tensors)
    return LearnedRouter(scorer.requires_grad_(False))


def _parameters(network: Any) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
