"""Error against size: mixtures beside single networks that had the same CPU time to fit."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from distmono import files
from distmono.bench.mono.studies import Study
from distmono.bench.report import Table
from distmono.core.timing import CPU, Stopwatch
from distmono.files.local_runner import LocalRunner
from distmono.mixture import MoNO
from distmono.mixture.training.stages import prepare
from distmono.model.model import Model, load
from distmono.model.prediction import evaluate
from distmono.networks import Blueprint, Schedule, Space, weights

LEAVES = (1, 4, 16, 64)
EQUAL_ACTIVE = "one expert, equal active size"
EQUAL_TOTAL = "one expert, equal total size"
FNO = "neuraloperator FNO"

Fitted = tuple[Model, float]
"""A model and the CPU seconds that fitting it took."""


def compare(study: Study, seed: int, work: str) -> Table:
    contenders = {f"mixture of {n}": mixture(study, n, seed, work) for n in LEAVES}
    sixteen, seconds = contenders["mixture of 16"]
    # Pruning must not shrink the rival: it is as large as all 16 leaves would be.
    large = _as_large_as(study, 16 * sixteen.info()["active_parameters"])
    for name, options, rate in ((EQUAL_ACTIVE, study.small, 2e-2), (EQUAL_TOTAL, large, 1e-2)):
        changes = {"options": options, "learning_rate": rate}
        contenders[name] = _single(study, name, seconds, seed, work, changes)
    if seed == 0:
        contenders |= dict(fnos(study, work))
    return [
        {"contender": name, "seed": seed} | measured(study, model) | {"fitting CPU s": spent}
        for name, (model, spent) in contenders.items()
    ]


def measured(study: Study, model: Model) -> dict[str, Any]:
    info, errors = model.info(), evaluate(model, study.test())
    return {
        "leaves kept": info["leaves"],
        "active parameters": info["active_parameters"],
        "total parameters": info["total_parameters"],
        "mean error": errors["mean_error"],
        "worst error": errors["worst_error"],
    }


def mixture(study: Study, leaves: int, seed: int, work: str) -> Fitted:
    """The mixtures of one seed are the top levels of one tree, so they share their fits.

    The time counts every node down to that level, inner ones too.
    """

    def train() -> tuple[MoNO, float]:
        settings = study.settings(leaves=max(LEAVES), height=len(LEAVES) - 1, seed=seed)
        candidates = prepare(study.training(), settings, files.join(work, "fits"), study.grids)
        height = LEAVES.index(leaves)
        depths = candidates.tree.depths()
        fits = [node for node in candidates.fits if depths[node.node] <= height]
        replace(candidates, fits=fits).train(LocalRunner())
        return candidates.pruned(height), sum(node.evidence().seconds for node in fits)

    return _kept(study, f"mixture of {leaves}", seed, work, train)


def fnos(study: Study, work: str) -> Iterator[tuple[str, Fitted]]:
    """neuraloperator's FNO in each width, if it is installed."""
    _, seconds = mixture(study, 16, 0, work)
    for width in study.fno_widths if find_spec("neuralop") else ():
        name = f"{FNO}, width {width}"
        rates = {"learning_rate": 1e-2, "weight_decay": 1e-2}
        changes = {"expert": "neuraloperator", "options": {"width": width}, **rates}
        yield name, _single(study, name, seconds, 0, work, changes)


def _single(
    study: Study, name: str, seconds: float, seed: int, work: str, changes: dict[str, Any]
) -> Fitted:
    """One network, fitted for `seconds`. Its set-up comes free."""

    def train() -> tuple[MoNO, float]:
        settings = study.settings(leaves=1, seed=seed, **changes)
        candidates = prepare(study.training(), settings, files.join(work, "fits"), study.grids)
        (node,) = candidates.fits
        timed: dict[str, Any] = vars(node.schedule) | {
            "steps": 10000,
            "checks": 3,
            "seconds": seconds,
        }
        node = replace(node, schedule=_Timed(**timed))
        replace(candidates, fits=[node]).train(LocalRunner())
        mono, spent = candidates.pruned(), node.evidence().seconds
        files.remove(files.join(candidates.folder, "shards"))
        return mono, spent

    return _kept(study, name, seed, work, train)


@dataclass(frozen=True)
class _Timed(Schedule):
    """The usual schedule, stretched over however many steps fit in `seconds` of CPU time."""

    seconds: float = 0.0

    def places(self) -> Iterator[float]:
        watch = Stopwatch(CPU)
        while (share := watch.elapsed / self.seconds) < 1:
            yield 1 + share * (self.steps - 1)
        yield self.steps


def _as_large_as(study: Study, parameters: int) -> dict[str, int]:
    source, target = map(Space, study.grids)

    def size(width: int) -> int:
        network = Blueprint("coefficient", source, target, study.large | {"width": width}).build()
        return sum(part.numel() for part in weights(network).values())

    return study.large | {"width": bisect.bisect_left(range(2048), parameters, lo=1, key=size)}


def _kept(
    study: Study, name: str, seed: int, work: str, train: Callable[[], tuple[MoNO, float]]
) -> Fitted:
    """Train a model once, and keep it for other cases and for a resumed run."""
    folder = files.join(work, "models", f"{study.problem.name} {name} {seed}".replace(" ", "-"))
    if not files.exists(record := files.join(folder, "seconds.json")):
        mono, seconds = train()
        Model(mono).save(files.join(folder, "model"), overwrite=True)
        files.write_json(record, seconds)
    return load(files.join(folder, "model")), files.read_json(record)
