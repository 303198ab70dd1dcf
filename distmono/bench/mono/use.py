"""Fitted mixtures in use: on real data, on strange inputs, and against the clock."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.bench.mono import accuracy
from distmono.bench.mono.studies import STUDIES
from distmono.bench.report import Table
from distmono.core.timing import CPU, Stopwatch, timed
from distmono.model.fitting import fit
from distmono.model.prediction import evaluate

_BATCH = 256


def real_darcy(folder: str) -> Table:
    """Default options, on the files that come with neuraloperator."""
    with Stopwatch(CPU) as watch:
        model = fit(files.join(folder, "darcy_train_16.pt"))
    rows = []
    for points in (16, 32):
        errors = evaluate(model, files.join(folder, f"darcy_test_{points}.pt"))
        figures = {"mean error": errors["mean_error"], "worst error": errors["worst_error"]}
        rows.append({"test grid": points} | figures | {"fitting CPU s": watch.seconds})
    return rows


def unfamiliar(work: str) -> Table:
    rows = []
    for name, study in STUDIES.items():
        model, x = accuracy.mixture(study, 16, 0, work)[0], study.test()["x"]
        inputs = {"ordinary": x, "three times the amplitude": 3 * x, "rougher": roughened(x)}
        shares = {kind: float(model.assign(v)[1].float().mean()) for kind, v in inputs.items()}
        rows.append({"problem": name} | shares)
    return rows


def roughened(x: Tensor) -> Tensor:
    """The same fields with one derivative fewer, but their own mean and variance."""
    axes = list(range(1, x.ndim))
    waves = torch.meshgrid([torch.fft.fftfreq(n) for n in x.shape[1:]], indexing="ij")
    spectrum = torch.fft.fftn(x, dim=axes) * torch.stack(waves).norm(dim=0)
    rough = torch.fft.ifftn(spectrum, dim=axes).real
    ratio = x.std(axes, keepdim=True) / rough.std(axes, keepdim=True).clamp_min(1e-30)
    return x.mean(axes, keepdim=True) + ratio * rough


def throughput(work: str) -> Table:
    """The mixture is timed through `predict`, checks and tree included; an FNO's network alone."""
    study = STUDIES["burgers"]
    x, model = study.test()["x"][:_BATCH], accuracy.mixture(study, 16, 0, work)[0]
    contenders: dict[str, tuple[Any, Callable[[], Any]]] = {
        "mixture of 16": (model, partial(model.predict, x.numpy()))
    }
    for name, (fno, _) in accuracy.fnos(study, work):
        contenders[name] = fno, partial(fno.mixture().experts.get(0, x.device), x[:, None])
    return [
        {
            "contender": name,
            "mean error": accuracy.measured(study, owner)["mean error"],
            "samples/s": _BATCH / timed(call).seconds,
        }
        for name, (owner, call) in contenders.items()
    ]
