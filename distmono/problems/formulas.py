"""A formula, such as `E / (2 * (1 + nu))`, read as data and evaluated on tensors.

Python's parser finds the structure, and nothing in the text is ever run.
"""

import ast
import cmath
import math
import numbers
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from distmono.core import limits
from distmono.core.errors import InputError


def _tan(x: Tensor) -> Tensor:
    return x.tan() if x.is_complex() else x.sin() / x.cos()


def _log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "log10": _log10,
    "sin": torch.sin,
    "cos": torch.cos,
    "tan": _tan,
    "tanh": torch.tanh,
}
"""The functions that a formula may call. onnxruntime runs each in double precision."""

_CONSTANTS = {"pi": math.pi, "\N{GREEK SMALL LETTER PI}": math.pi}
_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_NAMES = {function: function.__name__ for function in _OPERATORS.values()}
_NAMES |= {function: name for name, function in FUNCTIONS.items()}

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?[jJ]?"
_NAME = r"[^\W\d]\w*"
_WORD = re.compile(f"{_NUMBER}|{_NAME}")
_SUPERSCRIPTS = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_TYPESET = str.maketrans(
    {"^": "**", "\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*", "\N{MIDDLE DOT}": "*"}
)
_SYNTAX = "write numbers, names, + - * / ** and round brackets, with a * in every product"


class _Operation(NamedTuple):
    function: Callable[..., Tensor]
    operands: tuple[Any, ...]


_Term: TypeAlias = _Operation | str | Tensor | float
"""An operation on terms, a parameter's name, or a constant."""


class Formula:
    """Arithmetic on named parameters, in double precision.

    A formula holds numbers such as `2.5e-3` and `1j`, the `names`, `pi`, `+ - * /`, powers written
    as `**` or `^`, and the `FUNCTIONS`. A function of a real value is real, so `sqrt(-1)` is not a
    number, whereas `sqrt(-1 + 0j)` is `1j`.

        Formula("-omega**2", ["E", "omega"])({"omega": torch.tensor(3.0)})  # -9

    Attributes:
        text: The formula as it was given. A number that is given in place of text becomes text.
    """

    def __init__(self, text: str | complex, names: Sequence[str]) -> None:
        if isinstance(text, bool) or not isinstance(text, str | numbers.Complex):
            raise InputError(f"a formula must be text or a number, not {type(text).__name__}")
        self.text = str(text)
        limits.FORMULA_LENGTH.check(len(self.text), f"the formula {self.text[:40]!r}...")
        try:
            self._term = _Parser(self.text, names).parse()
        except InputError as error:
            raise InputError(f"in the formula {self.text!r}, {error}") from None

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    def __call__(self, values: Mapping[str, Tensor]) -> Tensor:
        """Return the formula's value, which has no axes if it is a constant."""
        return _evaluated(self._term, values)

    def translated(
        self,
        values: Mapping[str, Any],
        constant: Callable[[complex], Any],
        operations: Mapping[str, Callable[..., Any]],
    ) -> Any:
        """Evaluate the formula in another arithmetic, such as that of an ONNX graph.

        `operations` go by their names in `FUNCTIONS` and in Python's `operator`. A constant real
        exponent is passed as a float.
        """

        def value(term: _Term) -> Any:
            if isinstance(term, _Operation):
                return operations[_NAMES[term.function]](*map(value, term.operands))
            if isinstance(term, Tensor):
                return constant(term.item())
            return values[term] if isinstance(term, str) else term

        return value(self._term)


def is_name(name: object) -> bool:
    """Whether a formula could hold this as one name. Keywords such as `lambda` are names too."""
    return isinstance(name, str) and bool(re.fullmatch(_NAME, plain(name)))


def plain(text: str) -> str:
    """Return text with typeset signs and powers in ASCII, and one spelling for each letter."""
    with_powers = _SUPERSCRIPTS.sub(r"**(\g<0>)", text)
    return unicodedata.normalize("NFKC", with_powers).translate(_TYPESET)


def _evaluated(term: _Term, values: Mapping[str, Tensor]) -> Any:
    if isinstance(term, _Operation):
        return term.function(*(_evaluated(operand, values) for operand in term.operands))
    return values[term] if isinstance(term, str) else term


class _Parser:
    """Turns text into a term, in which every constant part is worked out."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._text = " ".join(plain(text).split())
        self._names = {plain(name): name for name in names}
        self._words: dict[str, str] = {}

    def parse(self) -> _Term:
        if stray := re.search(r"[^-+*/() ]", _WORD.sub("", self._text)):
            raise InputError(f"{stray[0]!r} has no meaning; {_SYNTAX}")
        # Python sees a stand-in for each word, so that its keywords can be parameters.
        source = _WORD.sub(self._stand_in, self._text).strip()
        try:
            tree = ast.parse(source, mode="eval")
        except (SyntaxError, RecursionError, MemoryError):
            raise InputError(
                f"something is missing, or nested over {limits.NESTING.most} deep; {_SYNTAX}"
            ) from None
        return self._term(tree.body, depth=0)

    def _stand_in(self, word: re.Match[str]) -> str:
        stand_in = f"word{len(self._words)}"
        self._words[stand_in] = word[0]
        return f" {stand_in} "

    def _term(self, node: ast.expr, depth: int) -> _Term:
        limits.NESTING.check(depth, "the arithmetic")
        match node:
            case ast.Name(stand_in):
                return self._value(self._words[stand_in])
            case ast.UnaryOp(sign, operand):
                function, operands = _OPERATORS[type(sign)], [operand]
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                function, operands = _OPERATORS[type(symbol)], [left, right]
            case ast.Call(ast.Name(stand_in), [argument], []):
                function, operands = self._function(self._words[stand_in]), [argument]
            case _:
                raise InputError(f"something is not arithmetic; {_SYNTAX}")
        return _applied(function, [self._term(operand, depth + 1) for operand in operands])

    def _value(self, word: str) -> _Term:
        if word in self._names:
            return self._names[word]
        if word in _CONSTANTS:
            return _constant(_CONSTANTS[word])
        if re.fullmatch(_NUMBER, word):
            return _constant(complex(word) if word[-1] in "jJ" else float(word))
        message = f"{word} is unknown; the parameters are {', '.join(self._names.values())}"
        if word in ("i", "j", "I"):
            message += ", and the imaginary unit is 1j"
        raise InputError(message)

    def _function(self, word: str) -> Callable[..., Tensor]:
        if word not in FUNCTIONS:
            raise InputError(
                f"{word} is not a function; put a * in a product, or use {', '.join(FUNCTIONS)}"
            )
        return FUNCTIONS[word]


def _applied(function: Callable[..., Tensor], operands: list[Any]) -> _Term:
    if all(isinstance(operand, Tensor) for operand in operands):
        return _constant(function(*operands).item())
    if function is operator.pow:
        base, exponent = operands
        # Torch squares by a product, and not by a logarithm, only if the exponent is a number.
        if isinstance(exponent, Tensor) and not exponent.is_complex():
            return _Operation(function, (base, exponent.item()))
    return _Operation(function, tuple(operands))


def _constant(value: complex) -> Tensor:
    if not cmath.isfinite(value):
        raise InputError(f"a constant comes to {value}, but must be finite")
    kind = torch.complex128 if isinstance(value, complex) else torch.float64
    return torch.tensor(value, dtype=kind)
