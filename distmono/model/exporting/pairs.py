"""Complex tensors in an ONNX graph, as pairs of real ones, and the functions of a formula."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distmono.model.exporting.graph import Graph, Symbol

_MOST_SQUARINGS = 64  # the greatest whole exponent that is taken by products


@dataclass(frozen=True)
class Pair:
    """A tensor of doubles, which is real if it has no `imag`."""

    real: Symbol
    imag: Symbol | None = None

    @classmethod
    def constant(cls, graph: Graph, value: Any) -> "Pair":
        array = np.asarray(value)
        parts = [array.real, array.imag] if array.dtype.kind == "c" else [array]
        return cls(*(graph.symbol(part.astype(np.float64, order="C")) for part in parts))

    @property
    def parts(self) -> list[Symbol]:
        return [self.real] if self.imag is None else [self.real, self.imag]

    def both(self) -> tuple[Symbol, Symbol]:
        """The real and the imaginary part, even of a real tensor."""
        if self.imag is None:
            return self.real, self.real.graph.op("Expand", 0.0, self.real.op("Shape"))
        return self.real, self.imag

    def each(self, change: Callable[[Symbol], Symbol]) -> "Pair":
        """Apply a real linear map, such as a selection or a change of shape."""
        return Pair(*map(change, self.parts))

    def like(self, value: Any) -> "Pair":
        return Pair.constant(self.real.graph, value)

    def conj(self) -> "Pair":
        return self if self.imag is None else Pair(self.real, -self.imag)

    def squared_size(self) -> Symbol:
        square = self.real * self.real
        return square if self.imag is None else square + self.imag * self.imag

    def __neg__(self) -> "Pair":
        return self.each(Symbol.__neg__)

    def __add__(self, other: "Pair") -> "Pair":
        return self._by_parts(other, Symbol.__add__)

    def __sub__(self, other: "Pair") -> "Pair":
        return self._by_parts(other, Symbol.__sub__)

    def __mul__(self, other: "Pair") -> "Pair":
        return self._product(other, Symbol.__mul__)

    def __matmul__(self, other: "Pair") -> "Pair":
        return self._product(other, Symbol.__matmul__)

    def __truediv__(self, other: "Pair") -> "Pair":
        if other.imag is None:
            return self.each(lambda part: part / other.real)
        return self * other.conj() / Pair(other.squared_size())

    def _by_parts(self, other: "Pair", operation: Callable[[Symbol, Symbol], Symbol]) -> "Pair":
        if self.imag is None and other.imag is None:
            return Pair(operation(self.real, other.real))
        return Pair(*map(operation, self.both(), other.both()))

    def _product(self, other: "Pair", times: Callable[[Symbol, Symbol], Symbol]) -> "Pair":
        if other.imag is None:
            return self.each(lambda part: times(part, other.real))
        if self.imag is None:
            return other.each(lambda part: times(self.real, part))
        (a, b), (c, d) = self.parts, other.parts
        return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


def joined(pairs: Sequence[Pair], axis: int) -> Pair:
    """Concatenate along an axis."""
    is_real = all(pair.imag is None for pair in pairs)
    parts = zip(*(pair.parts if is_real else pair.both() for pair in pairs), strict=True)
    return Pair(*(first.op("Concat", *rest, axis=axis) for first, *rest in parts))


def _exp(z: Pair) -> Pair:
    size = Pair(z.real.op("Exp"))
    return size if z.imag is None else size * Pair(z.imag.op("Cos"), z.imag.op("Sin"))


def _abs(z: Pair) -> Pair:
    return Pair(z.real.op("Abs") if z.imag is None else z.squared_size().op("Sqrt"))


def _angle(z: Pair) -> Symbol:
    """The argument, to which one Newton step gives the digits that ONNX's arc tangent lacks."""
    x, y = z.both()
    is_zero = z.squared_size().op("Equal", 0.0)
    rough = (y / x).to(np.float32).op("Atan").to(np.float64)
    # The sign of a zero picks the side of the branch cut, and shows in its reciprocal.
    is_left, is_below = (z.real.graph.op("Div", 1.0, part) < 0.0 for part in (x, y))
    rough = rough + is_left.choose(is_below.choose(-math.pi, math.pi), 0.0)
    rest_x, rest_y = (z * Pair(rough.op("Cos"), -rough.op("Sin"))).both()
    return is_zero.choose(0.0, rough + rest_y / rest_x)


def _log(z: Pair) -> Pair:
    if z.imag is None:
        return Pair(z.real.op("Log"))
    return Pair(_abs(z).real.op("Log"), _angle(z))


def _power(base: Pair, exponent: Pair | float) -> Pair:
    if not isinstance(exponent, Pair):
        if base.imag is not None and exponent % 1 == 0 and 0 < abs(exponent) <= _MOST_SQUARINGS:
            product = math.prod([base] * (int(abs(exponent)) - 1), start=base)
            return product if exponent > 0 else base.like(1.0) / product
        exponent = base.like(exponent)
    if base.imag is None and exponent.imag is None:
        return Pair(base.real.op("Pow", exponent.real))
    return _exp(_log(Pair(*base.both())) * exponent)


def _sqrt(z: Pair) -> Pair:
    return Pair(z.real.op("Sqrt")) if z.imag is None else _power(z, 0.5)


def _sinh_and_cosh(x: Symbol) -> tuple[Symbol, Symbol]:
    cosh = (x.op("Exp") + (-x).op("Exp")) / 2.0
    return x.op("Tanh") * cosh, cosh


def _sin(z: Pair) -> Pair:
    if z.imag is None:
        return Pair(z.real.op("Sin"))
    sinh, cosh = _sinh_and_cosh(z.imag)
    return Pair(z.real.op("Sin") * cosh, z.real.op("Cos") * sinh)


def _cos(z: Pair) -> Pair:
    if z.imag is None:
        return Pair(z.real.op("Cos"))
    sinh, cosh = _sinh_and_cosh(z.imag)
    return Pair(z.real.op("Cos") * cosh, -z.real.op("Sin") * sinh)


def _tanh(z: Pair) -> Pair:
    if z.imag is None:
        return Pair(z.real.op("Tanh"))
    tanh, sin, cos = z.real.op("Tanh"), z.imag.op("Sin"), z.imag.op("Cos")
    return Pair(tanh * cos, sin) / Pair(cos, tanh * sin)


def _tan(z: Pair) -> Pair:
    return _sin(z) / _cos(z) if z.imag is None else _tanh(z * z.like(1j)) * z.like(-1j)


OPERATIONS: dict[str, Callable[..., Pair]] = {
    "add": Pair.__add__,
    "sub": Pair.__sub__,
    "mul": Pair.__mul__,
    "truediv": Pair.__truediv__,
    "pos": lambda z: z,
    "neg": Pair.__neg__,
    "pow": _power,
    "abs": _abs,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "log10": lambda z: _log(z) / z.like(math.log(10)),
    "sin": _sin,
    "cos": _cos,
    "tan": _tan,
    "tanh": _tanh,
}
"""The operations of a formula, by the names that `Formula.translated` gives them."""
