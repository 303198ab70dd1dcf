"""An ONNX graph that is written as arithmetic. Torch's tracer has no loops of a varying length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
_IR_VERSION = 8
_END = 2**62


class Graph:
    """Collects nodes as operations on its symbols are made."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._used: set[str] = set()
        self._numbers = count()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._constants.values())

    def input(self, name: str, shape: Sequence[int]) -> "Symbol":
        """Declare an input in double precision, of which each sample has this shape."""
        axes: list[str | int] = ["samples", *shape]
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.DOUBLE, axes))
        return Symbol(self, name)

    def symbol(self, value: Any) -> "Symbol":
        """Return a symbol as it is, and anything else as a constant of its own NumPy type."""
        if isinstance(value, Symbol):
            return value
        constant = self._fresh()
        self._constants[constant.name] = np.asarray(value)
        return constant

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> "Symbol":
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, outputs: int, *inputs: Any, **attributes: Any) -> list["Symbol"]:
        """Add a node that has several outputs."""
        results, names = [self._fresh() for _ in range(outputs)], self._names(inputs)
        self._used.update(names)
        self._nodes.append(helper.make_node(kind, names, self._names(results), **attributes))
        return results

    def loop(
        self, turns: "Symbol", start: Sequence["Symbol"], body: Callable[..., Sequence["Symbol"]]
    ) -> list["Symbol"]:
        """Repeat `state = body(turn, *state)` from `start`, and return the last state.

        Whatever `body` returns after the state is stacked along a new first axis, and follows it.
        """
        outer, self._nodes = self._nodes, []
        turn, going, state = self._fresh(), self._fresh(), [self._fresh() for _ in start]
        results = [self.op("Identity", one) for one in (going, *body(turn, *state))]
        inputs = [
            helper.make_tensor_value_info(turn.name, TensorProto.INT64, []),
            helper.make_tensor_value_info(going.name, TensorProto.BOOL, []),
            *(helper.make_empty_tensor_value_info(one.name) for one in state),
        ]
        outputs = [helper.make_empty_tensor_value_info(one.name) for one in results]
        inner, self._nodes = helper.make_graph(self._nodes, turn.name, inputs, outputs), outer
        return self.several("Loop", len(results) - 1, turns, True, *start, body=inner)

    def encoded(self, outputs: Mapping[str, tuple["Symbol", type, Sequence[int]]]) -> bytes:
        """The file's bytes, given each output's symbol, NumPy type and shape for one sample."""
        nodes, described = list(self._nodes), []
        for name, (symbol, kind, shape) in outputs.items():
            self._used.add(symbol.name)
            nodes.append(helper.make_node("Identity", [symbol.name], [name]))
            element = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
            described.append(helper.make_tensor_value_info(name, element, ["samples", *shape]))
        constants = [
            numpy_helper.from_array(array, name)
            for name, array in self._constants.items()
            if name in self._used  # onnxruntime warns of any other.
        ]
        graph = helper.make_graph(nodes, "distmono", self._inputs, described, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return model.SerializeToString()

    def _fresh(self) -> "Symbol":
        return Symbol(self, f"/{next(self._numbers)}")  # No parameter's name has a slash.

    def _names(self, values: Sequence[Any]) -> list[str]:
        return [self.symbol(value).name for value in values]


@dataclass(frozen=True)
class Symbol:
    """A real tensor in a graph. ONNX converts no type, so write 1.0 beside doubles and not 1."""

    graph: Graph
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Symbol":
        return self.graph.op(kind, self, *others, **attributes)

    def __add__(self, other: Any) -> "Symbol":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Symbol":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Symbol":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Symbol":
        return self.op("MatMul", other)

    def __neg__(self) -> "Symbol":
        return self.op("Neg")

    def __lt__(self, other: Any) -> "Symbol":
        return self.op("Less", other)

    def __gt__(self, other: Any) -> "Symbol":
        return self.op("Greater", other)

    def __getitem__(self, rows: Any) -> "Symbol":
        """The entries at `rows` along the first axis."""
        return self.op("Gather", rows)

    def cut(self, axis: int, start: int, stop: int = _END) -> "Symbol":
        return self.op("Slice", [start], [stop], [axis])

    def with_axis(self, axis: int) -> "Symbol":
        return self.op("Unsqueeze", [axis])

    def sum(self, axis: int) -> "Symbol":
        return self.op("ReduceSum", [axis], keepdims=0)

    def to(self, kind: type) -> "Symbol":
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def choose(self, if_true: Any, if_false: Any) -> "Symbol":
        return self.op("Where", if_true, if_false)
