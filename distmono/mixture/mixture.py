"""The mixture of neural operators of the mixture paper's Definition 3."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from distmono import files
from distmono.core import devices, memory
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.mixture.encoding import Encoding
from distmono.mixture.experts import Experts
from distmono.mixture.inputs import Inputs
from distmono.mixture.ranges import Ranges
from distmono.mixture.slides import NOTICEABLE_CUT, are_beyond, cut_off
from distmono.mixture.spectral import MOST_BYTES, SpectralMixture
from distmono.mixture.stepper import TimeStepper
from distmono.mixture.symmetry import Frame, Symmetries
from distmono.networks import Blueprint
from distmono.trees import Prediction, bounds
from distmono.trees.cache import read_leaf
from distmono.trees.familiar import Envelopes, Probe
from distmono.trees.tree import Tree

_TREE, _LEAF = "tree.safetensors", "leaves/{}.safetensors"
_FILES_AT_ONCE = 32


@dataclass(frozen=True, slots=True)
class Leaf:
    """The size and accuracy of one leaf's expert, as recorded by its fit.

    `error` is its mean relative L2 error on validation samples, and `level` its term in the
    logarithm of the conformal bound; each is None if too few samples were held out.
    """

    samples: int
    error: float | None
    parameters: int
    bytes: int
    level: float | None = None


@dataclass(frozen=True, eq=False)
class MoNO:
    """A mixture of neural operators: a tree of centres with an expert at each leaf.

    `bound` holds the weights of `bounds.features`, if the model has error bounds. `assumed` says
    what was guessed about the data, in sentences. A model of format 1 to 3 has no `ranges`.
    """

    source: Inputs
    target: Encoding
    symmetries: Symmetries
    tree: Tree
    experts: Experts
    leaves: Sequence[Leaf]
    probe: Probe
    envelopes: Envelopes
    bound: Sequence[float] | None = None
    assumed: Sequence[str] = ()
    ranges: Ranges | None = None
    stepper: TimeStepper | None = None

    def assign(self, x: Any, device: Device = "auto") -> tuple[Tensor, Tensor]:
        """Each input's leaf, and whether it is unfamiliar there. No expert is loaded."""
        _refuse_tracing()
        arranged = self._arranged(x, device)
        encoded = self.source.encode_each(arranged)
        fields, frame = self.symmetries.align(self.source.joined(encoded))
        leaf, lost = self.tree.assign(fields), self.source.lost(arranged, encoded)
        reach = self.envelopes.reach(self.probe.read(fields), leaf)
        return leaf, self._unfamiliar(encoded, frame, lost, reach, leaf)

    def answer(
        self,
        x: Any,
        leaf: Tensor | None = None,
        shape: Sequence[int] | None = None,
        judged: bool = True,
        device: Device = "auto",
    ) -> Prediction:
        """Predict the outputs for `x`, by the experts of `leaf` or of the leaves the tree picks.

        If `judged` is false, `unfamiliar` and `error` are None. The result lies on the device that
        computed it.
        """
        _refuse_tracing()
        spectral = self._spectral if not judged and leaf is None and shape is None else None
        if spectral and spectral.takes_as_it_is(x, device):
            if found := spectral.answer(torch.from_numpy(x[:, None])):
                return Prediction(self.target.callers(found[0]), found[1], None)
            spectral = None
        arranged = self._arranged(x, device)
        points = self._points(arranged, shape)
        if spectral and arranged[0].is_cpu:
            self._require_memory(arranged[0], points)
            if found := spectral.answer(arranged[0]):
                return Prediction(self.target.callers(found[0]), found[1], None)
        leaf = None if leaf is None else self._checked(leaf, arranged[0])
        y, *rest = self.answer_arranged(arranged, points, leaf, judged)
        return Prediction(self.target.decode(y, points), *rest)

    def answer_arranged(
        self,
        arranged: Sequence[Tensor],
        points: Sequence[int],
        leaf: Tensor | None = None,
        judged: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Do what `answer_encoded` does for inputs on any grid, and outputs wanted at `points`."""
        self._require_memory(arranged[0], points)
        encoded = self.source.encode_each(arranged)
        lost = self.source.lost(arranged, encoded) if judged else None
        y, leaf, unfamiliar, error = self.answer_encoded(
            encoded, self.experts.ask, leaf, judged, lost
        )
        resampled = lost is not None or tuple(points) != self.target.grid.shape
        if error is not None and resampled and self.target.plain is None:
            # The bound was calibrated at the training grid's points.
            between = self.target.interpolation_error(y.detach())
            error = error + between.nan_to_num(torch.inf, torch.inf)
        return y, leaf, unfamiliar, error

    def answer_encoded(
        self,
        encoded: Sequence[Tensor],
        ask: Callable[[Tensor, Tensor], Tensor],
        leaf: Tensor | None = None,
        judged: bool = True,
        lost: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return `y`, `leaf`, `unfamiliar` and `error` for each input's batch in the inside form.

        `y` is in the inside form too. `ask(fields, leaf)` evaluates the experts, and `lost` is
        `Inputs.lost`.
        """
        fields, frame = self.symmetries.align(self.source.joined(encoded))
        y, leaves = self._ask_aligned(fields, ask, leaf)
        y, unfamiliar, error = self.symmetries.undo(y, frame), None, None
        if judged:
            reach = self.envelopes.reach(self.probe.read(fields), leaves)
            unfamiliar = self._unfamiliar(encoded, frame, lost, reach, leaves)
            if self.bound is not None:
                size = self.target.size(y.detach())
                levels, weights = (devices.resident(part, y.device) for part in self._bound_terms)
                logarithm = levels.index_select(0, leaves) + bounds.features(reach, size) @ weights
                error = bounds.voided(logarithm.exp(), unfamiliar, size)
        return y, leaves, unfamiliar, error

    def outputs(self, fields: Tensor) -> Tensor:
        """The outputs for joined inputs, both in the inside form."""
        aligned, frame = self.symmetries.align(fields)
        return self.symmetries.undo(self._ask_aligned(aligned, self.experts.ask, None)[0], frame)

    def _ask_aligned(
        self, fields: Tensor, ask: Callable[[Tensor, Tensor], Tensor], leaf: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # The host groups the inputs by leaf, and would have to wait to read them from a GPU.
        leaves = self.tree.assign_on_host(fields) if leaf is None else leaf
        y = self.symmetries.ask(lambda x: ask(x, leaves), fields)
        return y, devices.moved(leaves, fields.device)

    def _unfamiliar(
        self,
        encoded: Sequence[Tensor],
        frame: Frame,
        lost: Tensor | None,
        reach: Tensor,
        leaf: Tensor,
    ) -> Tensor:
        flags = self.envelopes.beyond(reach)
        if frame.offsets is not None:
            x = self.source.joined(encoded).detach()
            flags = flags | (cut_off(x, frame.offsets, self.symmetries.slides) > NOTICEABLE_CUT)
        if self.ranges is not None:
            flags = flags | self.out_of_range(encoded)
        if lost is not None:
            flags = flags | self.envelopes.too_fine(lost, leaf)
        return flags

    def out_of_range(self, encoded: Sequence[Tensor]) -> Tensor:
        """Which inputs have a parameter, an amplitude or a front beyond those of training."""
        assert self.ranges
        flags = self.ranges.exceeded(self.source, encoded)
        if self.symmetries.slides:
            flags = flags | are_beyond(self.source.joined(encoded), self.symmetries.slides)
        return flags

    def _require_memory(self, batch: Tensor, points: Sequence[int]) -> None:
        """Refuse a batch on the CPU unless two copies of each form that it takes would fit."""
        if batch.is_cpu:
            count, outputs = batch.shape[0], self.target.space.channels * math.prod(points)
            each = self._inside_bytes + outputs * (8 if self.target.double else 4)
            memory.require(2 * each * count, f"predicting {count:,} samples at once")

    @cached_property
    def _spectral(self) -> SpectralMixture | None:
        """The mixture in a faster form, if it has one and all its experts may stay in memory."""
        small = self.experts.memory is None and sum(one.bytes for one in self.leaves) <= MOST_BYTES
        if not small or len(self.source.parts) > 1:
            return None
        parts = self.symmetries, self.tree, self.experts
        return SpectralMixture.of(self.source.parts[0], self.target, *parts)

    @cached_property
    def _inside_bytes(self) -> int:
        return 4 * (self.source.space.size + self.target.space.size)

    def _arranged(self, x: Any, device: Device) -> Sequence[Tensor]:
        parts = self.source.arrange(x)
        given = x.values() if isinstance(x, Mapping) else [x]
        large = sum(part.numel() for part in parts) >= devices.WORTH_A_GPU
        movable = large and not any(isinstance(one, Tensor) for one in given)
        home = next((part.device for part in parts if not part.is_cpu), devices.CPU)
        place = devices.for_batch(device, home, movable)[0]
        return [devices.moved(part, place) for part in parts]

    @cached_property
    def _bound_terms(self) -> tuple[Tensor, Tensor]:
        levels = [torch.inf if one.level is None else one.level for one in self.leaves]
        return torch.tensor(levels), torch.tensor(self.bound)

    def _checked(self, leaf: Tensor, fields: Tensor) -> Tensor:
        count = len(self.leaves)
        whole = not leaf.is_complex() and torch.equal(leaf, leaf.long().to(leaf.dtype))
        if leaf.shape != fields.shape[:1] or not whole or leaf.min() < 0 or leaf.max() >= count:
            raise InputError(f"leaf must hold a number from 0 to {count - 1} for each input")
        return leaf.to(fields.device, torch.int64)

    def _points(self, arranged: Sequence[Tensor], wanted: Sequence[int] | None) -> tuple[int, ...]:
        """The output's grid. Axes that it shared with an input in training follow that input."""
        outputs = self.target.grid.shape
        if self.target.plain is not None:
            if wanted is not None:
                raise InputError(f"{self.target.key} has no grid, so it cannot have another shape")
            return outputs
        if wanted is None:
            for part, given in zip(self.source.parts, arranged, strict=True):
                inputs = part.grid.shape
                if part.plain is None and outputs[-len(inputs) :] == inputs:
                    return (*outputs[: -len(inputs)], *given.shape[2:])
            return outputs
        if len(wanted) != len(outputs):
            raise InputError(f"the output's grid has {len(outputs)} axes, unlike {tuple(wanted)}")
        return tuple(wanted)

    def info(self) -> dict[str, Any]:
        """A summary as JSON, with the mixture paper's active, total and routing complexity."""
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
            "symmetries": self.symmetries.names(),
            "error_bounds": self.bound is not None,
            "inputs": [_summary(part) for part in self.source.parts],
            "output": _summary(self.target),
            "assumed": list(self.assumed),
            "time_stepper": self.stepper and {"forcing": list(self.stepper.forcing)},
        }

    def describe(self) -> dict[str, Any]:
        """The JSON values that `restore` needs beside the files of `contents`."""
        blueprint = self.experts.blueprint
        return {
            "input": self.source.parts[0].describe(),
            "more_inputs": [part.describe() for part in self.source.parts[1:]],
            "symmetries": self.symmetries.describe(),
            "bound": None if self.bound is None else list(self.bound),
            "ranges": None if self.ranges is None else self.ranges.describe(),
            "stepper": self.stepper and asdict(self.stepper),
            "output": self.target.describe(),
            "expert": {"kind": blueprint.kind, "options": blueprint.options},
            "assumed": list(self.assumed),
            "leaves": [asdict(leaf) for leaf in self.leaves],
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """Yield the mixture's files as names and bytes, with only a few in memory at a time."""
        tensors = self.tree.tensors() | {"envelopes": self.envelopes.rows}
        tensors |= {f"probe.{name}": part for name, part in vars(self.probe).items()}
        encodings = [*self.source.parts, self.target]
        for name, encoding in zip(_sides(len(self.source.parts)), encodings, strict=True):
            if encoding.mask is not None:
                tensors[f"{name}.mask"] = encoding.mask
        yield _TREE, safetensors.torch.save({k: v.contiguous().clone() for k, v in tensors.items()})
        for start in range(0, len(self.leaves), _FILES_AT_ONCE):
            some = range(len(self.leaves))[start : start + _FILES_AT_ONCE]
            for leaf, content in zip(some, files.each(self.experts.read, some), strict=True):
                yield _LEAF.format(leaf), content

    @classmethod
    def restore(
        cls, description: Mapping[str, Any], read: Callable[[str], bytes], budget: int | None
    ) -> "MoNO":
        """Rebuild the tree now, and each expert when it is first asked, within `budget` bytes."""
        tensors = safetensors.torch.load(read(_TREE))
        records = [description["input"], *description["more_inputs"], description["output"]]
        *parts, target = (
            Encoding.restore(record, tensors.get(f"{name}.mask"))
            for name, record in zip(_sides(len(records) - 1), records, strict=True)
        )
        source = Inputs(parts)
        expert = description["expert"]
        blueprint = Blueprint(expert["kind"], source.space, target.space, expert["options"])
        tree = Tree.restore(source.space, tensors)
        leaves = [Leaf(**record) for record in description["leaves"]]
        if len(leaves) != len(tree.leaves):
            raise ValueError(f"it lists {len(leaves)} leaves for a tree of {len(tree.leaves)}")
        ranges, stepper = description["ranges"], description["stepper"]
        return cls(
            source=source,
            target=target,
            symmetries=Symmetries(source.space, target.space, **description["symmetries"]),
            tree=tree,
            experts=Experts(blueprint, partial(read_leaf, read, _LEAF), budget),
            leaves=leaves,
            probe=Probe(tensors["probe.mean"], tensors["probe.root"], tensors["probe.basis"]),
            envelopes=Envelopes(tensors["envelopes"]),
            bound=description["bound"],
            assumed=description["assumed"],
            ranges=None if ranges is None else Ranges.restore(ranges),
            stepper=None if stepper is None else TimeStepper(**stepper),
        )


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise InputError(
            "a trace would keep only the leaves that its example reached, and be wrong for the "
            "others; use model.export"
        )


def _sides(inputs: int) -> list[str]:
    """The names under which each input's mask is stored, and then the output's."""
    return ["input", *(f"input{number}" for number in range(1, inputs)), "output"]


def _summary(encoding: Encoding) -> dict[str, Any]:
    grid = encoding.grid
    return {
        "key": encoding.key,
        "shape": encoding.shape(),
        "channels": encoding.channels,
        "complex": encoding.complex,
        "has_grid": encoding.plain is None,
        "periodic": list(grid.periodic),
        "extent": list(grid.extent),
        "placement": grid.placement,
        "masked": encoding.mask is not None,
    }
