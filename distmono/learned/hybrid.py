"""A trained hybrid solver, and how its two networks are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from distmono import files
from distmono.errors import InputError
from distmono.learned.classical import classical
from distmono.learned.corrector import NeuralCorrector
from distmono.learned.router import LearnedRouter, Scorer
from distmono.networks import Blueprint, load_weights, weights
from distmono.solvers import Corrector, Method, System

_CORRECTOR, _ROUTER = "corrector.safetensors", "router.safetensors"
_MAX_STEPS = 100  # by then a classical method would have been the better bet


@dataclass(frozen=True, eq=False)
class Hybrid:
    """Classical correctors, a neural one, and the router that was trained to choose among them.

    Attributes:
        problem: The name of the problem that it was trained for; None for a user's own matrices.
        classical: The names of the classical correctors.
        blueprint: Of the neural corrector's network.
    """

    problem: str | None
    classical: tuple[str, ...]
    blueprint: Blueprint
    corrector: NeuralCorrector
    router: LearnedRouter

    @property
    def names(self) -> tuple[str, ...]:
        """The correctors, in the order that choices count them."""
        return (*self.classical, "network")

    @property
    def correctors(self) -> tuple[Corrector, ...]:
        return (*map(classical, self.classical), self.corrector)

    def method(self, system: System) -> Method | None:
        """The routed method, under a Krylov update so that no step does harm, if it suits."""
        if not self.suits(system):
            return None
        return Method(self.correctors, self.router, max_steps=_MAX_STEPS, name="learned")

    def suits(self, system: System) -> bool:
        """Whether the system is of the problem, the size and the kind of number trained for."""
        space = self.blueprint.target
        if system.grid is None:
            same = self.problem is None and system.matrix.shape == space.grid.shape
        else:
            same = self.problem == system.problem.name and system.grid == space.grid
        return (
            same
            and space.channels == 1 + system.f.is_complex()
            and self.corrector.context(system.select(slice(1))).shape[1] + space.channels
            == self.blueprint.source.channels
            and bool(system.matrix.diagonal().all())
        )

    def info(self) -> dict[str, Any]:
        return {
            "problem": self.problem,
            "shape": list(self.blueprint.target.grid.shape),
            "correctors": list(self.names),
            "network": self.blueprint.kind,
            "corrector_parameters": _parameters(self.corrector.network),
            "router_parameters": _parameters(self.router.scorer),
        }

    def save(self, folder: str) -> dict[str, Any]:
        """Write the weights into `folder`, and return the JSON values that `load` also needs."""
        return {
            "problem": self.problem,
            "classical": list(self.classical),
            "network": self.blueprint.describe(),
            "corrector": save_corrector(self.corrector, files.join(folder, _CORRECTOR)),
            "router": save_router(self.router, files.join(folder, _ROUTER)),
        }

    @classmethod
    def load(cls, folder: str, record: Mapping[str, Any]) -> "Hybrid":
        try:
            blueprint = Blueprint.restore(record["network"])
            hybrid = cls(
                record["problem"],
                tuple(record["classical"]),
                blueprint,
                load_corrector(blueprint, files.join(folder, _CORRECTOR), record["corrector"]),
                load_router(files.join(folder, _ROUTER), record["router"]),
            )
            if len(hybrid.correctors) != hybrid.router.scorer.correctors:
                raise ValueError("the router is for another number of correctors")
        except InputError:
            raise
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the record of the hybrid solver is damaged: {error!r}") from error
        return hybrid


def save_corrector(corrector: NeuralCorrector, path: str) -> dict[str, Any]:
    assert isinstance(corrector.network, nn.Module)
    files.write_tensors(path, weights(corrector.network))
    # A list, because the order of the channels must survive any JSON writer.
    coefficients = [[name, *scales] for name, scales in corrector.coefficients.items()]
    return {"size": corrector.size, "gain": corrector.gain, "coefficients": coefficients}


def load_corrector(blueprint: Blueprint, path: str, record: Mapping[str, Any]) -> NeuralCorrector:
    return NeuralCorrector(
        blueprint.load(files.read_tensors(path)),
        float(record["size"]),
        float(record["gain"]),
        {name: (float(mean), float(spread)) for name, mean, spread in record["coefficients"]},
    )


def save_router(router: LearnedRouter, path: str) -> dict[str, Any]:
    files.write_tensors(path, weights(router.scorer))
    return router.scorer.describe()


def load_router(path: str, record: Mapping[str, Any]) -> LearnedRouter:
    scorer = Scorer.seeded(0, **record)
    load_weights(scorer, files.read_tensors(path))
    return LearnedRouter(scorer.requires_grad_(False))


def _parameters(network: Any) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
