"""SIMD arithmetic on eight numbers at once, one in each *lane*, each from a different sample.

numba does not vectorise loops as short as these, so the vectors are a type of their own. An array
of them is (rows, 8). A complex row holds its eight real parts and then its eight imaginary ones,
so it must be read and written only through these functions.

An array of shape (rows,) has a single lane, so that the same kernel can serve a lone sample.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import models, register_model

LANES = 8
_FUSED = ["contract"]
intrinsic: Callable[..., Any] = numba.extending.intrinsic  # Callers leave out the first argument.


class Lanes(numba.types.Type):
    """The numba type of `count` lanes: one SIMD vector if real, and two if complex."""

    def __init__(self, number: Any, count: int) -> None:
        self.parts, self.count = 2 if isinstance(number, numba.types.Complex) else 1, count
        super().__init__(f"Lanes({self.parts}, {count})")

    @property
    def layout(self) -> Any:
        return ir.ArrayType(ir.VectorType(ir.DoubleType(), self.count), self.parts)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.layout)


def _lanes_of(array: Any) -> Lanes:
    return Lanes(array.dtype, 1 if array.ndim == 1 else LANES)


def _row(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit a pointer to `array[row]`, where those are the intrinsic's first two arguments."""
    array, index = signature.args[:2]
    data = context.make_array(array)(context, builder, values[0]).data
    start = builder.bitcast(data, _lanes_of(array).layout.as_pointer())
    return builder.gep(start, [context.cast(builder, values[1], index, numba.int64)], True)


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_row(context, builder, signature, values), align=8)

    return _lanes_of(array)(array, row), emit


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _row(context, builder, signature, values), align=8)

    return numba.void(array, row, value), emit


@intrinsic
def zero(_: Any, like: Any) -> Any:
    kind = _lanes_of(like)
    return kind(like), lambda *_: ir.Constant(kind.layout, None)


@intrinsic
def gather(_: Any, batch: Any, samples: Any, column: Any) -> Any:
    """Load `batch[samples, column]` into lanes, from an ordinary array and a row for each lane."""
    kind = Lanes(batch.dtype, len(samples))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = [ir.Constant(kind.layout.element, None)] * kind.parts
        for lane, place in enumerate(_places(context, builder, signature, values)):
            number = builder.load(place)
            for part, vector in enumerate(parts):
                item = builder.extract_value(number, part)
                parts[part] = builder.insert_element(vector, item, ir.IntType(32)(lane))
        return _joined(builder, parts)

    return kind(batch, samples, column), emit


@intrinsic
def scatter(_: Any, batch: Any, samples: Any, column: Any, value: Any) -> Any:
    """Store lanes to `batch[samples, column]`. Where `samples` repeat, the last lane is kept."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        parts = _parts(builder, values[3])
        for lane, place in enumerate(_places(context, builder, signature, values)):
            items = [builder.extract_element(part, ir.IntType(32)(lane)) for part in parts]
            builder.store(_joined(builder, items), place)

    return numba.void(batch, samples, column, value), emit


def _places(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Emit the pointers to `batch[samples, column]`, for a C-ordered batch."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    number = ir.ArrayType(ir.DoubleType(), _lanes_of(signature.args[0]).parts)
    start, width = (
        builder.bitcast(array.data, number.as_pointer()),
        builder.extract_value(array.shape, 1),
    )
    column = context.cast(builder, values[2], signature.args[2], numba.int64)
    rows = (builder.mul(row, width) for row in _parts(builder, values[1]))
    return [builder.gep(start, [builder.add(row, column)], True) for row in rows]


def _parts(builder: Any, value: Any) -> list[Any]:
    return [builder.extract_value(value, part) for part in range(value.type.count)]


def _joined(builder: Any, parts: list[Any]) -> Any:
    value = ir.Constant(ir.ArrayType(parts[0].type, len(parts)), None)
    for place, part in enumerate(parts):
        value = builder.insert_value(value, part, place)
    return value


def _emitter(operation: Callable[..., list[Any]]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _joined(builder, operation(builder, *(_parts(builder, one) for one in values)))

    return emit


def _filled(vector: Any, number: float) -> Any:
    return ir.Constant(vector.type, [number] * vector.type.count)


def _repeated(builder: Any, vector: Any, count: int) -> Any:
    """Emit `count` copies of a vector's first lane."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), count)(None))


