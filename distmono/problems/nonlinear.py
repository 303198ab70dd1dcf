"""A user's nonlinear problem, given by its residual and its Jacobian."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from distmono.core.errors import ConvergenceWarning, InputError
from distmono.linalg.outputs import Outputs
from distmono.problems.family_files import checked_array, checked_outputs
from distmono.problems.parameters import Parameters
from distmono.solvers import solve
from distmono.solvers.newton.equations import Equations, Fault, called, numbers
from distmono.solvers.newton.steps import SOLVED
from distmono.solvers.newton.system import NonlinearSystem

SAMPLE_RTOL = 1e-10
"""The tolerance of solutions that are data for learning."""

_TAKEN = {"parameters", "u", "outputs"}


class Nonlinear:
    """The systems `residual(u, p) = 0`, one for each value of the parameters `p`.

        cubic = Nonlinear(
            lambda u, p: A @ u + p["c"] * u**3 - f,
            lambda u, p: A + diags_array(3 * p["c"] * u**2),
            start=np.zeros(len(f)),
            parameters={"c": (1, 100)},
        )
        solve(cubic.system(c=np.linspace(1, 100, 500))).u  # (n, 500)

    Args:
        residual: Returns (n,) for one sample's unknowns `u`, (n,), and a dict `p` of floats.
        jacobian: Returns the residual's derivative by `u` as a SciPy matrix or an array, (n, n).
        start: Where Newton's method would start, (n,), or a function of `p` that returns it.
            Residuals are relative to the one there. If it is complex, so is `u`.
        parameters: Each parameter's name and range, as in `{"E": (1, 10)}`.
        outputs: k linear outputs of a solution, as an array or a sparse matrix, (k, n).
    """

    name: ClassVar[str] = "nonlinear"

    def __init__(
        self,
        residual: Callable[..., Any],
        jacobian: Callable[..., Any],
        start: Any,
        parameters: Mapping[str, Any],
        *,
        outputs: Any = None,
    ) -> None:
        for name, function in (("residual", residual), ("jacobian", jacobian)):
            if not callable(function):
                raise InputError(f"{name} must be a function of u and p, the parameters by name")
        self.inputs = Parameters(parameters)
        if taken := sorted(_TAKEN & set(self.inputs.names)):
            raise InputError(f"a parameter cannot be called {taken[0]}")
        self.residual, self.jacobian, self.parameters = residual, jacobian, self.inputs.options()
        ranges = np.array(self.inputs.ranges)
        first = checked_array(self._typical(start, ranges) if callable(start) else start, "start")
        if first.ndim != 1:
            raise InputError(
                f"start has shape {first.shape}, but must be a vector of all the unknowns"
            )
        self.start = start if callable(start) else first
        self.outputs = None if outputs is None else checked_outputs(outputs, len(first))
        self.observer = None if outputs is None else Outputs(self.outputs)
        self.equations = Equations(
            residual, jacobian, self.start, self.inputs.names, ranges, len(first), first.dtype
        )

    def __repr__(self) -> str:
        return f"Nonlinear({', '.join(self.fields)}; {self.equations.size} unknowns)"

    @property
    def fields(self) -> tuple[str, ...]:
        return self.inputs.names

    def _typical(self, start: Callable[..., Any], ranges: np.ndarray) -> np.ndarray:
        """The start in the middle of the ranges, which gives the number and type of unknowns."""
        middle = dict(zip(self.inputs.names, ranges.mean(1).tolist(), strict=True))
        try:
            return numbers("start", called("start", start, middle))
        except Fault as fault:
            raise InputError(f"in the middle of the ranges, {fault}") from fault

    def system(self, parameters: Any = None, **named: Any) -> NonlinearSystem:
        """Return the systems for `parameters` by name, which may also be keywords.

        Their solution `u` is (n, samples). One sample may come without its axis of samples, and
        then so does `u`.
        """
        if (parameters is not None) == bool(named):
            raise InputError(
                f"give the parameters {', '.join(self.fields)} either as a mapping or as keywords"
            )
        given = named or parameters
        table = self.inputs.table(given)
        arrays = given.values() if isinstance(given, Mapping) else [given]
        tensors = any(isinstance(one, Tensor) for one in arrays)
        single = self.inputs.is_single(given)
        return NonlinearSystem(self.equations, table, self.observer, tensors, single)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw each of the parameters from its range, (count,)."""
        return self.inputs.named(torch.from_numpy(self.inputs.draw(count, seed)))

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw parameters, and add their solutions `u`, (count, n), and any `outputs`.

        Raises `InputError` if a system has no solution, since its `u` would pass for one.
        """
        drawn = self.draw(count, seed)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solution: Any = solve(self.system(drawn), rtol=SAMPLE_RTOL)
        if len(failed := np.flatnonzero(~np.isin(solution.status, SOLVED))):
            raise InputError(
                f"{len(failed)} of {count} samples have no solution, so mend the problem or narrow "
                f"its ranges. Sample {failed[0]}: {solution.reason[failed[0]]}"
            )
        outputs = {} if solution.outputs is None else {"outputs": solution.outputs}
        return drawn | {"u": solution.u.T} | outputs
