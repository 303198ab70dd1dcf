"""`distmono bench mono`: does the mixture help, and does it keep its promises of speed and size?

Everything runs in this process on one thread, and times are its CPU seconds.
"""

import re
from collections.abc import Callable
from functools import partial

from distmono import files
from distmono.bench.mono import accuracy, elsewhere, growth, page, resources, use
from distmono.bench.mono.studies import STUDIES
from distmono.core.errors import InputError
from distmono.core.threads import threads
from distmono.job.report import Table
from distmono.work.fingerprints import fingerprint, own_code
from distmono.work.folders import clear_work
from distmono.work.runner import Progress

WORK = "mono-work"
CASES = (*STUDIES, "real-darcy", "unfamiliar", "memory", "scaling", "stacking", "throughput")
_CURVES = {"leaves-burgers": "burgers", "leaves-corrosion": "corrosion"}
CASES += (*elsewhere.STUDIES, "snapshots", *_CURVES)
_FILES = {"real-darcy": use.FILES, "snapshots": elsewhere.SNAPSHOTS}

_INPUTS, _CODE = "inputs.json", "distmono's code"


def check(case: str | None, data: str | None) -> None:
    if case not in (None, *CASES):
        raise InputError(f"unknown case {case!r}; there are {', '.join(CASES)}")
    if case in _FILES and case not in _with_files(data):
        raise InputError(f"{case} needs --data, a folder that holds {', '.join(_FILES[case])}")
    if case is None and data and not _with_files(data):
        raise InputError(f"--data holds the files of neither {' nor '.join(_FILES)}")


def _with_files(data: str | None) -> list[str]:
    """The cases whose files are in the folder `data`."""
    return [
        case
        for case, names in _FILES.items()
        if data and all(files.exists(files.join(data, name)) for name in names)
    ]


def clear(out: str) -> None:
    """Remove what earlier runs have measured in `out`."""
    work = files.join(out, WORK)
    clear_work(work, [*_measured(work), _INPUTS])


def run(case: str | None, out: str, data: str | None, seeds: int, progress: Progress) -> Table:
    """Measure one case or all, report on everything measured in `out`, and return the targets."""
    check(case, data)
    work = files.join(out, WORK)
    _record_inputs(work, data)
    pieces: list[tuple[str, int, Callable[[], Table]]] = [
        (name, seed, partial(accuracy.compare, study, seed, work))
        for seed in range(seeds)
        for name, study in STUDIES.items()
    ]
    on_files = {"real-darcy": use.real_darcy, "snapshots": elsewhere.snapshots}
    # The first seed of everything comes before any second one, so a short run shows the most.
    pieces[len(STUDIES) : len(STUDIES)] = [
        *((name, 0, partial(on_files[name], data or "")) for name in _with_files(data)),
        ("unfamiliar", 0, partial(use.unfamiliar, work)),
        ("memory", 0, resources.memory),
        ("scaling", 0, resources.scaling),
        ("stacking", 0, resources.stacking),
        ("throughput", 0, partial(use.throughput, work)),
        *((name, 0, partial(elsewhere.compare, name, work)) for name in elsewhere.STUDIES),
        *((name, 0, partial(growth.curve, STUDIES[study])) for name, study in _CURVES.items()),
    ]
    # The long preset takes over half an hour a seed, so it runs only when it is named.
    pieces = [p for p in pieces if case == p[0] or (case is None and p[0] != "darcy-long")]
    with threads(1):
        for done, (name, seed, measure) in enumerate(pieces):
            progress("Measuring", done, len(pieces))
            path = files.join(work, f"{name}-{seed}.json")
            # A timing is cheap once its models exist, so asking for it by name repeats it.
            if not files.exists(path) or case in ("stacking", "throughput"):
                files.write_json(path, [{"case": name} | row for row in measure()])
        progress("Measuring", len(pieces), len(pieces))
    tables = [files.read_json(files.join(work, name)) for name in _measured(work)]
    return page.write(out, [row for table in tables for row in table])


def _measured(work: str) -> list[str]:
    """The names of the files in `work` that hold the table of a case and a seed."""
    pattern = re.compile(rf"({'|'.join(CASES)})-\d+\.json")
    return [name for name in files.storage.entries(work) if pattern.fullmatch(name)]


def _record_inputs(work: str, data: str | None) -> None:
    """Record the code and the files that are measured, or refuse if `work` has others' results."""
    path, now = files.join(work, _INPUTS), {_CODE: own_code()}
    if data:
        names = (name for case in _with_files(data) for name in _FILES[case])
        now |= {name: fingerprint(files.read_bytes(files.join(data, name))) for name in names}
    before = files.read_json(path) if files.exists(path) else {_CODE: None}
    changed = [name for name in now if name in before and before[name] != now[name]]
    if changed and _measured(work):
        raise InputError(
            f"{changed[0]} has changed since the results in {files.storage.shown(work)} were "
            "measured; choose another --out, or add --overwrite"
        )
    files.write_json(path, before | now)
