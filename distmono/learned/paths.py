"""The accelerators that a model folder may name, and the ways in which they can help a solve."""

from collections.abc import Sequence
from typing import NamedTuple

from distmono.core.registry import Registry
from distmono.learned.accelerator import Accelerator
from distmono.learned.neural.hybrid import Hybrid
from distmono.learned.reduced.coarse import CoarseSpaces
from distmono.solvers import System
from distmono.solvers.batch import Assistance

ACCELERATORS = Registry[type[Accelerator]](
    "accelerator", "distmono.accelerators", {kind.name: kind for kind in (Hybrid, CoarseSpaces)}
)


class Path(NamedTuple):
    """The accelerator that gives the first guess, and the one that gives the method, by name."""

    guess: str | None
    method: str | None

    @property
    def name(self) -> str:
        """An accelerator's own guess followed by its own method is called "routed"."""
        return "routed" if self.guess == self.method else self.method or self.guess or ""


def paths(accelerators: Sequence[Accelerator]) -> list[Path]:
    """Each guess alone, and each method after the latest guess in the list; the simplest first."""
    found, guess = [], None
    for one in accelerators:
        if one.guesses:
            found.append(Path(guess := one.name, None))
        if one.corrects:
            found.append(Path(guess, one.name))
    return found


class Forced(NamedTuple):
    """Stands in for a model, and always takes one path."""

    accelerators: Sequence[Accelerator]
    path: Path

    def assist(self, system: System, rtol: float | None = None) -> Assistance | None:
        """None if the path has nothing to offer. A method can do without another's guess."""
        guess, method = self.path
        suited = {a.name: a for a in self.accelerators if a.name in self.path and a.suits(system)}
        if (method or guess) not in suited:
            return None
        start = suited[guess].guess(system) if guess in suited else None
        leaves = suited[guess].leaves(system, guess == method) if guess in suited else None
        if start is None and leaves is None and method in (None, guess):
            return None
        return Assistance(start, guess, suited[method].method(system) if method else None, leaves)
