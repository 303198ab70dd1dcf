"""A family's reduced bases as one ONNX file: formulas, trees, small solves and error bounds.

The graph sorts the samples by leaf and loops over blocks of them. So each leaf is solved at its own
rank, and the memory in use does not grow with the batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from torch import Tensor

from distmono import files
from distmono.core.arrays import Fields, as_fields, as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.model.exporting import checks
from distmono.model.exporting.graph import Graph, Symbol
from distmono.model.exporting.pairs import OPERATIONS, Pair, joined
from distmono.problems import Family
from distmono.problems.family_inputs import parameter_names
from distmono.problems.formulas import Formula
from distmono.reduced import prediction
from distmono.reduced.bases import ReducedBases
from distmono.reduced.chart import Chart
from distmono.solvers.projection.hierarchy import Hierarchy
from distmono.solvers.projection.reduced_model import ReducedModel
from distmono.trees import Prediction, Tree

_OUTPUTS = ("y", "outputs", "leaf", "unfamiliar", "residual", "error")
_BLOCK_VALUES = 1 << 17  # in the small matrices of one block
_CHECKED = 256
_TOLERANCE = 1e-6


def export(bases: ReducedBases, family: Family, file: str) -> None:
    """Write the ONNX `file`, after checking that onnxruntime reproduces the model's answers."""
    drawn, field = as_fields(family.draw(_CHECKED, 0)), family.outputs is None
    wanted = prediction.answer(bases, family, family.weights_for(drawn), True, None, field)
    inputs = {_input_name(name): _as_pairs(values) for name, values in drawn.items()}
    graph = Graph()
    weights = _weights(graph, family, inputs)
    y, leaf, unfamiliar, residual = _answers(graph, bases, family, weights)
    outputs: dict[str, Any] = {
        "y" if field else "outputs": (
            _on_a_last_axis(y) if wanted.y.is_complex() else y.real,
            np.float64,
            _as_pairs(as_numpy(wanted.y)).shape[1:],
        ),
        "leaf": (leaf, np.int64, ()),
        "unfamiliar": (unfamiliar, np.bool_, ()),
        "residual": (residual, np.float64, ()),
    }
    if wanted.error is not None:
        bound = _bound(graph, bases, field, leaf, residual)
        outputs["error"] = unfamiliar.choose(np.inf, bound), np.float64, ()
    checks.check_size(graph.nbytes, "the bases")
    content = graph.encoded(outputs)
    _check(content, inputs, wanted)
    files.write_bytes(file, content)


def _input_name(name: str) -> str:
    return f"x_{name}" if name in _OUTPUTS else name


