"""A job's sweep: the verified outputs of a family at many inputs, written to one file."""

import math
import warnings
from collections import Counter
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from distmono import files
from distmono.core import memory
from distmono.core.arrays import as_numpy
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.core.settings import Strict
from distmono.model.model import load
from distmono.problems import Family
from distmono.solvers import solve
from distmono.work.runner import Runner
from distmono.work.timing import Stopwatch

FILE = "sweep.npz"
MOST_SAMPLES = 10**7

_BLOCK = 250_000  # samples of one task, which are enough to repay its loading of the model
_ANSWERS = "outputs", "residual", "converged"


class SweepSection(Strict):
    """Either a grid with so many `points` along each named parameter, or random `samples`."""

    points: dict[str, PositiveInt] | None = None
    samples: Annotated[PositiveInt, Field(le=MOST_SAMPLES)] | None = None
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.points is None) == (self.samples is None):
            raise InputError("give either points, for a grid, or samples, for random inputs")
        if self.count > MOST_SAMPLES:
            raise InputError(f"its grid has {self.count:,} points; the limit is {MOST_SAMPLES:,}")
        return self

    @property
    def count(self) -> int:
        return self.samples or math.prod((self.points or {}).values())

    def check(self, problem: Any) -> None:
        """Raise `InputError` unless `problem` can be swept in this way."""
        if not isinstance(problem, Family) or problem.outputs is None:
            raise InputError("a sweep needs a family with outputs")
        if taken := sorted(set(_ANSWERS) & set(problem.fields)):
            raise InputError(f"a sweep's answer is called {taken[0]}, so rename that parameter")
        if self.points is not None:
            if problem.parameters is None:
                raise InputError("a sweep's points need named parameters; ask for samples instead")
            if set(self.points) != set(problem.fields):
                raise InputError(
                    f"a sweep's points need a count for each of {', '.join(problem.fields)}, but "
                    f"have one for {', '.join(self.points) or 'none'}"
                )
        # The blocks and their concatenation exist together.
        columns = 2 * problem.outputs.shape[0] + problem.count + 1
        memory.require(16 * columns * self.count, f"the outputs of {self.count:,} samples")

    def axes(self, family: Family) -> dict[str, np.ndarray]:
        """Each parameter's values on the grid, in the family's order; empty for random samples."""
        if self.points is None:
            return {}
        return {
            name: _spaced(low, high, self.points[name])
            for name, (low, high) in family.parameters.items()
        }

    def table(self, family: Family) -> np.ndarray:
        """The inputs, (samples, columns). On a grid, the last parameter changes fastest."""
        if self.points is None:
            return as_numpy(family.weighting.draw(self.count, self.seed))
        columns = np.meshgrid(*self.axes(family).values(), indexing="ij")
        return np.stack([column.ravel() for column in columns], 1)


class Swept(NamedTuple):
    """The answers of a sweep, how many samples each method finished, and the wall time."""

    outputs: np.ndarray
    residual: np.ndarray
    converged: np.ndarray
    methods: Counter[str]
    seconds: float


def run(
    settings: SweepSection, family: Family, rtol: float, model: str, file: str, runner: Runner
) -> Swept:
    """Solve for the outputs with the model in the folder `model`, and write them to `file`."""
    with Stopwatch() as watch:
        table = settings.table(family)
        blocks = np.array_split(table, math.ceil(len(table) / _BLOCK))
        found = list(runner.map("Sweeping", partial(_solved, model, rtol), blocks, gpu=True))
        answers = {name: np.concatenate([one[name] for one, _ in found]) for name in _ANSWERS}
        inputs = family.weighting.named(torch.from_numpy(table))
        files.write_arrays(file, {name: as_numpy(x) for name, x in inputs.items()} | answers)
    methods = sum((counts for _, counts in found), Counter[str]())
    return Swept(**answers, methods=methods, seconds=watch.seconds)


def _solved(
    folder: str, rtol: float, table: np.ndarray
) -> tuple[dict[str, np.ndarray], Counter[str]]:
    model = load(folder)
    system = model.problem.system(**model.problem.weighting.named(torch.tensor(table)))
    # The report counts the samples that fail.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        solution = solve(system, rtol=rtol, model=model, field=False)
    answers = {name: as_numpy(torch.as_tensor(getattr(solution, name))) for name in _ANSWERS}
    return answers, Counter(solution.method[solution.converged].tolist())


def _spaced(low: float, high: float, count: int) -> np.ndarray:
    """Space a range as it is sampled: evenly in its logarithm if it is on one side of zero.

    A single point lies in the middle.
    """
    space = np.geomspace if np.sign(low) * np.sign(high) > 0 else np.linspace
    return space(low, high, count) if count > 1 else space(low, high, 3)[1:2]
