"""A batch of nonlinear systems, and what a model knows about such batches."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distmono.core.arrays import Array, as_numpy
from distmono.linalg.outputs import Outputs
from distmono.solvers.newton.equations import Equations
from distmono.solvers.newton.kernel import MaternKernel
from distmono.solvers.newton.router import NewtonRouter


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearSystem:
    """The `equations` at each row of `table`, (samples, parameters), which may need gradients.

    Attributes:
        tensors: Whether the caller gave tensors, and so gets tensors.
        single: Whether the caller gave one sample without an axis of samples.
    """

    equations: Equations
    table: Tensor
    outputs: Outputs | None = None
    tensors: bool = False
    single: bool = False

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"NonlinearSystem({len(self)} samples of {self.equations.size} unknowns)"

    def like_input(self, values: Tensor) -> Array:
        """Convert `values` to the caller's kind of array: NumPy's, or a tensor on its device."""
        return values.to(self.table.device) if self.tensors else as_numpy(values)


class Primer(NamedTuple):
    """Systems that were solved before a batch, and the router that was trained on them.

    Attributes:
        ranges: Those of the parameters in training, (parameters, 2). They fix the `coordinates`.
        table: The parameters of the solved systems, (systems, parameters).
        changes: Each one's solution less its start, (systems, unknowns).
        residuals: The norm of each one's residual.
        kernel: The one that interpolates them best.
    """

    ranges: np.ndarray
    table: np.ndarray
    changes: np.ndarray
    residuals: np.ndarray
    kernel: MaternKernel
    router: NewtonRouter
