"""Default settings on other kinds of data: trajectories, vector fields and a few snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import interpolate

from distmono import files
from distmono.bench.mono import accuracy
from distmono.bench.mono.accuracy import EQUAL_ACTIVE, FNO, MIXTURE, TimedModel
from distmono.bench.mono.equations import KuramotoSivashinsky, NavierStokes, ShockTubes
from distmono.bench.mono.studies import Study
from distmono.core.grid import Grid
from distmono.job.report import Table
from distmono.model.fitting import fit
from distmono.pipelines.prediction import evaluate
from distmono.problems import Burgers
from distmono.work.timing import CPU, Stopwatch

SNAPSHOTS = ("graetz.npz", "airfoil.npz")
"""The files that `snapshots` reads."""

_SEARCH_SHARE = 0.1  # of the mixture's time, for each setting of the FNO that is tried
_MUON = {"optimiser": "muon", "learning_rate": 2e-2, "weight_decay": 1e-2}
_FNO_SEARCH: list[dict[str, Any]] = [
    {"options": {"width": 16, "modes": 8}, "learning_rate": 1e-2, "weight_decay": 1e-4},
    {"options": {"width": 16, "modes": 8}} | _MUON,
    {"options": {"width": 16, "modes": 16}} | _MUON,
    {"options": {"width": 32, "modes": 12}} | _MUON,
]

Target = tuple[str, float, str, float]
"""What was measured, its value, "at most" or "at least", and the bound."""


@dataclass(frozen=True, eq=False)
class Unannounced(Study):
    """A study whose data comes as bare arrays, so that training must work out all about them."""

    tested: int = 500

    @property
    def grids(self) -> None:
        return None

    def training(self) -> dict[str, Any]:
        return _sample(self.problem, self.samples, 1)

    def test(self) -> dict[str, Any]:
        return _sample(self.problem, self.tested, 2)


@cache
def _sample(problem: Any, count: int, seed: int) -> dict[str, Any]:
    return problem.sample(count, seed)


STUDIES: dict[str, Study] = {
    "trajectories": Unannounced(KuramotoSivashinsky(), 200, settings={"trajectories": "u"}),
    "navier-stokes": Unannounced(NavierStokes(), 600, tested=200),
    "shock-tubes": Unannounced(ShockTubes(), 16000),
    "viscosity": Study(
        Burgers(Grid(128, "periodic"), viscosity=0.008), 16000, settings={"symmetries": ["shift"]}
    ),
}


def compare(name: str, work: str) -> Table:
    """Measure the default mixture on one of the `STUDIES`, and the rivals that its targets name."""
    study = STUDIES[name]
    contenders = {MIXTURE: accuracy.mixture(study, 0, work)}
    model, seconds = contenders[MIXTURE]
    info = model.info()
    if name == "shock-tubes":
        same = {"expert": info["expert"]["kind"], "options": info["expert"]["options"]}
        same["symmetries"] = info["symmetries"]
        contenders[EQUAL_ACTIVE] = accuracy.fitted(study, same, 0, work, seconds)
    if name in ("navier-stokes", "shock-tubes") and find_spec("neuralop"):
        contenders[FNO] = _searched_fno(study, work, seconds)
    rows = []
    for contender, (model, spent) in contenders.items():
        row = {"contender": contender, "expert": model.info()["expert"]["kind"]}
        row |= accuracy.measured(study, model) | {"fitting CPU s": spent}
        if model.mixture().stepper:
            last = evaluate(model, study.test())["by_step"][-1]
            row |= {"last step's error": last["mean_error"]}
            row |= {"last step's coverage": last.get("coverage", 0.0)}
        rows.append(row)
    return rows


def _searched_fno(study: Study, work: str, seconds: float) -> TimedModel:
    """The FNO with the settings that did best on validation samples, fitted for `seconds`."""

    def validation_error(settings: dict[str, Any]) -> float:
        model = accuracy.fitted(study, settings, 1, work, _SEARCH_SHARE * seconds)[0]
        return model.info()["held_out_error"] or np.inf

    tried = ({"expert": "neuraloperator"} | settings for settings in _FNO_SEARCH)
    return accuracy.fitted(study, min(tried, key=validation_error), 0, work, seconds)


def snapshots(folder: str) -> Table:
    """Fit four fifths of each file of `SNAPSHOTS`, and test on the rest, beside SciPy."""
    rows = []
    for name in SNAPSHOTS:
        with files.open_arrays(files.join(folder, name)) as arrays:
            p, u = arrays.read("p"), arrays.read("u")
        (p, asked), (u, true) = (np.split(one, [4 * len(one) // 5]) for one in (p, u))
        with Stopwatch(CPU) as watch:
            model = fit({"x": p, "y": u})
        errors = {
            method: float(np.mean(np.linalg.norm(v - true, axis=1) / np.linalg.norm(true, axis=1)))
            for method, v in [(MIXTURE, model.predict(asked)), *_scipy(p, u, asked)]
        }
        ours = errors.pop(MIXTURE)
        best = min(
            (method for method in errors if np.isfinite(errors[method])), key=errors.__getitem__
        )
        theirs = {"SciPy's best": best, "its mean error": errors[best]}
        rows.append({"file": name, "mean error": ours, "fitting CPU s": watch.seconds} | theirs)
    return rows


def _scipy(p: np.ndarray, u: np.ndarray, asked: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for kernel in ("linear", "thin_plate_spline", "cubic", "quintic"):
        yield f"RBFInterpolator, {kernel}", interpolate.RBFInterpolator(p, u, kernel=kernel)(asked)
    if p.shape[1] == 1:
        order = p[:, 0].argsort()
        for method in (interpolate.CubicSpline, interpolate.PchipInterpolator):
            yield method.__name__, method(p[order, 0], u[order])(asked[:, 0])
        yield (
            "piecewise linear",
            interpolate.make_interp_spline(p[order, 0], u[order], 1)(asked[:, 0]),
        )


def targets(cases: dict[str, Table]) -> Iterator[Target]:
    for row in cases.get("trajectories", []):
        yield "trajectories: error after 40 steps", row["last step's error"], "at most", 0.03
        for what, key in (("one step", "coverage"), ("40 steps", "last step's coverage")):
            for side, bound in (("at least", 0.85), ("at most", 0.95)):
                yield f"trajectories: errors within their bounds, {what}", row[key], side, bound
    for name in ("navier-stokes", "shock-tubes"):
        for rival in cases.get(name, [])[1:]:
            ratio = cases[name][0]["mean error"] / rival["mean error"]
            bound = 0.5 if rival["contender"] == FNO else 0.6
            yield f"{name}: error / {rival['contender']}", ratio, "at most", bound
    for row in cases.get("viscosity", []):
        yield "viscosity: active parameters", row["active parameters"], "at most", 13000
        yield "viscosity: mean error", row["mean error"], "at most", 0.002
    for row in cases.get("snapshots", []):
        ratio = row["mean error"] / row["its mean error"]
        yield f"{row['file']}: error / SciPy's best", ratio, "at most", 1
        yield f"{row['file']}: CPU seconds", row["fitting CPU s"], "at most", 20
