"""What a user of JAX would write for Darcy: batched CG, preconditioned by sine transforms.

The whole solve, with its assembly, is one compiled function. The transforms are matrix products,
which a GPU does faster than FFTs of such lengths.
"""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SETTINGS = [
    f"{scaling}, {precision}"
    for scaling, precision in itertools.product(("plain", "scaled"), ("float64", "float32"))
]
"""The preconditioner's variants: plain or scaled by `sqrt(a)`, and the transforms' precision."""

_MOST_STEPS = 1000


def prepared(a: np.ndarray, rtol: float, setting: str, device: torch.device) -> Callable[[], Any]:
    """A function that solves for `f = 1` on the unit square, with `a` already on the device.

    It returns the unknowns, (samples, n - 2, n - 2), and the steps that the slowest system took.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    n, (scaling, precision) = a.shape[1] - 1, setting.split(", ")
    waves = np.arange(1, n)
    sines = (np.sqrt(2 / n) * np.sin(np.pi * np.outer(waves, waves) / n)).astype(precision)
    squares = np.sin(np.pi * waves / (2 * n)) ** 2
    inverse = (1 / np.add.outer(squares, squares)).astype(precision)

    def dot(x: Any, y: Any) -> Any:
        return (x * y).sum((1, 2), keepdims=True)

    @jax.jit
    def solve(a: Any) -> Any:
        down = (a[:, 1:, 1:-1] + a[:, :-1, 1:-1]) * (n**2 / 2)
        across = (a[:, 1:-1, 1:] + a[:, 1:-1, :-1]) * (n**2 / 2)
        root = a[:, 1:-1, 1:-1] ** -0.5 if scaling == "scaled" else 1.0

        def apply(u: Any) -> Any:
            whole = jnp.pad(u, [(0, 0), (1, 1), (1, 1)])
            first = down * jnp.diff(whole[:, :, 1:-1], axis=1)
            second = across * jnp.diff(whole[:, 1:-1], axis=2)
            return -jnp.diff(first, axis=1) - jnp.diff(second, axis=2)

        def precondition(r: Any) -> Any:
            amplitudes = sines @ (root * r).astype(precision) @ sines
            return root * (sines @ (inverse * amplitudes) @ sines).astype(r.dtype)

        def step(state: Any) -> Any:
            u, r, p, last, count = state
            z = precondition(r)
            now = dot(r, z)
            p = z + now / last * p
            q = apply(p)
            length = now / dot(p, q)
            return u + length * p, r - length * q, p, now, count + 1

        def unfinished(state: Any) -> Any:
            return (dot(state[1], state[1]).max() > (rtol * (n - 1)) ** 2) & (
                state[4] < _MOST_STEPS
            )

        f = jnp.ones_like(a[:, 1:-1, 1:-1])
        u, *_, count = jax.lax.while_loop(unfinished, step, (0 * f, f, 0 * f, dot(f, f), 0))
        return u, count

    there = jax.device_put(a, jax.devices(device.type)[device.index or 0])
    return lambda: jax.block_until_ready(solve(there))


def runs_on(device: torch.device) -> bool:
    """Whether JAX is installed with support for that kind of device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It shares the GPU with torch.
    try:
        import jax

        return bool(jax.devices(device.type))
    except (ImportError, RuntimeError):
        return False
