"""The family of the demo: a damped membrane with two inclusions, driven through its resonances."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.sparse
from torch import Tensor

from distmono.core.errors import InputError
from distmono.problems.family import Family

_INCLUSIONS = [(0.3, 0.35, 0.18), (0.7, 0.65, 0.2)]  # x, y and radius


@dataclass(frozen=True)
class Membrane:
    """-div(a grad u) - (1 - i damping) w^2 u = f on the clamped unit square, by bilinear elements.

    Its parameters are `frequency`, which is w, and `stiffness`, which is `a` in the inclusions.
    Elsewhere `a` is 1. The weights are those two values of `a` and then the factor of the mass.
    The output is the mean of u under the load.
    """

    cells: int = 80
    frequencies: tuple[float, float] = (0.1, 36)
    stiffness: tuple[float, float] = (1, 3)
    damping: float = 0.02

    name: ClassVar[str] = "membrane"

    def __post_init__(self) -> None:
        if not 4 <= self.cells <= 1024:
            raise InputError(f"the membrane takes 4 to 1,024 cells a side, not {self.cells}")
        if not all(0 < low <= high < np.inf for low, high in (self.frequencies, self.stiffness)):
            raise InputError("frequencies and stiffness each need a positive lowest and highest")
        if not np.isfinite(self.damping):
            raise InputError(f"damping must be finite, not {self.damping}")

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        return self.family().sample(count, seed)

    def family(self) -> Family:
        cells = self.cells
        h, nodes = 1 / cells, np.arange((cells + 1) ** 2).reshape(cells + 1, -1)
        corners = np.stack(
            [nodes[i:, j:][:cells, :cells].ravel() for i in (0, 1) for j in (0, 1)], 1
        )
        points = h * np.stack(np.divmod(nodes.ravel(), cells + 1), 1)
        free, centres = nodes[1:-1, 1:-1].ravel(), points[corners].mean(1)

        def assembled(element: np.ndarray, among: np.ndarray) -> scipy.sparse.csr_array:
            own = corners[among]
            places = np.repeat(own, 4, 1).ravel(), np.tile(own, 4).ravel()
            entries = np.tile(element.ravel(), len(own))
            return scipy.sparse.csr_array((entries, places), (nodes.size,) * 2)[free][:, free]

        slope, line = np.array([[1, -1], [-1, 1]]) / h, np.array([[2, 1], [1, 2]]) * h / 6
        inside = [np.hypot(*(centres - (x, y)).T) < radius for x, y, radius in _INCLUSIONS]
        regions = [~np.any(inside, 0), np.any(inside, 0)]
        springs = [assembled(np.kron(slope, line) + np.kron(line, slope), one) for one in regions]
        mass = assembled(np.kron(line, line), np.ones(len(corners), bool))
        load = mass @ np.exp(-200 * ((points[free] - (0.72, 0.25)) ** 2).sum(1))
        inertia = (
            f"({float(self.damping)}j - 1) * frequency**2" if self.damping else "-frequency**2"
        )
        return Family(
            [*springs, mass],
            load,
            parameters={"stiffness": self.stiffness, "frequency": self.frequencies},
            formulas=[1, "stiffness", inertia],
            outputs=load[None] / load.sum(),
            points=points[free],
        )
