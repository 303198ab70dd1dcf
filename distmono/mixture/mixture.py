"""The mixture of neural operators of the mixture paper's Definition 3."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from distmono import files
from distmono.core.cache import read_leaf
from distmono.core.errors import InputError
from distmono.mixture.encoding import Encoding
from distmono.mixture.experts import Experts
from distmono.mixture.familiar import Envelopes, Probe
from distmono.mixture.tree import Tree
from distmono.networks import Blueprint

_TREE, _LEAF = "tree.safetensors", "leaves/{}.safetensors"
_FILES_AT_ONCE = 32


class Prediction(NamedTuple):
    """For each input: the answer, the leaf that gave it, and whether it is unfamiliar there."""

    y: Any
    leaf: Any
    unfamiliar: Any


@dataclass(frozen=True, slots=True)
class Leaf:
    """What fitting a leaf recorded. `error` is its mean on held-out samples, if it had any."""

    samples: int
    error: float | None
    parameters: int
    bytes: int


@dataclass(frozen=True, eq=False)
class MoNO:
    """A tree and its experts. `assumed` says what was guessed about the data, in sentences."""

    source: Encoding
    target: Encoding
    tree: Tree
    experts: Experts
    leaves: Sequence[Leaf]
    probe: Probe
    envelopes: Envelopes
    assumed: Sequence[str] = ()

    def assign(self, x: Any) -> tuple[Tensor, Tensor]:
        """Each input's leaf, and whether it is unfamiliar there. No expert is loaded."""
        fields = self.source.encode(self.source.arrange(x))
        leaf = self.tree.assign(fields)
        return leaf, self._unfamiliar(fields, leaf)

    def answer(
        self,
        x: Any,
        leaf: Tensor | None = None,
        shape: Sequence[int] | None = None,
        judged: bool = True,
    ) -> Prediction:
        """Ask the experts of the leaves `leaf`, or of those that the tree picks.

        Unless `judged`, `unfamiliar` is None.
        """
        arranged = self.source.arrange(x)
        fields = self.source.encode(arranged)
        leaf = self.tree.assign(fields) if leaf is None else self._checked(leaf, fields)
        points = self._points(arranged.shape[2:], shape)
        y = self.target.decode(self.experts.ask(fields, leaf), points)
        return Prediction(y, leaf, self._unfamiliar(fields, leaf) if judged else None)

    def _unfamiliar(self, fields: Tensor, leaf: Tensor) -> Tensor:
        return self.envelopes.outside(self.probe.read(fields), leaf)

    def _checked(self, leaf: Tensor, fields: Tensor) -> Tensor:
        count = len(self.leaves)
        whole = not leaf.is_complex() and torch.equal(leaf, leaf.long().to(leaf.dtype))
        if leaf.shape != fields.shape[:1] or not whole or leaf.min() < 0 or leaf.max() >= count:
            raise InputError(f"leaf must hold a number from 0 to {count - 1} for each input")
        return leaf.to(fields.device, torch.int64)

    def _points(self, given: Sequence[int], wanted: Sequence[int] | None) -> tuple[int, ...]:
        """The output's grid. Axes that it shared with the input in training follow the input."""
        inputs, outputs = self.source.space.grid.shape, self.target.space.grid.shape
        if wanted is None:
            shared = outputs[-len(inputs) :] == inputs
            return (*outputs[: -len(inputs)], *given) if shared else outputs
        if len(wanted) != len(outputs):
            raise InputError(f"the output's grid has {len(outputs)} axes, unlike {tuple(wanted)}")
        return tuple(wanted)

    def info(self) -> dict[str, Any]:
        """What it is, with the paper's active, total and routing complexity."""
        blueprint = self.experts.blueprint
        tested = [(leaf.error, leaf.samples) for leaf in self.leaves if leaf.error is not None]
        weight = sum(samples for _, samples in tested)
        return {
            "leaves": len(self.leaves),
            "valency": max(map(len, self.tree.children)),
            "routing_complexity": self.tree.height,
            "active_parameters": max(leaf.parameters for leaf in self.leaves),
            "total_parameters": sum(leaf.parameters for leaf in self.leaves),
            "active_bytes": max(leaf.bytes for leaf in self.leaves),
            "total_bytes": sum(leaf.bytes for leaf in self.leaves),
            "held_out_error": sum(e * n for e, n in tested) / weight if tested else None,
            "expert": {"kind": blueprint.kind, "options": dict(blueprint.options)},
            "centres": "values" if isinstance(self.tree.centres, Tensor) else "mlp",
            "input": _summary(self.source),
            "output": _summary(self.target),
            "assumed": list(self.assumed),
        }

    def describe(self) -> dict[str, Any]:
        """What `restore` needs beside the `contents`."""
        blueprint = self.experts.blueprint
        return {
            "input": self.source.describe(),
            "output": self.target.describe(),
            "expert": {"kind": blueprint.kind, "options": blueprint.options},
            "assumed": list(self.assumed),
            "leaves": [asdict(leaf) for leaf in self.leaves],
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """Its files by name, with only a few in memory at a time."""
        tensors = self.tree.tensors() | {"envelopes": self.envelopes.rows}
        tensors |= {f"probe.{name}": part for name, part in vars(self.probe).items()}
        for name, encoding in (("input", self.source), ("output", self.target)):
            if encoding.mask is not None:
                tensors[f"{name}.mask"] = encoding.mask
        yield _TREE, safetensors.torch.save({k: v.contiguous().clone() for k, v in tensors.items()})
        for start in range(0, len(self.leaves), _FILES_AT_ONCE):
            some = range(len(self.leaves))[start : start + _FILES_AT_ONCE]
            yield from zip(
                map(_LEAF.format, some), files.each(self.experts.read, some), strict=True
            )

    @classmethod
    def restore(
        cls, description: Mapping[str, Any], read: Callable[[str], bytes], memory: int | None
    ) -> "MoNO":
        """Rebuild the tree now, and each expert when it is first asked."""
        tensors = safetensors.torch.load(read(_TREE))
        source, target = (
            Encoding.restore(description[name], tensors.get(f"{name}.mask"))
            for name in ("input", "output")
        )
        expert = description["expert"]
        blueprint = Blueprint(expert["kind"], source.space, target.space, expert["options"])
        tree = Tree.restore(source.space, tensors)
        leaves = [Leaf(**record) for record in description["leaves"]]
        if len(leaves) != len(tree.leaves):
            raise ValueError(f"it lists {len(leaves)} leaves for a tree of {len(tree.leaves)}")
        experts = Experts(blueprint, partial(read_leaf, read, _LEAF), memory)
        probe = Probe(*(tensors[f"probe.{name}"] for name in ("mean", "root", "basis")))
        envelopes = Envelopes(tensors["envelopes"])
        return cls(source, target, tree, experts, leaves, probe, envelopes, description["assumed"])


def _summary(encoding: Encoding) -> dict[str, Any]:
    grid = encoding.space.grid
    return {
        "key": encoding.key,
        "shape": encoding.shape(),
        "channels": encoding.space.channels,
        "periodic": list(grid.periodic),
        "extent": list(grid.extent),
        "placement": grid.placement,
        "masked": encoding.mask is not None,
    }
