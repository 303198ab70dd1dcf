"""The accelerators that a model folder may name, and the ways in which they can help a solve."""

from collections.abc import Sequence
from typing import NamedTuple

from distmono.core.registry import Registry
from distmono.hybrid.hybrid import Hybrid
from distmono.nonlinear.snapshots import Snapshots
from distmono.reduced.bases import ReducedBases
from distmono.reduced.transient.accelerator import Transient
from distmono.solvers import System
from distmono.solvers.accelerator import Accelerator
from distmono.solvers.batch import Assistance
from distmono.solvers.outputs import Verified

ACCELERATORS = Registry[type[Accelerator]](
    "accelerator",
    "distmono.accelerators",
    {kind.name: kind for kind in (Hybrid, ReducedBases, Transient, Snapshots)},
)


class Path(NamedTuple):
    """One way to help a solve: the names of the accelerators that give its guess and method."""

    guess: str | None
    method: str | None

    @property
    def name(self) -> str:
        """The name in reports: the method's accelerator, else the guess's; "routed" if the same."""
        return "routed" if self.guess == self.method else self.method or self.guess or ""


def paths(accelerators: Sequence[Accelerator]) -> list[Path]:
    """The paths that these accelerators allow, the simplest first.

    They are each guess alone, and each method after the latest guess in the list.
    """
    found, guess = [], None
    for one in accelerators:
        if one.guesses:
            found.append(Path(guess := one.name, None))
        if one.corrects:
            found.append(Path(guess, one.name))
    return found


class Forced(NamedTuple):
    """A stand-in for a model that always takes one path, whatever the verdict."""

    accelerators: Sequence[Accelerator]
    path: Path

    def assist(self, system: System, rtol: float | None = None) -> Assistance | None:
        """The path's guess, method and leaves for `system`, or None if it has nothing to offer.

        A method is still offered when another accelerator's guess is unavailable.
        """
        guess, method = self.path
        suited = {a.name: a for a in self.accelerators if a.name in self.path and a.suits(system)}
        if (method or guess) not in suited:
            return None
        start = suited[guess].guess(system) if guess in suited else None
        leaves = suited[guess].leaves(system, guess == method) if guess in suited else None
        if start is None and leaves is None and method in (None, guess):
            return None
        return Assistance(start, guess, suited[method].method(system) if method else None, leaves)

    def outputs(self, system: System, rtol: float) -> Verified | None:
        return verified_outputs([a for a in self.accelerators if a.name in self.path], system, rtol)


def verified_outputs(
    accelerators: Sequence[Accelerator], system: System, rtol: float
) -> Verified | None:
    """The outputs of the first accelerator that can give them without the mesh."""
    found = (one.outputs(system, rtol) for one in accelerators if one.suits(system))
    return next(filter(None, found), None)
