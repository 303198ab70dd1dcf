"""The report's section on where a job's time went: a timeline by worker, and the critical path."""

import time
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distmono import files
from distmono.job.report import Report, Table
from distmono.work import timeline
from distmono.work.timeline import DRIVER, Timeline

RECORD = "timeline.json"

_MOST_NAMED = 32  # workers; more would not leave room for their names
_DRIVER_COLOUR = "#9aa1a9"


def section(report: Report, rows: Table, out: str) -> None:
    """Add the timeline that is being recorded to a report, and write it to the folder `out`."""
    record, end = timeline.current() or Timeline(), time.time()
    totals = record.totals(end)
    table: Table = [
        {"time": "elapsed", "seconds": totals.elapsed},
        {"time": "total work", "seconds": totals.work},
        {"time": "critical path", "seconds": totals.critical_path},
        {"time": "of which in the driver", "seconds": totals.driver},
        {"time": "of which waiting for workers to start", "seconds": totals.starting},
    ]
    rows += [{"section": "timeline", **row} for row in table]
    files.write_json(files.join(out, RECORD), described(record))
    report.heading("Where the time went")
    report.text(
        "The total work is what the driver did and every task and fit. The critical path is the "
        "time that any number of workers would need: the driver's own work, its waits for workers "
        "to start, and each stage's longest chain of fits that wait for one another. A stack of "
        "fits counts whole, though more workers would take it apart. A job that was resumed shows "
        "only its last attempt."
    )
    report.figure(figure(record, end), "The tasks and fits of each worker over time")
    report.table(table)


def described(record: Timeline) -> list[dict[str, Any]]:
    """Each task and fit, with its times in seconds from the timeline's start."""
    return [
        {
            "stage": stage.label,
            "makes": [files.storage.name_of(name) for name in span.makes],
            "after": [files.storage.name_of(name) for name in span.after],
            "worker": span.worker,
            "start": round(span.start - record.start, 3),
            "end": round(span.end - record.start, 3),
        }
        for stage in record.stages
        for span in stage.spans
    ]


def figure(record: Timeline, end: float) -> Figure:
    """A row for the driver and for each worker, with a bar for each task and fit."""
    bars: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for stage in record.stages:
        for span in stage.spans:
            bar = span.start - record.start, span.end - span.start
            bars.setdefault((span.worker, stage.label), []).append(bar)
    workers = list(dict.fromkeys([DRIVER, *(worker for worker, _ in bars)]))
    labels = dict.fromkeys(label for _, label in bars)
    colours = {label: colormaps["tab10"](number % 10) for number, label in enumerate(labels)}

    height = 1.4 + 0.3 * min(len(workers), _MOST_NAMED) + 0.1 * len(labels)
    whole = Figure((9, height), layout="constrained")
    axes = whole.subplots()
    own = [(start - record.start, stop - start) for start, stop in record.driver_intervals(end)]
    axes.broken_barh(own, (-0.4, 0.8), facecolor=_DRIVER_COLOUR)
    for (worker, label), spans in bars.items():
        row = workers.index(worker) - 0.4, 0.8
        axes.broken_barh(spans, row, facecolor=colours[label], edgecolor="white", linewidth=0.3)
    if len(workers) <= _MOST_NAMED:
        names = [DRIVER, *(f"worker {number}" for number in range(1, len(workers)))]
        axes.set_yticks(range(len(workers)), names)
    else:
        axes.set_ylabel("worker")
    axes.set(xlabel="seconds", xlim=(0, end - record.start), ylim=(len(workers) - 0.5, -0.5))
    key: dict[str, Any] = {"The driver's own work": _DRIVER_COLOUR, **colours}
    patches = [Patch(facecolor=colour, label=label) for label, colour in key.items()]
    whole.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return whole
