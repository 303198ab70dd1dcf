"""A job's YAML file."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from distmono import files, problems
from distmono.core.errors import InputError
from distmono.core.settings import Strict
from distmono.hybrid.fit_corrector import blueprint_for
from distmono.hybrid.settings import HybridSettings
from distmono.job.sweep import SweepSection
from distmono.mixture.training.settings import MixtureSettings
from distmono.model.verdict import TOLERANCES
from distmono.networks import Blueprint, Space
from distmono.nonlinear.training import sample_count
from distmono.problems.importing import imported
from distmono.reduced.training import CoarseSettings
from distmono.reduced.transient.training import check_in_time

_EXAMPLES = Path(__file__).parent / "examples"
_IMPORTABLE = r"[\w.]+(?<!\.py):[\w.]+"
_NEEDS = {"stride": "files", "time": "files", "options": "simulator", "timeout": "simulator"}


class ProblemSection(Strict):
    """A problem by its registered name, or a nonlinear one as `module:name`.

    That module is installed or lies in `folder`.
    """

    name: str
    grid: int | list[int] | None = None
    boundary: str | list[str | list[str]] | None = None
    extent: float | list[float] = 1.0
    options: dict[str, Any] = {}
    folder: str = "."

    @property
    def is_imported(self) -> bool:
        return ":" in self.name

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        if not self.is_imported:
            if "folder" in given:
                raise InputError("folder goes only with a problem that is named as module:name")
        elif not re.fullmatch(_IMPORTABLE, self.name):
            raise InputError(f"write the problem as module:name, not {self.name!r}")
        elif strays := given & {"grid", "boundary", "extent"}:
            raise InputError(f"{self.name} has no {min(strays)}; pass its function options instead")
        return self

    def build(self) -> Any:
        if self.is_imported:
            return imported(self.name, self.folder, self.options)
        grid = problems.grid_for(self.name, self.grid, self.boundary, self.extent)
        return problems.create(self.name, grid, self.options)


class DataSection(Strict):
    """The mixture's data: the problem's random samples, the user's files, or their simulator's.

    `folder` is where relative paths start and where the simulator's module is looked for.
    """

    samples: PositiveInt = 4000
    seed: NonNegativeInt = 0
    hard: NonNegativeInt = 0
    files: list[str] = []
    stride: PositiveInt = 1
    time: int | None = None
    simulator: str | None = None
    options: dict[str, JsonValue] = {}
    timeout: PositiveFloat | None = None
    folder: str = "."

    @property
    def is_own(self) -> bool:
        """Whether the user brings the data, which the problem would otherwise draw."""
        return bool(self.files or self.simulator)

    @field_validator("files", mode="before")
    @classmethod
    def _take_one_or_many(cls, paths: Any) -> Any:
        return [paths] if isinstance(paths, str) else paths

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.simulator and not re.fullmatch(_IMPORTABLE, self.simulator):
            raise InputError(f"write the simulator as module:function, not {self.simulator!r}")
        given = self.model_dump(exclude_defaults=True)
        if self.files and (strays := given.keys() & {"simulator", "samples", "seed"}):
            raise InputError(f"{min(strays)} does not go with files, which are read whole")
        if self.hard and (self.is_own or self.samples < 500):
            raise InputError("hard needs 500 samples or more, drawn by the problem, to learn from")
        for key, source in _NEEDS.items():
            if key in given and source not in given:
                raise InputError(f"{key} goes only with {source}")
        return self


class BenchmarkSection(Strict):
    systems: PositiveInt = 64
    steps: PositiveInt = 80
    tolerances: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=1)] = (
        TOLERANCES
    )


class Config(Strict):
    """A job's configuration. A part of the model whose section is left out is not trained."""

    problem: ProblemSection | None = None
    data: DataSection = DataSection()
    mixture: MixtureSettings | None = None
    hybrid: HybridSettings | None = None
    coarse: CoarseSettings | None = None
    sweep: SweepSection | None = None
    benchmark: BenchmarkSection = BenchmarkSection()

    @field_validator("mixture", "hybrid", "coarse", "sweep", mode="before")
    @classmethod
    def _refuse_a_bare_heading(cls, section: Any) -> Any:
        if section is None:
            raise InputError("the section is empty; write {} for the defaults, or leave it out")
        return section

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.mixture or self.hybrid or self.coarse):
            raise InputError("there is nothing to train; add a mixture, hybrid or coarse section")
        if self.data.is_own and not self.mixture:
            raise InputError("only a mixture is trained on files or a simulator; add mixture: {}")
        if self.sweep and not self.coarse:
            raise InputError("a sweep needs a coarse section, whose model and rtol it uses")
        if self.problem is None:
            if not self.data.is_own or self.hybrid or self.coarse:
                raise InputError(
                    "add a problem section; only a mixture of files or a simulator needs none"
                )
            return self
        if self.problem.is_imported:  # Reading a job imports none of the user's code.
            if self.mixture or self.hybrid or self.sweep or not self.coarse:
                raise InputError("a nonlinear problem takes only coarse and benchmark sections")
            sample_count(self.coarse)
            return self
        problem = self.problem.build()
        if (self.hybrid or self.coarse) and not isinstance(problem, problems.LinearProblem):
            raise InputError(f"{problem.name} has no linear system for hybrid or coarse")
        if self.coarse:
            check_in_time(problem, self.coarse)
        if self.data.hard and not (hasattr(problem, "propose") and hasattr(problem, "label")):
            raise InputError(f"hard needs a problem with propose and label, unlike {problem.name}")
        if isinstance(problem, problems.Family):
            problem.parts()[0].draw(1, 0)  # It needs ranges, or enough typical weights.
        if self.sweep:
            self.sweep.check(problem)
        keyed = self.data.is_own or hasattr(problem, "pair")
        if self.mixture and not (keyed or (self.mixture.x and self.mixture.y)):
            raise InputError(f"{problem.name} has no pair, so the mixture must name its x and y")
        # A misspelt network would otherwise be found only when its stage comes.
        if self.mixture and self.mixture.expert != "auto" and (grids := problems.grids_of(problem)):
            Blueprint(self.mixture.expert, Space(grids[0]), Space(grids[1]), self.mixture.options)
        if self.hybrid:
            blueprint_for(problem.system(**problem.draw(2, 0)), self.hybrid.corrector)
        return self


