"""Where a model's learned paths were measured to be faster than solving without them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distmono.learned.paths import PATHS
from distmono.learned.reduced.coarse import kind_of
from distmono.solvers import System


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
