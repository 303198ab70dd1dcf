"""The interface between a model and its accelerators, the learned parts that help a solve."""

from abc import ABC
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from distmono.core.grid import Grid
from distmono.solvers import Method, System
from distmono.solvers.greedy import Leaves
from distmono.solvers.newton.equations import Equations
from distmono.solvers.newton.system import Primer
from distmono.solvers.outputs import Verified
from distmono.solvers.stepping.runs import Estimated, Runs


@dataclass(frozen=True)
class Signature:
    """The kind of system that an accelerator was trained on or a verdict was timed on.

    Unknowns are comparable only between systems of one signature. `size` counts the unknowns.
    """

    problem: str | None
    grid: Grid | None
    size: int
    complex: bool

    @classmethod
    def of(cls, system: System) -> "Signature":
        name = system.problem and system.problem.name
        return cls(name, system.grid, system.matrix.size, system.dtype.is_complex)

    def __str__(self) -> str:
        numbers, grid = "complex" if self.complex else "real", self.grid
        if grid is None:
            return f"{numbers} sparse {self.size}"
        return f"{numbers} {self.problem} {grid.shape} {grid.boundary} {grid.extent}"

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, record: Mapping[str, Any]) -> "Signature":
        return cls(**{**record, "grid": record["grid"] and Grid(**record["grid"])})


class Stored(NamedTuple):
    """A saved accelerator. `read(name)` gives a file; `memory` bounds the bytes of leaves kept."""

    signature: Signature
    record: Mapping[str, Any]
    read: Callable[[str], bytes]
    memory: int | None


class Accelerator(ABC):
    """A learned aid to a solve: an initial guess, a method with learned correctors, or both.

    Attributes:
        name: Its key in `paths.ACCELERATORS`, and the folder of its files in a model.
        guesses: Whether it has a `guess`. `corrects` says the same of `method`.
        signature: The kind of system that it was trained on.
    """

    name: ClassVar[str]
    guesses: ClassVar[bool] = False
    corrects: ClassVar[bool] = False
    signature: Signature

    def suits(self, system: System) -> bool:
        """Whether this accelerator may be asked for a guess or a method for `system`."""
        return Signature.of(system) == self.signature

    def guess(self, system: System) -> Tensor | None:
        """The initial guess, (samples or 1, *matrix.shape), or None if no sample is familiar."""
        return None

    def leaves(self, system: System, correct: bool) -> Leaves | None:
        """Each sample's leaf and a guess for each leaf, which a tree gives in place of `guess`.

        If `correct` is true, the result also offers each leaf's correctors.
        """
        return None

    def method(self, system: System) -> Method | None:
        """A method to try before the classical ones."""
        return None

    def outputs(self, system: System, rtol: float) -> Verified | None:
        """The batch's outputs, as far as they can be computed and verified without the mesh."""
        return None

    def evolved(self, runs: Runs, rtol: float, field: bool) -> Estimated | None:
        """The results of runs in time, with their estimated errors. `rtol` says what is enough."""
        return None

    def primer(self, equations: Equations) -> Primer | None:
        """Solved systems of a nonlinear problem, if they have these parameters and unknowns."""
        return None

    def info(self) -> dict[str, Any]:
        """The summary that `distmono info` prints."""
        return self.describe()

    def describe(self) -> dict[str, Any]:
        """The JSON values that `restore` needs, beside the signature and the files."""
        return {}

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """The accelerator's files, as pairs of a name inside its folder and the bytes."""
        return iter(())

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        raise NotImplementedError