def read_config(path: str) -> Config:
    """Read a file or, given only its name, one of the examples that come with distmono."""
    examples = {example.stem: example for example in _EXAMPLES.glob("*.yaml")}
    if files.exists(path) and not files.is_folder(path):
        return _beside(files.read_settings(path, Config, partial(_with_family_beside, path)), path)
    if path not in examples:
        raise InputError(
            f"there is no file {files.storage.shown(path)}; "
            f"give a YAML file, or one of the examples {', '.join(sorted(examples))}"
        )
    return files.read_settings(str(examples[path]), Config)


def _with_family_beside(path: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a family's file names resolved relative to the job's file, `path`."""
    problem = settings.get("problem")
    if not isinstance(problem, dict) or problem.get("name") != problems.Family.name:
        return settings
    home = files.absolute(path).rpartition("/")[0]

    def found(value: Any, are_files: bool) -> Any:
        if isinstance(value, dict):
            return {key: found(one, are_files) for key, one in value.items()}
        if isinstance(value, list):
            return [found(one, are_files) for one in value]
        if not isinstance(value, str):
            return value
        # A quoted number, such as "1e6", is not the name of a file.
        if re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", value):
            return float(value)
        if not are_files or "://" in value:
            return value
        return os.path.join(home, os.path.expanduser(value))

    options = problem.get("options", {})
    if isinstance(options, dict):
        options = {k: found(v, k not in ("parameters", "formulas")) for k, v in options.items()}
    return settings | {"problem": problem | {"options": options}}


def _beside(config: Config, path: str) -> Config:
    """Return `config` with the folder of its own data or code resolved relative to `path`."""
    home = os.path.dirname(files.absolute(path)) if files.is_local(path) else "."

    def resolved(section: DataSection | ProblemSection) -> DataSection | ProblemSection:
        folder = os.path.abspath(os.path.join(home, os.path.expanduser(section.folder)))
        return section.model_copy(update={"folder": folder})

    if config.data.is_own:
        return config.model_copy(update={"data": resolved(config.data)})
    if config.problem and config.problem.is_imported:
        return config.model_copy(update={"problem": resolved(config.problem)})
    return config
