"""A job's folder: whether a job may start or carry on there, and which files there are a job's.

`job.json` is written before anything else. It is the record of the other files, since their
names follow from the configuration that it holds.
"""

import re
from collections.abc import Iterator
from typing import Any

from distmono import files
from distmono.core.errors import InputError
from distmono.files import storage
from distmono.files.storage import shown
from distmono.job import data, hard, inputs, report, schedule, simulation, sweep
from distmono.job.config import Config
from distmono.model import folder as model_folder
from distmono.work.folders import clear_work

MODEL, WORK, CURVES, TIMES = "model", "work", "tensorboard", "seconds.json"

_RECORD = "job.json"
_SECTIONS = {"problem", "data", "mixture", "benchmark"}
# The curves of one fit, in the folder of its stage.
_CURVE = re.compile(
    r"(experts|correctors|routers?|bases|time|\d+)/[^/]+/events\.out\.tfevents\.[^/]+"
)

Settings = dict[str, Any]


def claim(config: Config, out: str, overwrite: bool) -> None:
    """Check that `out` is free, or holds this job unfinished and with its inputs unchanged.

    Otherwise `overwrite` removes the files of the job that is there. Nothing else is removed, and
    so the job is refused if anything else is in its way.
    """
    if files.exists(out) and not files.is_folder(out):
        raise InputError(f"{shown(out)} is a file, but --out takes a folder")
    data.check(config, out)
    old = _recorded(out)
    own = _names(old) if old else []
    wanted = _names(config.model_dump(mode="json"))
    report.check_absent(out, [name for name in wanted if name not in own])
    model_folder.check_replaceable(files.join(out, MODEL), overwrite=True)
    if old and not files.exists(files.join(out, report.PAGE)):
        change = _other_setting(old, config) or inputs.change(config, out, files.join(out, WORK))
        if change is None:
            return
        if not overwrite:
            raise InputError(
                f"the job in {shown(out)} cannot carry on: {change}. "
                "Choose another --out, or add --overwrite to start afresh"
            )
    elif files.exists(out) and files.listdir(out) and not overwrite:
        raise InputError(f"{shown(out)} exists; choose another --out, or add --overwrite")
    if old:
        _remove(old, out)
        begin(config, out)


def begin(config: Config, out: str) -> None:
    files.write_json(files.join(out, _RECORD), config.model_dump(mode="json"))


def remove_work(out: str) -> None:
    own = [TIMES, inputs.FINGERPRINTS, inputs.PROBE, hard.DRAWN, simulation.PIECES]
    clear_work(files.join(out, WORK), own)


def _recorded(out: str) -> Settings | None:
    """The configuration of the job in `out`, or None if no job has run there."""
    try:
        stored = files.read_json(files.join(out, _RECORD))
    except InputError:
        return None
    is_ours = isinstance(stored, dict) and _SECTIONS.issubset(stored)
    return stored if is_ours and isinstance(stored["data"], dict) else None


def _names(settings: Settings) -> list[str]:
    """What a job with these settings writes in its folder, beside its model."""
    always = [_RECORD, report.PAGE, report.RESULTS, schedule.RECORD, WORK, CURVES]
    return [*always, *_data_files(settings)]


def _data_files(settings: Settings) -> list[str]:
    swept = [sweep.FILE] if settings.get("sweep") else []
    return [*_pairs_files(settings), *swept]


def _pairs_files(settings: Settings) -> list[str]:
    source = settings["data"]
    if source.get("simulator"):
        return [data.PAIRS, data.FAILURES]
    reads_one_file = len(source.get("files", [])) == 1
    return [data.PAIRS] if settings["mixture"] and not reads_one_file else []


def _remove(settings: Settings, out: str) -> None:
    """Remove what a job wrote, but for its model, which stays until the next one replaces it."""
    curves = files.join(out, CURVES)
    storage.remove_under(curves, [path for path in storage.walk(curves) if _CURVE.fullmatch(path)])
    storage.remove_if_empty(curves)
    storage.remove_under(out, [schedule.RECORD, *_data_files(settings)])
    remove_work(out)
    report.remove(out)


def _other_setting(stored: Settings, config: Config) -> str | None:
    """Describe a setting in which a job's record differs from `config`, if there is one.

    The record is parsed first, since it lacks any key that was added after it was written.
    """
    try:
        old = Config.of(**{key: part for key, part in stored.items() if part is not None})
    except InputError:
        return "it has another configuration"
    return next(_differences(old.model_dump(mode="json"), config.model_dump(mode="json")), None)


def _differences(old: Any, new: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), (*keys, key))
    elif old != new:
        yield f"its {'.'.join(keys)} has changed"