def _as_pairs(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array.copy()


def _on_a_last_axis(z: Pair) -> Symbol:
    real, imag = (part.with_axis(-1) for part in z.both())
    return real.op("Concat", imag, axis=-1)


def _weights(graph: Graph, family: Family, examples: Fields) -> Pair:
    """Declare the graph's inputs, which are shaped like `examples`, and return the weights."""
    inputs = [graph.input(name, values.shape[1:]) for name, values in examples.items()]
    if names := parameter_names(family):
        values = {name: Pair(one.with_axis(1)) for name, one in zip(names, inputs, strict=True)}
        column = values[names[0]].real.op("Shape")
        weights = [
            Formula(text, names).translated(values, lambda x: Pair.constant(graph, x), OPERATIONS)
            for text in family.formulas
        ]
        return joined([one.each(lambda part: part.op("Expand", column)) for one in weights], 1)
    if examples["weights"].ndim == 2:
        return Pair(inputs[0])
    return Pair(*(inputs[0].op("Gather", part, axis=2) for part in (0, 1)))


def _answers(
    graph: Graph, bases: ReducedBases, family: Family, weights: Pair
) -> tuple[Pair, Symbol, Symbol, Symbol]:
    """Each sample's answer, its leaf, whether it is unfamiliar, and its relative residual."""
    terms = len(family.terms)
    own = weights.each(lambda part: part.cut(1, 0, terms))
    if family.count > terms:
        shares = weights.each(lambda part: part.cut(1, terms))
    else:
        shares = Pair(graph.op("Expand", 1.0, own.real.cut(1, 0, 1).op("Shape")))
    parts = _on_a_last_axis(own).op("Flatten")
    leaf, leaves = _leaf(bases, parts), _Leaves.of(graph, bases, family)
    block = max(8, _BLOCK_VALUES // max(bases.leaf_ranks) ** 2)

    def answer(number: Symbol, rows: Symbol) -> Symbol:
        y, residual = leaves.answer(number, *(z.each(lambda x: x[rows]) for z in (own, shares)))
        return residual.with_axis(1).op("Concat", *y.both(), axis=1)

    found = _by_leaf(graph, leaf, block, answer)
    width = family.terms.size if family.outputs is None else family.outputs.shape[0]
    residual = found.op("Gather", 0, axis=1)
    y = Pair(found.cut(1, 1, 1 + width), found.cut(1, 1 + width))
    is_finite = residual < np.inf
    return y, leaf, _outside(bases.chart, parts).op("Or", is_finite.op("Not")), residual


def _values(chart: Chart, parts: Symbol) -> Symbol:
    signs = as_numpy(chart.signs)
    logarithms = (parts * signs).op("Max", 1e-300).op("Log")
    return parts.graph.op("Where", signs != 0, logarithms, parts)


def _outside(chart: Chart, parts: Symbol) -> Symbol:
    values, (least, greatest) = _values(chart, parts), map(as_numpy, chart.familiar_range)
    return (values < least).op("Or", values > greatest).to(np.float64).sum(1) > 0.0


def _descent(chart: Chart, tree: Tree, parts: Symbol) -> Symbol:
    """Each sample's leaf in one tree, as `tree.assign(chart.points(weights))` finds it."""
    graph = parts.graph
    points = (_values(chart, parts) - as_numpy(chart.middle)) @ as_numpy(chart.metric)
    points = points.to(np.float32).to(np.float64).with_axis(1)
    directions, sizes, onward = map(graph.symbol, tree.arrays())
    nodes = graph.op("Expand", 0, parts.op("Shape", end=1))
    for _ in range(tree.height):
        rivals = onward[nodes]
        scores = (directions[rivals] * points).sum(2) + sizes[rivals]
        nodes = rivals.op("GatherND", scores.op("ArgMin", axis=1), batch_dims=1)
    return graph.symbol(tree.numbers)[nodes]


def _leaf(bases: ReducedBases, parts: Symbol) -> Symbol:
    basis = _descent(bases.chart, bases.tree, parts)
    leaf = parts.graph.symbol(as_numpy(bases.first_leaves))[basis]
    for number, facts in enumerate(bases.facts):
        if facts.inner_ranks:
            inner = bases.inner.get(number, CPU)
            leaf += basis.op("Equal", number).choose(_descent(inner.chart, inner.tree, parts), 0)
    return leaf


def _by_leaf(
    graph: Graph, leaf: Symbol, block: int, answer: Callable[[Symbol, Symbol], Symbol]
) -> Symbol:
    """Join the results of `answer(leaf, rows)`, for at most `block` samples of a leaf at a time."""
    samples = leaf.op("Shape")
    leaves, order = graph.several("TopK", 2, leaf, samples, largest=0)
    places = graph.op("Range", 0, samples[0], 1)
    _, starts, _, counts = graph.several("Unique", 4, leaves * samples + places / block)

    def turn(number: Symbol, results: Symbol) -> list[Symbol]:
        start, count = starts[number], counts[number]
        rows = order.op("Slice", start.with_axis(0), (start + count).with_axis(0))
        return [results.op("SequenceInsert", answer(leaves[start], rows))]

    nothing = graph.op("SequenceEmpty", dtype=TensorProto.DOUBLE)
    (results,) = graph.loop(starts.op("Size"), [nothing], turn)
    return results.op("ConcatFromSequence", axis=0)[places.op("ScatterElements", order, places)]


class _Shelf:
    """Arrays of different shapes as constants of a graph, from which a symbol picks one."""

    def __init__(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        arrays = [as_numpy(tensor) for tensor in tensors]
        ends = np.cumsum([array.size for array in arrays])[:, None]
        self._values = Pair.constant(graph, np.concatenate([array.ravel() for array in arrays]))
        self._starts, self._ends = graph.symbol(np.r_[[[0]], ends[:-1]]), graph.symbol(ends)
        self._shapes = graph.symbol([array.shape for array in arrays])

    def __getitem__(self, number: Symbol) -> Pair:
        start, end, shape = self._starts[number], self._ends[number], self._shapes[number]
        return self._values.each(lambda part: part.op("Slice", start, end).op("Reshape", shape))


class _Leaves(NamedTuple):
    """Every leaf's `ReducedModel`, laid out for products from the left.

    Attributes:
        equations: For each projected term, its matrix flattened.
        views: The maps from coefficients to the outputs, or else to those of the leaf's basis.
        vectors: Each basis, if the field is wanted. `basis` gives each leaf's.
    """

    equations: _Shelf
    loads: _Shelf
    triangles: _Shelf
    views: _Shelf
    vectors: _Shelf | None
    basis: Symbol
    least_squares: bool

    @classmethod
    def of(cls, graph: Graph, bases: ReducedBases, family: Family) -> "_Leaves":
        numbers, field = range(len(bases.facts)), family.outputs is None
        models = [model for number in numbers for model in _models(bases, family, number)]
        if len({model.equations.least_squares for model in models}) > 1:
            raise InputError("these bases cannot be exported: they differ in their projection")
        vectors = [bases.bases.get(number, CPU).vectors for number in numbers if field]
        return cls(
            equations=_Shelf(graph, [model.equations.matrices.flatten(1) for model in models]),
            loads=_Shelf(graph, [model.equations.loads for model in models]),
            triangles=_Shelf(graph, [model.triangles[0].T for model in models]),
            views=_Shelf(graph, [model.view(field).T for model in models]),
            vectors=_Shelf(graph, vectors) if field else None,
            basis=graph.symbol(_for_each_leaf(bases, numbers)),
            least_squares=models[0].equations.least_squares,
        )

    def answer(self, leaf: Symbol, weights: Pair, shares: Pair) -> tuple[Pair, Symbol]:
        """The answers and the relative residuals of some samples at one leaf."""
        factors, load_factors = weights, shares
        if self.least_squares:
            factors, load_factors = _outer(weights.conj(), weights), _outer(weights.conj(), shares)
        x = _solved(factors @ self.equations[leaf], load_factors @ self.loads[leaf])
        y, triangle = x @ self.views[leaf], self.triangles[leaf]
        if self.vectors is not None:
            y = y @ self.vectors[self.basis[leaf]]
        loads = shares.real.op("Shape", start=1)
        f = shares @ triangle.each(lambda part: part.op("Slice", [0], loads))
        residual = joined([shares, -_outer(x, weights)], 1) @ triangle
        lacking, whole = (z.squared_size().sum(1) for z in (residual, f))
        return y, lacking.op("Equal", 0.0).choose(0.0, (lacking / whole).op("Sqrt"))


def _models(bases: ReducedBases, family: Family, number: int) -> list[ReducedModel]:
    """The models of the leaves of one basis."""
    if bases.facts[number].inner_ranks:
        inner = bases.inner.get(number, CPU)
        return [inner.models[node] for node in inner.tree.leaves]
    # Only the plain triangle is exported, so any of the family's matrices will do as typical.
    typical: Any = family.system(**family.draw(1, 0)).matrix
    basis = bases.bases.get(number, CPU)
    return [Hierarchy.spanning(basis, typical, family.loads, family.observer).root]


def _for_each_leaf(bases: ReducedBases, values: Sequence[Any]) -> np.ndarray:
    return np.repeat(values, [len(facts.leaf_ranks) for facts in bases.facts])


def _outer(left: Pair, right: Pair) -> Pair:
    """Each sample's products of all pairs, in which the index of `left` varies slowest."""
    product = left.each(lambda x: x.with_axis(2)) * right.each(lambda x: x.with_axis(1))
    return product.each(lambda x: x.op("Flatten"))


def _solved(matrices: Pair, loads: Pair) -> Pair:
    """Solve by Gauss-Jordan elimination with partial pivoting, since ONNX has no linear solve.

    `loads` is (samples, rank), and `matrices` (samples, rank * rank). No row moves. Each turn
    takes its pivot from a row that has given none, clears the first column and drops it.
    """
    graph, shape = loads.real.graph, loads.real.op("Shape")
    square = shape.op("Concat", [-1], axis=0)
    augmented = joined(
        [matrices.each(lambda x: x.op("Reshape", square)), loads.each(lambda x: x.with_axis(2))], 2
    )
    numbers = graph.op("Range", 0, shape[1], 1)

    def turn(_: Symbol, is_used: Symbol, *parts: Symbol) -> list[Symbol]:
        column = Pair(*parts).each(lambda x: x.op("Gather", 0, axis=2))
        rest = Pair(*parts).each(lambda x: x.cut(2, 1))
        place = is_used.choose(-1.0, column.squared_size()).op("ArgMax", axis=1)
        is_pivot = numbers.op("Equal", place)
        pivot = column.each(lambda x: x.op("GatherElements", place, axis=1))
        row = rest.each(lambda x: x.op("GatherND", place, batch_dims=1).with_axis(1))
        multiples = (column / pivot).each(lambda x: is_pivot.choose(0.0, x).with_axis(2))
        return [is_used.op("Or", is_pivot), *(rest - multiples * row).parts, place, *pivot.parts]

    count, none_used = len(augmented.parts), graph.op("Expand", False, shape)
    _, *found = graph.loop(shape[1], [none_used, *augmented.parts], turn)
    places, *pivots = (x.op("Squeeze", [2]).op("Transpose") for x in found[count:])
    sides = Pair(*found[:count]).each(lambda x: x.op("Squeeze", [2]))
    return sides.each(lambda x: x.op("GatherElements", places, axis=1)) / Pair(*pivots)


def _bound(
    graph: Graph, bases: ReducedBases, field: bool, leaf: Symbol, residual: Symbol
) -> Symbol:
    """The conformal bound of `prediction.answer`."""
    power = bases.power if field else bases.output_power
    levels = [facts.level if field else facts.output_level for facts in bases.facts]
    level = graph.symbol(_for_each_leaf(bases, levels).astype(float))[leaf]
    logarithm = residual.op("Max", prediction.LEAST_RESIDUAL).op("Log")
    return (level + logarithm * np.float64(power)).op("Exp")


def _check(content: bytes, inputs: Fields, wanted: Prediction) -> None:
    found = checks.answers_of(content, inputs)
    exact = _as_pairs(as_numpy(wanted.y)).reshape(_CHECKED, -1)
    gaps = np.linalg.norm(next(iter(found.values())).reshape(_CHECKED, -1) - exact, axis=1)
    agree = gaps <= _TOLERANCE * np.linalg.norm(exact, axis=1)
    # Round-off may send an input on a border to the other leaf.
    if (agree & (found["leaf"] == as_numpy(wanted.leaf))).mean() < 0.98:
        raise InputError(
            "these bases cannot be exported: onnxruntime's answers differ from the model's"
        )
