"""Benchmarks of fitted mixtures: error on real data, detection of unfamiliar inputs, throughput."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.bench.mono import accuracy
from distmono.bench.mono.studies import STUDIES
from distmono.job.report import Table
from distmono.model.fitting import fit
from distmono.pipelines.prediction import evaluate
from distmono.work.timing import CPU, Stopwatch, timed

FILES = ("darcy_train_16.pt", "darcy_test_16.pt", "darcy_test_32.pt")
"""The files that `real_darcy` reads."""

_BATCH = 256


def real_darcy(folder: str) -> Table:
    """Measure the errors with default options on the Darcy files that come with neuraloperator.

    The files name no problem. They are fitted with the symmetries that training finds, and then
    with none.
    """
    rows = []
    for symmetries in (None, list[str]()):
        with Stopwatch(CPU) as watch:
            model = fit(files.join(folder, "darcy_train_16.pt"), symmetries=symmetries)
        used = {"symmetries": " and ".join(model.info()["symmetries"]) or "none"}
        for points in (16, 32):
            errors = evaluate(model, files.join(folder, f"darcy_test_{points}.pt"))
            figures = {"mean error": errors["mean_error"], "worst error": errors["worst_error"]}
            rows.append(used | {"test grid": points} | figures | {"fitting CPU s": watch.seconds})
    return rows


def unfamiliar(work: str) -> Table:
    rows = []
    for name in ("burgers", "corrosion", "darcy"):
        model, x = accuracy.mixture(STUDIES[name], 0, work)[0], STUDIES[name].test()["x"]
        inputs = {"ordinary": x, "three times the amplitude": 3 * x, "rougher": roughened(x)}
        shares = {kind: float(model.assign(v)[1].float().mean()) for kind, v in inputs.items()}
        rows.append({"problem": name} | shares)
    return rows


def roughened(x: Tensor) -> Tensor:
    """Return fields with one derivative fewer, by the Fourier multiplier |k|.

    `x` is (samples, *points). Each sample keeps its mean and its variance.
    """
    axes = list(range(1, x.ndim))
    waves = torch.meshgrid([torch.fft.fftfreq(n) for n in x.shape[1:]], indexing="ij")
    spectrum = torch.fft.fftn(x, dim=axes) * torch.stack(waves).norm(dim=0)
    rough = torch.fft.ifftn(spectrum, dim=axes).real
    ratio = x.std(axes, keepdim=True) / rough.std(axes, keepdim=True).clamp_min(1e-30)
    return x.mean(axes, keepdim=True) + ratio * rough


def throughput(work: str) -> Table:
    """Measure the samples predicted per second by the mixture and by each FNO, on Burgers.

    The mixture is timed through `predict`, including its checks and its tree. An FNO is timed as
    the network alone.
    """
    study = STUDIES["burgers"]
    x, (model, seconds) = study.test()["x"][:_BATCH], accuracy.mixture(study, 0, work)
    models = {accuracy.MIXTURE: model}
    calls: dict[str, Callable[[], Any]] = {accuracy.MIXTURE: partial(model.predict, x.numpy())}
    for name, settings in accuracy.fno_settings(study).items():
        models[name] = accuracy.fitted(study, settings, 0, work, seconds)[0]
        calls[name] = partial(models[name].mixture().experts.get(0, x.device), x[:, None])
    return [
        {
            "contender": name,
            "mean error": accuracy.measured(study, models[name])["mean error"],
            "samples/s": _BATCH / timed(call).seconds,
        }
        for name, call in calls.items()
    ]
