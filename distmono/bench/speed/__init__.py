"""`solve` against the classical solvers that a user can install.

Everything runs in this one process, since a ratio of times is only fair on one idle core.
"""

import importlib.util
import itertools
import logging
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure

from distmono import backends, files
from distmono.bench.payoff import families, hindsight
from distmono.bench.speed import calls, gpu, media, scaling
from distmono.core import devices
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.job.contest import ROUNDS, Contest, cpu_threads
from distmono.job.report import Report, Table
from distmono.problems import Darcy, Helmholtz
from distmono.work.runner import Progress

_SQUARE = Grid((129, 129))
_CONTESTS = {
    "darcy-65": Contest(Darcy(Grid((65, 65))), {"pyamg": 20, "SuperLU": None, "PETSc": 4}),
    "darcy-129": Contest(Darcy(_SQUARE), {"pyamg": 20, "SuperLU": 8, "PETSc": 9}),
    "darcy-257": Contest(Darcy(Grid((257, 257))), {"pyamg": 20, "SuperLU": None, "PETSc": 4}),
    "darcy-85": Contest(Darcy(Grid((85, 85))), {"pyamg": 10, "SuperLU": None}),
    "darcy-128": Contest(Darcy(Grid((128, 128))), {"pyamg": 10, "SuperLU": None}),
    "darcy-100x37": Contest(Darcy(Grid((100, 37))), {"pyamg": 10, "SuperLU": None}),
    "darcy-3d-33": Contest(Darcy(Grid((33, 33, 33))), {"pyamg": 15, "PETSc": None}),
    "darcy-3d-65": Contest(Darcy(Grid((65, 65, 65))), {"pyamg": 15, "PETSc": None}),
    "contrast": Contest(Darcy(_SQUARE, (1, 1e4)), {"pyamg": 5, "SuperLU": None}),
    "contrast-scattered": Contest(
        Darcy(_SQUARE, (1, 1e4), "harmonic"),
        {"pyamg": None, "SuperLU": 10, "CHOLMOD": 3},
        scattered=True,
    ),
    "single": Contest(Darcy(Grid((257, 257))), {"pyamg": 5, "SuperLU": None}, systems=1),
    "helmholtz": Contest(Helmholtz(_SQUARE), {"SuperLU": 1}),
    "helmholtz-absorbing": Contest(Helmholtz(Grid((65, 65), "absorbing")), {"SuperLU": 5}),
    "finite-elements": Contest(media.FiniteElements(), {"SuperLU": 8, "CHOLMOD": 3, "PARDISO": 3}),
    "upwind": Contest(media.Upwind(), {"BiCGSTAB": 1}, systems=1),
}
_MEASURES: dict[str, Callable[[], Table]] = {
    "growth": scaling.growth,
    "threads": scaling.two_threads,
    "one-large-system": scaling.one_large_system,
    "first-call": scaling.first_call,
    "kernel": scaling.main_kernel,
}
_THREE_MATERIALS, _NINE_MATERIALS = (partial(families.sectors, count) for count in (3, 9))
_ON_FINITE_ELEMENTS: dict[str, Callable[[], Table]] = {
    "one-small-matrix": partial(calls.one_matrix, refinements=3, target=0.8),
    "one-matrix": partial(calls.one_matrix, refinements=5, target=1.5),
    "new-load": calls.new_load,
    "three-materials": partial(calls.whole_fields, _THREE_MATERIALS, target=75),
    "nine-materials": partial(calls.little_to_learn, _NINE_MATERIALS, target=1.15),
}
_ROUTED = ("darcy-129", "contrast", "contrast-scattered", "helmholtz", "finite-elements")


def contests(data: str | None) -> dict[str, Contest]:
    """Return the contests that can run here, by name. The folder `data` holds the real media."""
    found = _CONTESTS | (_media_cases(data) if data else {})
    if importlib.util.find_spec("skfem") is None:
        del found["finite-elements"]
    return found


def _media_cases(data: str) -> dict[str, Contest]:
    spe10, electrode = (files.join(data, "media", f"{name}.npz") for name in ("spe10", "electrode"))
    return {
        "spe10-sections": Contest(
            media.Reservoir(spe10, False), {"SuperLU": 8, "CHOLMOD": None}, 60
        ),
        # Without its second pass, pyamg takes several times as long here.
        "spe10": Contest(media.Reservoir(spe10, True), {"pyamg": 8}, 1, tried="second pass"),
        "electrode": Contest(media.Electrode(electrode), {"pyamg": 10}, systems=1),
        "electrode-slices": Contest(
            media.Electrode(electrode, False), {"SuperLU": None, "CHOLMOD": None}
        ),
    }


def _measures(data: str | None) -> dict[str, Callable[[], Table]]:
    found = _MEASURES | {"router": partial(_router, data)}
    if importlib.util.find_spec("skfem"):
        found |= _ON_FINITE_ELEMENTS
    if data:
        thruster = partial(families.thruster, files.join(data, "families", "thruster.mat"))
        found["thruster"] = partial(calls.whole_fields, thruster, target=75)
        found["thruster-calls"] = partial(calls.sequence, thruster, target=30)
    return found


