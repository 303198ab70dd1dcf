"""Three equations that the mixture was not designed on, each with a plain solver in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import fft

from distmono.core.arrays import Fields

_GAMMA = 1.4


def _lawson(
    modes: np.ndarray,
    linear: np.ndarray,
    nonlinear: Callable[[np.ndarray], np.ndarray],
    time: float,
    steps: int,
) -> np.ndarray:
    """Advance v' = linear * v + nonlinear(v) by Runge-Kutta 4 with an integrating factor."""
    h = time / steps
    half = np.exp(h * linear / 2)
    for _ in range(steps):
        k1 = nonlinear(modes)
        k2 = nonlinear(half * (modes + h / 2 * k1))
        k3 = nonlinear(half * modes + h / 2 * k2)
        k4 = nonlinear(half * (half * modes + h * k3))
        modes = half * (half * (modes + h / 6 * k1) + h / 3 * (k2 + k3)) + h / 6 * k4
    return modes


@dataclass(frozen=True)
class KuramotoSivashinsky:
    """u_t + u u_x + u_xx + u_xxxx = 0 on a period of 22, where it is chaotic.

    A sample is a run `u`, (steps + 1, points), on the attractor, with one unit between its times.
    """

    points: int = 64
    steps: int = 40

    name, symmetries = "kuramoto-sivashinsky", ()

    def sample(self, count: int, seed: int) -> Fields:
        numbers = np.arange(self.points // 2 + 1)
        k = 2 * np.pi / 22 * numbers
        derivative = 1j * k * (3 * numbers < self.points)

        def advanced(modes: np.ndarray, time: int) -> np.ndarray:
            def advection(v: np.ndarray) -> np.ndarray:
                return -derivative * fft.rfft(fft.irfft(v) ** 2 / 2)

            return _lawson(modes, k**2 - k**4, advection, time, 10 * time)

        noise = fft.rfft(np.random.default_rng(seed).normal(size=(count, self.points)))
        states = [advanced(noise * ((numbers > 0) & (numbers < 8)), 100)]
        for _ in range(self.steps):
            states.append(advanced(states[-1], 1))
        return {"u": fft.irfft(np.stack(states, axis=1)).astype(np.float32)}


@dataclass(frozen=True)
class NavierStokes:
    """Decaying flow on a torus of side 2 pi: the velocity, (points, points, 2), at 0 and 1."""

    points: int = 32
    viscosity: float = 0.02

    name, symmetries = "navier-stokes", ()

    def sample(self, count: int, seed: int) -> Fields:
        n = self.points
        kx, ky = np.meshgrid(fft.fftfreq(n, 1 / n), fft.rfftfreq(n, 1 / n), indexing="ij")
        squares, kept = kx**2 + ky**2, (3 * abs(kx) < n) & (3 * ky < n)

        def velocity(vorticity: np.ndarray) -> np.ndarray:
            stream = vorticity / np.maximum(squares, 1)
            return fft.irfft2(np.stack([1j * ky * stream, -1j * kx * stream]))

        def advection(vorticity: np.ndarray) -> np.ndarray:
            fluxes = fft.rfft2(velocity(vorticity) * fft.irfft2(vorticity))
            return -1j * (kx * fluxes[0] + ky * fluxes[1]) * kept

        noise = fft.rfft2(np.random.default_rng(seed).normal(size=(count, n, n)))
        first = 10 * noise * np.exp(-squares / 8) * (squares > 0)
        last = _lawson(first, -self.viscosity * squares, advection, 1, 20)
        x, y = (np.moveaxis(velocity(one), 0, -1).astype(np.float32) for one in (first, last))
        return {"x": x, "y": y}


@dataclass(frozen=True)
class ShockTubes:
    """Riemann problems of an ideal gas: density, velocity and pressure, (cells, 3), at 0 and 0.15.

    The scheme is MUSCL with the minmod limiter, the HLL flux and Heun's steps. Both ends are open.
    """

    cells: int = 128

    name, symmetries = "shock-tubes", ()

    def sample(self, count: int, seed: int) -> Fields:
        random = np.random.default_rng(seed)
        states = random.uniform([0.25, -0.4, 0.2], [1, 0.4, 1], (2, count, 3))
        left, right = states.transpose(0, 2, 1)[..., None]
        membrane = random.uniform(0.35, 0.65, (count, 1))
        share = np.clip(membrane * self.cells - np.arange(self.cells), 0, 1)
        first = (share * left + (1 - share) * right).astype(np.float32)
        blocks = np.array_split(first, -(-count // 64), axis=1)  # Each stays in the cache.
        last = np.concatenate([self._solved(block) for block in blocks], axis=1)
        return {"x": np.moveaxis(first, 0, -1), "y": np.moveaxis(last, 0, -1)}

    def _solved(self, primitive: np.ndarray) -> np.ndarray:
        steps = round(0.7 * self.cells)
        ratio, state = 0.15 / steps * self.cells, _conserved(primitive)
        for _ in range(steps):
            guess = state - ratio * np.diff(_fluxes(state))
            state = (state + guess - ratio * np.diff(_fluxes(guess))) / 2
        return _primitive(state)


def _conserved(primitive: np.ndarray) -> np.ndarray:
    rho, u, p = primitive
    return np.stack([rho, rho * u, p / (_GAMMA - 1) + rho * u**2 / 2])


def _primitive(conserved: np.ndarray) -> np.ndarray:
    rho, momentum, energy = conserved
    return np.stack([rho, momentum / rho, (_GAMMA - 1) * (energy - momentum**2 / (2 * rho))])


def _fluxes(conserved: np.ndarray) -> np.ndarray:
    """The fluxes through the faces, (3, samples, cells + 1)."""
    cells = np.pad(_primitive(conserved), [(0, 0), (0, 0), (2, 2)], "edge")
    jumps = np.diff(cells)
    behind, ahead = jumps[..., :-1], jumps[..., 1:]
    slopes = np.clip(behind, np.minimum(ahead, 0), np.maximum(ahead, 0))
    left, right = cells[..., 1:-2] + slopes[..., :-1] / 2, cells[..., 2:-1] - slopes[..., 1:] / 2
    rho, u, p = sides = np.stack([left, right], axis=1)
    states, sound = _conserved(sides), np.sqrt(_GAMMA * p / rho)
    fluxes = states * u + np.stack([np.zeros_like(p), p, p * u])
    low, high = np.minimum((u - sound).min(0), 0), np.maximum((u + sound).max(0), 0)
    upwind = high * fluxes[:, 0] - low * fluxes[:, 1]
    return (upwind + low * high * (states[:, 1] - states[:, 0])) / (high - low)
