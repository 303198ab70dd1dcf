"""The forward pass of many small MLP experts on a batch, in one kernel call.

A leaf gets only a few of a batch's inputs, and BLAS takes longer to start on so small a product
than to do it. So inputs go through all the layers six at a time, in tiles that stay in registers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from distmono.backends.numba.compiler import index, kernel
from distmono.backends.torch.mixture import Perceptron

_ROWS, _COLUMNS = 6, Perceptron.PADDING
_EXPERTS_AT_ONCE = 32  # They stay in memory for the call, whatever the cache's budget.
intrinsic: Callable[..., Any] = numba.extending.intrinsic


def ask(x: Tensor, groups: Mapping[int, np.ndarray], expert: Callable[[int], Perceptron]) -> Tensor:
    """Apply each leaf's `Perceptron` to its rows of `x`, as the reference's `ask_experts` does."""
    inputs, leaves, y = x.contiguous().numpy().reshape(x.shape[0], -1), list(groups), None
    for start in range(0, len(leaves), _EXPERTS_AT_ONCE):
        some = leaves[start : start + _EXPERTS_AT_ONCE]
        networks, rows = [expert(leaf) for leaf in some], [groups[leaf] for leaf in some]
        y = np.empty((len(inputs), *networks[0].shape), np.float32) if y is None else y
        addresses = np.array([network.weights.data_ptr() for network in networks])
        plan = np.concatenate(rows), np.array([len(own) for own in rows])
        forward(y.reshape(len(y), -1), inputs, *plan, addresses, networks[0].widths)
    return torch.from_numpy(y)


@kernel
def forward(
    y: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    addresses: np.ndarray,
    widths: np.ndarray,
) -> None:
    """Evaluate each expert on its rows of `x`, (samples, inputs), into `y`, (samples, outputs).

    Expert i takes the next `counts[i]` entries of `rows`, and has its `Perceptron.weights` at
    `addresses[i]`. `y` may be `x`.
    """
    length = widths.max() + _COLUMNS
    values, result = np.zeros((_ROWS, length), np.float32), np.zeros((_ROWS, length), np.float32)
    for leaf, end in enumerate(counts.cumsum()):
        for start in range(end - counts[leaf], end, _ROWS):
            own, address = rows[start : min(start + _ROWS, end)], addresses[leaf]
            for i, row in enumerate(own):
                _copy(values[i], x[row], widths[0])
            for layer in range(len(widths) - 1):
                n, m = widths[layer], widths[layer + 1]
                for column in range(0, m, _COLUMNS):
                    _tile(result, values, address, n, m, column)
                values, result, address = result, values, address + 4 * (n + 1) * m
                if 0 < layer < len(widths) - 3:
                    for i in range(len(own)):
                        _silu(values[i], m + -m % _COLUMNS)
            for i, row in enumerate(own):
                _copy(y[row], values[i], widths[-1])


@numba.njit(inline="always")
def _copy(target: np.ndarray, source: np.ndarray, count: int) -> None:
    for k in range(index(count)):
        target[k] = source[k]


@intrinsic
def _tile(_: Any, out: Any, values: Any, address: Any, n: Any, m: Any, column: Any) -> Any:
    """Compute sixteen columns, from `column` on, of `out = bias + values[:, :n] @ matrix`.

    The bias, (m,), and then the matrix, (n, m), lie at `address`. Columns past m come out as
    nonsense that nothing reads. `out` and `values` have one shape.
    """
    vector = ir.VectorType(ir.FloatType(), _COLUMNS)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), _COLUMNS), None)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        out, values = (
            context.make_array(signature.args[0])(context, builder, v) for v in given[:2]
        )
        address, n, m, column = given[2:]
        weights = builder.inttoptr(address, ir.FloatType().as_pointer())
        length = builder.extract_value(out.shape, 1)

        def at(start: Any, row: Any, width: Any, place: Any) -> Any:
            return builder.gep(start, [builder.add(builder.mul(row, width), place)])

        def columns(start: Any, row: Any, width: Any) -> Any:
            return builder.bitcast(at(start, row, width, column), vector.as_pointer())

        bias = builder.load(columns(weights, n.type(0), m), align=4)
        sums = [cgutils.alloca_once_value(builder, bias) for _ in range(_ROWS)]
        with cgutils.for_range(builder, n) as loop:
            row = builder.load(columns(weights, builder.add(loop.index, n.type(1)), m), align=4)
            for i, total in enumerate(sums):
                value = builder.load(at(values.data, n.type(i), length, loop.index))
                lone = builder.insert_element(vector(None), value, ir.IntType(32)(0))
                term = builder.fmul(
                    builder.shuffle_vector(lone, lone, first_lane), row, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for i, total in enumerate(sums):
            builder.store(builder.load(total), columns(out.data, n.type(i), length), align=4)

    return numba.void(out, values, *[numba.int64] * 4), emit


@kernel
def _silu(values: np.ndarray, count: int) -> None:
    """Apply SiLU in place to the first `count` of `values`.

    The library's exp does not vectorise, so this takes exp(t) as 2^k times a short Taylor series.
    """
    single = np.float32
    for i in range(index(count)):
        t = min(max(-values[i], single(-30)), single(60)) * single(1 / np.log(2))
        k = np.rint(t)
        r, power = (t - k) * single(np.log(2)), single(1)
        for term in (6, 5, 4, 3, 2, 1):
            power = single(1) + power * (r * single(1 / term))
        values[i] /= single(1) + power * np.int32((np.int32(k) + 127) << 23).view(np.float32)