def _router(data: str | None) -> Table:
    """Compare the router with the best single method, on batches too small to learn from."""
    cases = {name: one for name, one in contests(None).items() if name in _ROUTED}
    if data:
        slices = media.TwoPhases(files.join(data, "media", "electrode.npz"))
        cases["slices at a contrast of 1e4"] = Contest(slices, {})
    rows: Table = []
    for (name, contest), count in itertools.product(cases.items(), (1, 8)):
        make = partial(contest.problem.system, **contest.fields(count, seed=1))
        found = hindsight.untrained(make, contest.rtol)
        row = {
            "measure": f"time of the router over {found['best single method']}, {count} of {name}",
            "value": found["ratio"],
            "at most": hindsight.TARGET,
            "ms": found["ms router"],
            "ms of the rival": found["ms single"],
        }
        rows.append(row)
    return rows


def run(
    case: str | None, out: str, progress: Progress, data: str | None = None
) -> tuple[Table, Table]:
    """Write the report, and return its two tables: the contests, and the other measurements.

    If a GPU has been asked for, its cases run instead. A case that raises gets a row with its
    `failure`.
    """
    if devices.wanted() not in ("auto", "cpu"):
        return [], _on_a_gpu(case, out, progress, devices.resolve())
    cases = {name: one.run for name, one in contests(data).items()} | _measures(data)
    names = list(cases) if case is None else case.split(",")
    if unknown := [name for name in names if name not in cases]:
        raise InputError(
            f"unknown case {unknown[0]!r}; there are {', '.join(cases)}. "
            "Real media and the thruster need --data, and finite elements need scikit-fem"
        )
    chosen = {name: cpu_threads(1)(cases[name]) for name in names}
    return _tables(_each(chosen, partial(_write, out), progress))


def _each(
    cases: Mapping[str, Callable[[], Table]], write: Callable[[Table], None], progress: Progress
) -> Table:
    """Run the cases, and `write` the rows after each, since the next may end the process."""
    rows: Table = []
    for done, (name, work) in enumerate(cases.items()):
        progress("timing", done, len(cases))
        try:
            rows += [{"case": name, **row, "met": _verdict(row)} for row in work()]
        except Exception as error:
            logging.getLogger("distmono").error("%s failed:\n%s", name, traceback.format_exc())
            failure = f"{type(error).__name__}: {error}"
            rows.append({"case": name, "measure": "nothing", "met": "no", "failure": failure})
        write(rows)
    progress("timing", len(cases), len(cases))
    return rows


def _tables(rows: Table) -> tuple[Table, Table]:
    return [row for row in rows if "solver" in row], [row for row in rows if "measure" in row]


def _write(out: str, rows: Table) -> None:
    races, others = _tables(rows)
    report = Report("distmono against classical solvers")
    if races:
        report.text(
            "Milliseconds a system on one thread, to a relative residual of 1e-8, with a new "
            "coefficient for each system and set-up counted. Our time includes assembly and "
            "verification; peers get their matrix ready made, and run with the fastest of several "
            "settings that converges. The ratio is their time over ours: the median of "
            f"{ROUNDS} interleaved rounds, beside the lowest and the highest. "
            "PETSc runs if petsc4py is installed, CHOLMOD if scikit-sparse is, "
            "and PARDISO if pypardiso is."
        )
        report.figure(_bars(races), "Milliseconds a system, for each case and solver")
        report.table(races)
    if others:
        report.heading("Other measurements")
        report.table(others)
    report.write(out, rows)


def _on_a_gpu(case: str | None, out: str, progress: Progress, device: torch.device) -> Table:
    if case is not None and case not in gpu.CASES:
        raise InputError(f"unknown case {case!r}; on a GPU there are {', '.join(gpu.CASES)}")
    chosen = {
        name: partial(work, device) for name, work in gpu.CASES.items() if case in (None, name)
    }
    # Asked first, since after some errors CUDA answers nothing.
    write = partial(_write_for_a_gpu, out, torch.cuda.get_device_name(device))
    with devices.using(device):
        return _each(chosen, write, progress)


def _write_for_a_gpu(out: str, name: str, rows: Table) -> None:
    reason = backends.why_unusable()
    report = Report("distmono on a GPU")
    report.text(
        f"One {name}, with "
        + (f"plain torch, since {reason}. " if reason else "Triton's kernels. ")
        + "Solves on grids reach a relative residual of 1e-8, and outputs 1e-6. Their times count "
        "assembly, set-up and verification, and are medians after a first call, which compiles. "
        "JAX runs the fastest of its settings on arrays that are on the device already. The "
        "targets are for an H100."
    )
    report.table(rows)
    report.write(out, rows)


def _verdict(row: dict[str, Any]) -> str | None:
    if row.get("target"):
        met = row["ratio"] >= row["target"]
    elif "at least" in row or "at most" in row:
        met = row.get("at least", 0) <= row["value"] <= row.get("at most", row["value"])
    else:
        return row.get("met")
    return "yes" if met else "no"


def _bars(contests: Table) -> Figure:
    cases, solvers = (
        list(dict.fromkeys(row[key] for row in contests)) for key in ("case", "solver")
    )
    figure = Figure((9, 1.2 + 0.55 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for place, solver in enumerate(solvers):
        rows = [row for row in contests if row["solver"] == solver and "milliseconds" in row]
        heights = [cases.index(row["case"]) + 0.2 * place for row in rows]
        axes.barh(heights, [row["milliseconds"] for row in rows], 0.2, label=solver)
    axes.set_yticks([place + 0.2 for place in range(len(cases))], cases)
    axes.set(xscale="log", xlabel="milliseconds a system")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(solvers))
    return figure
