"""What a job's results depend on beside its configuration: files, a problem and a simulator.

A file is known by its content. Code is known by what it makes, since a change may lie in any
module that it imports.
"""

from typing import Any

import numpy as np
import torch

from distmono import files, problems
from distmono.core.arrays import Fields, as_fields
from distmono.files.storage import shown
from distmono.job import data, hard, simulation
from distmono.job.comparison import differing_array
from distmono.job.config import Config
from distmono.nonlinear import solving
from distmono.pipelines import generation
from distmono.work.fingerprints import fingerprint

FINGERPRINTS, PROBE = "inputs.json", "probe.npz"

_PROBES = 4


def record(config: Config, work: str) -> None:
    """Store in `work` what `change` will compare with, unless an earlier attempt has."""
    problem = config.problem and config.problem.build()
    if not files.exists(files.join(work, FINGERPRINTS)):
        if probe := _probe(config, problem):
            files.write_arrays(files.join(work, PROBE), probe)
        files.write_json(files.join(work, FINGERPRINTS), _fingerprints(config, problem))


def change(config: Config, out: str, work: str) -> str | None:
    """Describe an input that has changed since the job in `out` began, if one has."""
    problem: Any = config.problem and config.problem.build()
    pairs, failures = files.join(out, data.PAIRS), files.join(out, data.FAILURES)
    if files.exists(files.join(work, FINGERPRINTS)):
        before = files.read_json(files.join(work, FINGERPRINTS))
        for name, content in _fingerprints(config, problem).items():
            if before.get(name) != content:
                return f"{name} has changed"
    if files.exists(files.join(work, PROBE)):
        probe = files.read_arrays(files.join(work, PROBE))
        if key := differing_array(probe, _probe(config, problem)):
            return f"{problem.name} gives another {key} than it did"
    if config.data.simulator:
        return simulation.change(config.data, pairs, failures, work)
    if config.mixture and not config.data.files:
        return _change_in_samples(config, problem, [pairs, files.join(work, hard.DRAWN)])
    return None


def _change_in_samples(config: Config, problem: Any, data_sets: list[str]) -> str | None:
    """Compare the start of the first of `data_sets` that exists with what `problem` makes."""
    stored = next(filter(files.exists, data_sets), None)
    if stored is None:
        return None
    trained = problem.parts()[0] if isinstance(problem, problems.Family) else problem
    now = generation.first_block(trained, config.data.samples, config.data.seed)
    rows = slice(len(next(iter(now.values()))))
    with files.open_arrays(stored) as arrays:
        before = {key: arrays.read(key, rows) for key in arrays.shapes}
    if config.data.hard:
        before.pop(hard.KEY, None)
    if key := differing_array(before, now):
        return f"{problem.name} gives another {key} than {shown(stored)} holds"
    return None


def _fingerprints(config: Config, problem: Any) -> dict[str, str]:
    found = {"a matrix or an array of the family": fingerprint(problems.contents(problem))}
    for excerpt in data.excerpts_of(config.data):
        assert config.mixture
        with data.pairs_in(excerpt, config.mixture) as pairs:
            found[shown(excerpt.path)] = fingerprint(data.blocks(pairs, config.mixture))
    return found


def _probe(config: Config, problem: Any) -> Fields:
    """A few of the problem's systems and hard samples, for a job that will ask for such."""
    if isinstance(problem, problems.Nonlinear):
        return solving.probe(problem.equations, problem.inputs.draw(_PROBES, 0))
    probe: dict[str, Any] = {}
    if config.hybrid or config.coarse:
        system = problem.system(**problem.draw(_PROBES, 0))
        vectors = torch.from_numpy(np.random.default_rng(0).normal(size=system.f.shape))
        probe |= {"right-hand side": system.f, "matrix": system.matrix.apply(vectors.to(system.f))}
    if config.data.hard:
        labelled = problem.label(as_fields(problem.propose(_PROBES, 0)))
        probe |= {f"hard {key}": values for key, values in labelled.items()}
    return as_fields(probe)
