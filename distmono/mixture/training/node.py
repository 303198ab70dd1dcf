"""Fitting the expert of one node, and recording the evidence for it."""

from dataclasses import dataclass, replace

import safetensors.torch
import torch
from torch import Tensor

from distmono import files
from distmono.core.errors import InputError
from distmono.core.timing import CPU, Stopwatch
from distmono.mixture import Envelopes, Leaf
from distmono.mixture.experts import new_expert
from distmono.mixture.recipes import Recipe, recipe
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.shards import Shard
from distmono.networks import Blueprint, Schedule, optimise, relative_loss, weights


def chosen_recipe(kind: str, settings: MixtureSettings) -> Recipe:
    """The kind's usual recipe, with whatever the settings change."""
    usual = recipe(kind)
    return replace(usual, **settings.model_dump(include=set(vars(usual)), exclude_none=True))


@dataclass(frozen=True)
class Evidence:
    """`errors` has one entry for each held-out sample. `seconds` is the process's CPU time."""

    leaf: Leaf
    errors: Tensor
    envelope: Tensor
    seconds: float


@dataclass(frozen=True)
class NodeFit:
    """Small enough to send to a worker, which reads its own shard."""

    folder: str
    node: int
    shard: Shard
    blueprint: Blueprint
    schedule: Schedule
    mask: Tensor | None

    @property
    def expert_file(self) -> str:
        return files.join(self.folder, "experts", f"{self.node}.safetensors")

    @property
    def evidence_file(self) -> str:
        return files.join(self.folder, "evidence", f"{self.node}.safetensors")

    def __call__(self, device: torch.device) -> None:
        watch = Stopwatch(CPU)
        data = self.shard.load()
        cut = int((~data["held"]).sum())
        whole = (data["x"], data["y"])
        training, validation = [f[:cut] for f in whole], [f[cut:] for f in whole]
        divided = 0 < cut < len(data["x"])
        if not divided:
            training = validation = list(whole)
        expert = new_expert(self.blueprint, self.schedule.seed)
        loss = relative_loss(self.blueprint.target, self.mask)
        expert.adapt(*training)
        if optimise(expert, loss, training, validation, self.schedule, device) == float("inf"):
            raise InputError("an expert's loss is not finite; rescale the data's largest samples")

        errors = [torch.zeros(0)]
        with torch.no_grad():
            for part in self.shard.parts():
                x, y = (part[key][part["held"]] for key in "xy")
                for row in range(0, len(x), 256):
                    batch = (fields[row : row + 256].to(device) for fields in (x, y))
                    errors.append(loss(expert, *batch).cpu())
        state = weights(expert)
        content = safetensors.torch.save(state)
        files.write_bytes(self.expert_file, content)
        record = {
            # An expert that had to be fitted to its held-out samples has no evidence for it.
            "errors": torch.cat(errors) if cut else torch.cat(errors).fill_(torch.nan),
            "envelope": Envelopes.around(data["readings"]),
            "sizes": torch.tensor([sum(part.numel() for part in state.values()), len(content)]),
            "seconds": torch.tensor(watch.elapsed),
        }
        files.write_tensors(self.evidence_file, record)

    def evidence(self) -> Evidence:
        record = files.read_tensors(self.evidence_file)
        mean = record["errors"].mean()
        leaf = Leaf(
            self.shard.count, float(mean) if mean.isfinite() else None, *record["sizes"].tolist()
        )
        return Evidence(leaf, record["errors"], record["envelope"], float(record["seconds"]))
