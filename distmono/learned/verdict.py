"""Where a model's learned paths were measured to be faster than solving without them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distmono.learned.coarse import kind_of
from distmono.solvers import System

PATHS = {
    "mixture": "the mixture's first guess, then the classical method",
    "hybrid": "the LSTM router with the neural corrector, after any mixture's guess",
    "coarse": "a leaf's coarse space gives the first guess, then the classical method",
    "routed": "the same guess, then the cost-aware router over both correctors",
}


@dataclass(frozen=True)
class Verdict:
    """For each tolerance that was timed on systems of one `kind`, the winning path or None."""

    kind: str
    winners: Mapping[float, str | None]

    def path(self, system: System, rtol: float) -> str | None:
        """The winner at the loosest timed tolerance that is at least as tight as `rtol`."""
        timed = [tolerance for tolerance in self.winners if tolerance <= rtol]
        return self.winners[max(timed)] if timed and kind_of(system) == self.kind else None

    def describe(self) -> dict[str, Any]:
        winners = [{"rtol": rtol, "path": path} for rtol, path in self.winners.items()]
        return {"kind": self.kind, "winners": winners}

    @classmethod
    def restore(cls, record: Mapping[str, Any]) -> "Verdict":
        winners = {float(entry["rtol"]): entry["path"] for entry in record["winners"]}
        if unknown := set(winners.values()) - {None, *PATHS}:
            raise ValueError(f"its verdict names the unknown path {unknown.pop()!r}")
        return cls(str(record["kind"]), winners)
