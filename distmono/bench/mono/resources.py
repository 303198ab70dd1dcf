"""Memory and time as models and data grow. Each figure comes from a fresh process."""

import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from distmono import files
from distmono.bench.mono.studies import STUDIES
from distmono.job.report import Table
from distmono.mixture.training.node import stage_fits
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.model.model import Model, load
from distmono.work.local_runner import LocalRunner
from distmono.work.timing import CPU, Stopwatch

_MIB = 2**20
_BURGERS = STUDIES["burgers"]
_BLOCK = 16000
_SMALL = {"rank": 10, "output_rank": 14, "width": 32}


def _settings(**changes: Any) -> MixtureSettings:
    usual = {"expert": "coefficient", "options": _SMALL, "min_samples": 16}
    return MixtureSettings.of(**usual | changes)


def stacking() -> Table:
    """Time the fitting of 256 small leaves, stacked and one at a time, including their file I/O."""
    settings, rows, results = (
        _settings(leaves=256, min_samples=4, steps=1200, batch_size=32),
        [],
        [],
    )
    with tempfile.TemporaryDirectory() as work:
        candidates = prepare(_BURGERS.training(), settings, work)
        leaves = [candidates.fits[node] for node in candidates.tree.leaves]
        fits = stage_fits(leaves)
        alone = [replace(fit, stacking=None) for fit in fits]
        for name, stage in (("stacked", fits), ("one leaf at a time", alone)):
            files.remove(files.join(candidates.folder, "evidence"))
            with Stopwatch(CPU) as watch:
                LocalRunner().train(name, stage)
            results.append([files.read_bytes(leaf.expert_file) for leaf in leaves])
            rows.append({"fitting": name, "leaves": len(leaves), "CPU s": watch.seconds})
    same = sum(one == other for one, other in zip(*results, strict=True))
    return [row | {"identical experts": same} for row in rows]


def memory() -> Table:
    """Measure the memory of predicting with 1,024 leaves, with room for 8 experts and for all.

    The leaves are unpruned and barely fitted, since only their size matters.
    """
    settings = _settings(leaves=1024, min_samples=2, steps=1, options={"width": 192})
    x = _BURGERS.training()["x"][:4096].numpy()
    with tempfile.TemporaryDirectory() as work:
        candidates, folder = prepare(_BURGERS.training(), settings, work), files.join(work, "model")
        leaves = candidates.tree.leaves
        replace(candidates, fits=[candidates.fits[node] for node in leaves]).train(LocalRunner())
        Model(candidates.mixture(candidates.tree, leaves)).save(folder)
        info = load(folder).info()
        budgets = {"8 experts": 8 * info["active_bytes"] / _MIB, "none": None}
        runs = {name: _fresh(_predict, folder, size, x) for name, size in budgets.items()}
    return [
        {
            "budget": name,
            "leaves": info["leaves"],
            "experts' MiB": info["total_bytes"] / _MIB,
            "memory growth MiB": growth,
            "largest difference": float(abs(y - runs["none"][0]).max()),
        }
        for name, (y, growth) in runs.items()
    ]


def _predict(folder: str, memory_mb: float | None, x: np.ndarray) -> tuple[np.ndarray, float]:
    load(folder).predict(x[:1])  # pages in torch's own code, which is no part of the model
    y = np.ones_like(x)

    def run() -> None:
        model = load(folder, memory_mb=memory_mb)
        for row in range(0, len(x), 256):
            y[row : row + 256] = model.predict(x[row : row + 256])

    return y, _growth(run)


def scaling() -> Table:
    """Measure the time and the memory of training on a data set and on one ten times as large.

    Fits take few steps, so that streaming, the part that must grow with the data, weighs heavily.
    """
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for blocks in (1, 10):
            path = files.join(work, f"{blocks}.h5")
            with files.array_writer(path) as out:
                for seed in range(blocks):
                    block = _BURGERS.problem.sample(_BLOCK, seed)
                    out.append({key: values.float() for key, values in block.items()})
            own = files.join(work, str(blocks))  # In a shared one, the warm-up would be skipped.
            rows.append({"samples": blocks * _BLOCK} | _fresh(_train, path, own))
    return rows


def _train(path: str, work: str) -> dict[str, float]:
    settings, figures = _settings(steps=100, memory_mb=16), {}

    def run(data: Any = path) -> None:
        candidates = prepare(data, settings, work)
        candidates.train(LocalRunner())
        candidates.pruned()
        size = 2 * 4 * _BURGERS.problem.grid.shape[0] / _MIB
        counts = [node.shard.count + node.shard.borrowed for node in candidates.fits]
        figures["data MiB"] = size * counts[0]
        figures["largest shard MiB"] = size * max(counts[n] for n in candidates.tree.leaves)

    with files.open_arrays(path) as data:
        run({key: data.read(key, slice(64)) for key in "xy"})  # pages in torch's own code
    with Stopwatch(CPU) as watch:
        growth = _growth(run)
    return figures | {"CPU s": watch.seconds, "memory growth MiB": growth}


def _growth(run: Callable[[], None]) -> float:
    """Call `run`, and return the peak growth of the resident memory, in MiB."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        run()
    finally:
        finished.set()
        watcher.join()
    return (max(sizes) - sizes[0]) / _MIB


def _fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()
