"""The interface between a model and its predictor, the part that answers at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from distmono import files
from distmono.core.arrays import Fields, as_double, as_numpy, norm, ratio
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.linalg.outputs import NO_OUTPUTS
from distmono.mixture.training.pairs import open_pairs
from distmono.solvers.accelerator import Accelerator
from distmono.trees import Prediction

BLOCK_VALUES = 1 << 21
"""About how many values a block of a file may take while it is predicted."""

Note = Callable[[str], object]
"""A callback that receives each remark on how a file was read."""


class Port(NamedTuple):
    """An input or the output of a predictor.

    Attributes:
        shape: That of one sample.
        labels: The names of a vector's entries, if they have any.
    """

    name: str
    shape: tuple[int, ...]
    complex: bool = False
    labels: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Wanted(NamedTuple):
    """What a caller wants of an answer.

    Attributes:
        judged: If false, the answer's `unfamiliar` and `error` may be None.
        leaf: Each sample's leaf, as `assign` gave it, in place of the tree's choice.
        shape: The grid of the answer, if it is to differ from the usual one.
        field: If false, the answer is that of `Predictor.outputs_alone`.
        steps: For a time stepper, the length of a roll-out that is wanted in place of one answer.
    """

    judged: bool = True
    leaf: Tensor | None = None
    shape: Sequence[int] | None = None
    field: bool = True
    device: Device = "auto"
    steps: int | None = None


class Saved(NamedTuple):
    """A saved predictor, with the parts of its model that are restored before it.

    `read(name)` gives a file, and `memory` bounds the bytes of the leaves that are kept.
    """

    record: Mapping[str, Any]
    read: Callable[[str], bytes]
    memory: int | None
    problem: Any
    accelerators: Sequence[Accelerator]


class Predictor(ABC):
    """A map from named inputs to one output, by a tree and its leaves.

    The abstract methods are enough for Python, model folders, the commands and the service. An
    input `x` is a mapping of arrays or tensors, samples first. A lone input may also come without
    a mapping, or under the name "x". Bad input raises `InputError`.

    Attributes:
        name: Its key in `registry.PREDICTORS`.
    """

    name: ClassVar[str]

    def __str__(self) -> str:
        return f"the predictor {self.name}"

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Port]: ...

    @property
    @abstractmethod
    def y(self) -> Port:
        """The answer, under the name that it has in files and in the service's replies."""

    @abstractmethod
    def assign(self, x: Any, device: Device = "auto") -> tuple[Tensor, Tensor]:
        """Check the inputs, and return each one's leaf and whether it is unfamiliar there."""

    @abstractmethod
    def answer(self, x: Any, wanted: Wanted) -> Prediction:
        """Answer in tensors, of which `y` is differentiable in `x`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The JSON values that `restore` needs, beside the files of `contents`."""

    @classmethod
    @abstractmethod
    def restore(cls, saved: Saved) -> Self: ...

    @property
    def outputs_alone(self) -> Port | None:
        """What it answers in place of `y` if the field is not wanted, if it can."""
        return None

    def output(self, field: bool = True) -> Port:
        """The port of the answer. Raises `InputError` if the field cannot be left out."""
        port = self.y if field else self.outputs_alone
        if port is None:
            raise InputError(NO_OUTPUTS)
        return port

    def check_steps(self, steps: int, x: Any = None) -> None:
        """Raise `InputError` unless it can roll out this many steps, and from `x` if given."""
        raise InputError("only a model that was fitted to trajectories can be rolled out")

    def breakdown(
        self, data: Any, keys: Sequence[str], y: str | None, device: Device
    ) -> dict[str, list[dict[str, Any]]]:
        """More tables of the errors that `errors` gives, such as one by channel, by their names."""
        return {}

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """Its files, as pairs of a name inside the model's folder and the bytes."""
        return iter(())

    def info(self) -> dict[str, Any]:
        """Its entries in `Model.info`, as JSON values."""
        return {
            "inputs": [_summary(port) for port in self.inputs],
            "output": _summary(self.y),
        }

    def summary(self) -> dict[str, str]:
        """The lines that `distmono info` prints about it, by their headings."""
        return {"input": "; ".join(map(shown, self.inputs)), "output": shown(self.y)}

    def export(self, file: str) -> None:
        """Write it as one ONNX file."""
        raise InputError(f"a model of the kind {self.name} cannot be exported")

    @property
    def experts(self) -> int:
        """How many experts it loads separately. The service shares them among its pools."""
        return 1

    @property
    def has_bounds(self) -> bool:
        """False if no answer has an `error`, so that judging one again would add nothing."""
        return True

    def accelerators(self, problem: Any) -> list[Accelerator]:
        """Accelerators by which its predictions help to solve `problem`. They are not stored."""
        return []

    def request_names(self, given: Sequence[str]) -> Sequence[str]:
        """The names that a request must have, given those that it has."""
        names = [port.name for port in self.inputs]
        return ["x"] if len(names) == 1 and names[0] not in given else names

    def batch(self, x: Fields) -> Fields:
        """Check the shapes of a request's arrays, and return them each with its samples first."""
        for name, port in zip(self.request_names(list(x)), self.inputs, strict=True):
            if x[name].ndim == 0 or x[name].shape[1:] != port.shape or x[name].size == 0:
                raise wrong_shape(name, x[name].shape, port)
        return x

    def values(self, x: Fields, field: bool = True) -> int:
        """The number of values in the largest array that answering a `batch` forms."""
        samples = len(next(iter(x.values())))
        return samples * max(sum(port.size for port in self.inputs), self.output(field).size)

    def blocks(
        self, data: files.Excerpt, keys: Sequence[str], wanted: Wanted, note: Note
    ) -> tuple[int, Iterator[Fields]]:
        """The number of samples in a file, and its inputs in checked blocks.

        `keys` are the inputs' names in the file, or empty if those are the predictor's own.
        """
        names = [port.name for port in self.inputs]
        self.check_keys(keys or names)
        with files.open_arrays(data) as arrays:
            given = {name: arrays.read(key) for name, key in zip(names, keys or names, strict=True)}
        with files.about(str(data)):
            x = self.batch(given)
            samples = len(self.assign(x)[0])
        step = max(1, BLOCK_VALUES * samples // self.values(x, wanted.field))
        starts = range(0, samples, step)
        return samples, ({name: x[name][at : at + step] for name in x} for at in starts)

    def errors(
        self, data: Any, keys: Sequence[str], y: str | None, wanted: Wanted, note: Note
    ) -> Iterator[tuple[Tensor, Prediction]]:
        """Yield the relative L2 errors and the answers for pairs, a block at a time."""
        names, output = [port.name for port in self.inputs], self.output(wanted.field)
        with open_pairs(data, keys, y, usual=(names, output.name)) as pairs:
            self.check_keys(pairs.x)
            for span in pairs.spans(4 * BLOCK_VALUES):
                rows = slice(span.start, span.stop)
                given = zip(names, pairs.x, strict=True)
                answer = self.answer({n: pairs.arrays.read(key, rows) for n, key in given}, wanted)
                yield relative_errors(answer.y, pairs.arrays.read(pairs.y, rows), pairs.y), answer

    def check_keys(self, keys: Sequence[str]) -> None:
        if len(keys) != len(self.inputs):
            names = ", ".join(port.name for port in self.inputs)
            raise InputError(f"the model's inputs are {names}; name as many with --x")


def relative_errors(found: Tensor, labels: Any, name: str) -> Tensor:
    """Each sample's relative Euclidean error. It is infinite for an answer that is not finite."""
    exact, found = as_double(labels, name), found.detach().cpu()
    if exact.shape != found.shape and (exact.ndim, found.shape[1:]) != (1, (1,)):
        axes = ", ".join(map(str, ["samples", *found.shape[1:]]))
        raise InputError(f"{name} must be ({axes}), not {as_numpy(exact).shape}")
    exact, found = exact.cpu().reshape(len(found), -1), found.reshape(len(found), -1)
    return ratio(norm(found - exact), norm(exact)).where(norm(found).isfinite(), math.inf)


def summarised(errors: Tensor) -> dict[str, float]:
    errors = errors.nan_to_num(math.inf, math.inf)
    return {
        "mean_error": float(errors.mean()),
        "median_error": float(errors.median()),
        "worst_error": float(errors.max()),
    }


def wrong_shape(name: str, shape: tuple[int, ...], port: Port) -> InputError:
    return InputError(f"{name} has shape {shape}, but the model takes {_axes(port)}")


def shown(port: Port) -> str:
    return f"{port.name} {_axes(port)}"


def _axes(port: Port) -> str:
    return f"({', '.join(map(str, ['samples', *port.shape]))})"


def _summary(port: Port) -> dict[str, Any]:
    summary = {"key": port.name, "shape": list(port.shape), "complex": port.complex}
    return summary | ({"labels": list(port.labels)} if port.labels else {})
