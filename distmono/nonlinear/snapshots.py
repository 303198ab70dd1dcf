"""The accelerator of a nonlinear problem: solved systems, and a router for solving more."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch

from distmono.files import tensors
from distmono.problems.nonlinear import Nonlinear
from distmono.problems.parameters import Parameters
from distmono.solvers.accelerator import Accelerator, Signature, Stored
from distmono.solvers.newton.equations import Equations
from distmono.solvers.newton.kernel import MaternKernel
from distmono.solvers.newton.router import NewtonRouter
from distmono.solvers.newton.system import Primer

_FILE = "solutions.safetensors"


@dataclass(frozen=True, eq=False)
class Snapshots(Accelerator):
    """A stored `Primer`. It holds numbers and the parameters' names, and refers to no code.

    The solutions are kept in double precision, beside the mixture that predicts from them. A guess
    in single precision would have a residual far above its error, and so cost a step.

    Attributes:
        read: Gives the file of the solutions, which only a solve needs.
        facts: What training measured: the numbers of systems, and the seconds that each part of a
            step took.
    """

    signature: Signature
    parameters: Parameters
    router: NewtonRouter
    facts: Mapping[str, Any]
    read: Callable[[], bytes]

    name = "snapshots"

    @classmethod
    def of(cls, problem: Nonlinear, primer: Primer, facts: Mapping[str, Any]) -> Self:
        arrays = {"table": primer.table, "changes": primer.changes, "residuals": primer.residuals}
        arrays |= {name: np.asarray(part) for name, part in primer.kernel._asdict().items()}
        content = tensors.encoded({name: torch.from_numpy(x) for name, x in arrays.items()})
        signature = _signature(problem.equations)
        return cls(signature, problem.inputs, primer.router, facts, partial(bytes, content))

    def primer(self, equations: Equations) -> Primer | None:
        names = self.parameters.names
        if _signature(equations) != self.signature or set(equations.names) != set(names):
            return None
        order, own = [names.index(name) for name in equations.names], self._arrays
        return Primer(
            ranges=np.array(self.parameters.ranges)[order],
            table=own["table"][:, order],
            changes=own["changes"],
            residuals=own["residuals"],
            kernel=MaternKernel(own["lengths"][order], own["bends"][order], float(own["nugget"])),
            router=self.router,
        )

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: x.numpy() for name, x in tensors.decoded(self.read()).items()}

    def info(self) -> dict[str, Any]:
        router = self.router
        counts = {name: self.facts[name] for name in ("solved", "failed")}
        return counts | {
            "most leaves": router.leaves,
            "steps a Jacobian": round(router.jacobian, 1),
        }

    def describe(self) -> dict[str, Any]:
        return {
            "parameters": list(self.parameters.options().items()),
            "router": asdict(self.router),
            "facts": dict(self.facts),
        }

    def contents(self) -> Iterator[tuple[str, bytes]]:
        yield _FILE, self.read()

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        record = stored.record
        parameters, router = (
            Parameters(dict(record["parameters"])),
            NewtonRouter(**record["router"]),
        )
        return cls(
            stored.signature, parameters, router, record["facts"], partial(stored.read, _FILE)
        )


def _signature(equations: Equations) -> Signature:
    return Signature(Nonlinear.name, None, equations.size, equations.dtype.kind == "c")
