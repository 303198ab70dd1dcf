"""What a case of the suite is, what it may use, and how it states a target."""

import importlib.util
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distmono import files
from distmono.job.report import Table
from distmono.work.runner import Runner
from distmono.work.timing import CPU, Stopwatch, Timing

RTOL = 1e-6

Value = TypeVar("Value")

Tables = dict[str, Table]
"""A case's rows by section. Those of the section "targets" come from `target`."""


class UnavailableError(Exception):
    """Raised by a case that cannot run here, with the reason. The suite then skips it."""


@dataclass
class Workbench:
    """What cases share: a folder to work in, a runner, the user's data folder, and their models.

    `systems` and `fineness` are the nonlinear cases' size of a batch, and scale of their meshes.
    """

    work: str
    runner: Runner
    data: str | None = None
    systems: int | None = None
    fineness: float = 1.0
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return what `make` gave for the first case that asked for `key`."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def data_file(self, name: str) -> str:
        if self.data is None or not files.exists(files.join(self.data, name)):
            raise UnavailableError(f"it needs --data, a folder with {name}")
        return files.join(self.data, name)


@dataclass(frozen=True)
class PayoffCase:
    """One measurement. A name such as "thruster/outputs" is also chosen by either of its parts."""

    name: str
    run: Callable[[Workbench], Tables]
    groups: tuple[str, ...] = ()

    @property
    def selectors(self) -> list[str]:
        return [self.name, *self.name.split("/"), *self.groups]


def require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UnavailableError(f"it needs {package}")


def target(
    measure: str,
    figure: float | None,
    goal: float | None = None,
    note: str = "",
    *,
    at_most: bool = False,
) -> dict[str, Any]:
    """A figure beside its `goal`, if it has one. A figure of None, for a failure, meets none."""
    row = {"measure": measure, "figure": figure, "target": None, "met": None, "note": note}
    if goal is None:
        return row
    met = figure is not None and (figure <= goal if at_most else figure >= goal)
    return row | {
        "target": f"{'at most' if at_most else 'at least'} {goal:,g}",
        "met": "yes" if met else "no",
    }


def cpu_time(work: Callable[[], Any], seconds: float = 1.0) -> Timing:
    """Repeat `work` until `seconds` of CPU time have passed; return its median time and result.

    On one thread this is the wall time of a quiet machine. The caller loads the kernels first.
    """
    watch = Stopwatch(CPU)
    while True:
        with watch:
            result = work()
        if watch.seconds >= seconds:
            return Timing(statistics.median(watch.laps), result)
