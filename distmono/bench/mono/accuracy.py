"""Error against size: the default mixture beside single networks that had the same CPU time."""

import bisect
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from distmono import files
from distmono.bench.mono.studies import Study
from distmono.job.report import Table
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.model.model import Model, load
from distmono.networks import Blueprint, Schedule, Space, weights
from distmono.pipelines.prediction import evaluate
from distmono.work.fingerprints import work_name
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import CPU, Stopwatch

MIXTURE = "mixture"
EQUAL_ACTIVE = "one expert, equal active size"
EQUAL_TOTAL = "one expert, equal total size"
FNO = "neuraloperator FNO"
PLAIN = ", AdamW and no symmetries"

_WITHOUT = {"optimiser": "adamw", "symmetries": []}
_LARGE = {"learning_rate": 1.5e-2}
_FNO: dict[str, Any] = {"optimiser": "muon", "learning_rate": 2e-2, "batch_size": 32}
_FNO |= {"weight_decay": 1e-2, "slopes": 0.3}

TimedModel = tuple[Model, float]
"""A model and the CPU seconds that fitting it took."""


def compare(study: Study, seed: int, work: str) -> Table:
    contenders = {MIXTURE: mixture(study, seed, work)}
    if study.large:
        model, seconds = contenders[MIXTURE]
        info = model.info()
        # Pruning must not shrink the rival: it is as large as all the leaves allowed would be.
        total = MixtureSettings.of(**study.settings).leaves * info["active_parameters"]
        large = {"expert": "coefficient", "options": _as_large_as(study, total)} | _LARGE
        same = {"expert": info["expert"]["kind"], "options": info["expert"]["options"]}
        singles = {EQUAL_ACTIVE: same, EQUAL_TOTAL: large} | fno_settings(study)
        for name in [EQUAL_TOTAL, *list(fno_settings(study))[-1:]]:
            singles[name + PLAIN] = singles[name] | _WITHOUT | {"learning_rate": 1e-2}
        contenders[MIXTURE + PLAIN] = fitted(study, study.settings | same | _WITHOUT, seed, work)
        for name, settings in singles.items():
            contenders[name] = fitted(study, settings, seed, work, seconds)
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
        "coverage": errors.get("coverage", 0.0),
        "bound / error": errors.get("bound_ratio") or 0.0,
    }


def mixture(study: Study, seed: int, work: str) -> TimedModel:
    """Return the study's fitted mixture and its CPU seconds.

    The time includes the tests of symmetry, the trials and the experts of the inner nodes.
    """
    return fitted(study, study.settings, seed, work)


def fno_settings(study: Study) -> dict[str, dict[str, Any]]:
    """Return the settings of neuraloperator's FNO at each width, or none if it is not installed."""
    return {
        f"{FNO}, width {width}": {"expert": "neuraloperator", "options": {"width": width}} | _FNO
        for width in (study.fno_widths if find_spec("neuralop") else ())
    }


def fitted(
    study: Study, settings: dict[str, Any], seed: int, work: str, seconds: float | None = None
) -> TimedModel:
    """Train a model once, and keep it for other cases and for a resumed run.

    Given `seconds`, it fits a single network for that much CPU time, not counting the set-up.
    """
    name = work_name(study.problem.name, study.problem, study.samples, settings, seed)
    folder = files.join(work, name)
    record = files.join(folder, "seconds.json")
    if not files.exists(record):
        if seconds:
            settings = settings | {"leaves": 1}
        chosen = MixtureSettings.of(seed=seed, **settings)
        data, declared = study.training(), study.problem.symmetries
        with tempfile.TemporaryDirectory() as scratch:
            watch = Stopwatch(CPU)
            candidates = prepare(data, chosen, scratch, study.grids, declared=declared)
            if seconds:
                watch = Stopwatch(CPU)
                (node,) = candidates.fits
                timed: dict[str, Any] = vars(node.schedule) | {"steps": 10**7, "checks": 3}
                node = replace(node, schedule=replace(_Timed(**timed), seconds=seconds))
                candidates = replace(candidates, fits=[node])
            model = Model(candidates.finished(LocalRunner()))
            model.save(files.join(folder, "model"), overwrite=True)
        files.write_json(record, watch.elapsed)
    return load(files.join(folder, "model")), files.read_json(record)


@dataclass(frozen=True)
class _Timed(Schedule):
    """The usual schedule, stretched over however many steps fit in `seconds` of CPU time."""

    clock = CPU


def _as_large_as(study: Study, parameters: int) -> dict[str, int]:
    source = target = Space(study.problem.grid)
    fixed = study.large or {}

    def size(width: int) -> int:
        network = Blueprint("coefficient", source, target, fixed | {"width": width}).build()
        return sum(part.numel() for part in weights(network).values())

    return fixed | {"width": bisect.bisect_left(range(2048), parameters, lo=1, key=size)}