def _less_product(builder: Any, c: list[Any], a: list[Any], b: list[Any]) -> list[Any]:
    if a[0].type != b[0].type:
        a = [_repeated(builder, part, b[0].type.count) for part in a]

    def term(join: Any, total: Any, x: Any, y: Any) -> Any:
        return join(total, builder.fmul(x, y, flags=_FUSED), flags=_FUSED)

    parts = [term(builder.fsub, total, a[0], y) for total, y in zip(c, b, strict=True)]
    if len(a) == 1:
        return parts
    return [term(builder.fadd, parts[0], a[1], b[1]), term(builder.fsub, parts[1], a[1], b[0])]


def _times(builder: Any, a: list[Any], b: list[Any]) -> list[Any]:
    nothing = [_filled(part, -0.0) for part in b]
    return _less_product(builder, nothing, [builder.fneg(part) for part in a], b)


def _reciprocal(builder: Any, a: list[Any]) -> list[Any]:
    if len(a) == 1:
        return [builder.fdiv(_filled(a[0], 1.0), a[0])]
    square = builder.fadd(*(builder.fmul(part, part) for part in a))
    return [builder.fdiv(a[0], square), builder.fdiv(builder.fneg(a[1]), square)]


@intrinsic
def less_product(_: Any, c: Any, a: Any, b: Any) -> Any:
    """Return `c - a * b`. `a` may be real, or have a single lane, whatever the others are."""
    return c(c, a, b), _emitter(_less_product)


@intrinsic
def plus(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), _emitter(lambda builder, x, y: list(map(builder.fadd, x, y)))


@intrinsic
def times(_: Any, a: Any, b: Any) -> Any:
    return b(a, b), _emitter(_times)


@intrinsic
def reciprocal(_: Any, a: Any) -> Any:
    return a(a), _emitter(_reciprocal)


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """Broadcast one real or complex double to every lane."""
    kind = Lanes(number, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = [builder.extract_value(values[0], i) for i in (0, 1)] if kind.parts > 1 else values
        blank = ir.Constant(kind.layout.element, None)
        heads = (builder.insert_element(blank, item, ir.IntType(32)(0)) for item in items)
        return _joined(builder, [_repeated(builder, head, LANES) for head in heads])

    return kind(number), emit


@intrinsic
def negative(_: Any, a: Any) -> Any:
    return a(a), _emitter(lambda builder, x: list(map(builder.fneg, x)))


@intrinsic
def conjugate(_: Any, a: Any) -> Any:
    return a(a), _emitter(lambda builder, x: [x[0], *map(builder.fneg, x[1:])])


@intrinsic
def plus_square(_: Any, total: Any, a: Any) -> Any:
    """`total + |a|^2`, for a real `total`."""

    def operation(builder: Any, sums: list[Any], x: list[Any]) -> list[Any]:
        for part in x:
            sums = _less_product(builder, sums, [builder.fneg(part)], [part])
        return sums

    return total(total, a), _emitter(operation)


@intrinsic
def inverse_or_zero(_: Any, a: Any) -> Any:
    """The reciprocal of real numbers, or zero for zero."""

    def operation(builder: Any, x: list[Any]) -> list[Any]:
        nothing = _filled(x[0], 0.0)
        empty = builder.fcmp_ordered("==", x[0], nothing)
        return [builder.select(empty, nothing, *_reciprocal(builder, x))]

    return a(a), _emitter(operation)
