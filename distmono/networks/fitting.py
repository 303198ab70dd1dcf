"""The loop that fits one network of any kind, which local and Ray training share."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from distmono.core import devices
from distmono.networks import curves
from distmono.networks.blueprint import load_weights, real_state, weights
from distmono.networks.checkpoints import Checkpoint
from distmono.networks.losses import emphases, emphasised
from distmono.networks.optimiser import Optimiser
from distmono.networks.precision import tf32
from distmono.work import progress, team
from distmono.work.timing import WALL, Stopwatch

Loss = Callable[..., Tensor]
"""`loss(network, *batch)` returns one loss a sample, or their mean."""


@dataclass(frozen=True)
class Schedule:
    """`steps` of AdamW, whose rate warms up to `learning_rate` and then falls linearly to zero.

    Gradients are clipped to the norm `clip`, and the validation loss is taken `checks` times.
    With `muon`, weight matrices are moved by Muon instead. With `emphasis`, the samples of a batch
    are weighted by that power of their loss, so that hard ones count for more. With `seconds`,
    steps are skipped as needed to end within that time.
    """

    steps: int
    batch_size: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 1e-4
    clip: float = 1.0
    checks: int = 10
    seed: int = 0
    muon: bool = False
    emphasis: float = 0.0
    seconds: float = 0.0
    clock: ClassVar[Callable[[], float]] = WALL

    def optimiser(self, stacked: Sequence[Tensor]) -> Optimiser:
        return Optimiser(stacked, self.weight_decay, self.clip, self.muon)

    def checked_places(self, places: Iterable[float] | None = None) -> Iterator[tuple[float, bool]]:
        """Each step's position, with whether the validation loss is taken after that step.

        The positions are its own `places`, unless others are given.
        """
        checks = [math.ceil(self.steps * (i + 1) / self.checks) for i in range(self.checks)]
        for before, place in itertools.pairwise(itertools.chain([0], places or self.places())):
            progress.advance(place - before)
            yield place, place >= checks[0]
            while checks and place >= checks[0]:
                checks.pop(0)

    def places(self) -> Iterator[float]:
        """Each step's position in the schedule, from 1 to `steps`."""
        watch, place = Stopwatch(type(self).clock), 0.0
        while place < self.steps:
            due = self.steps * watch.elapsed / self.seconds if self.seconds else 0
            place = min(max(place + 1, due), self.steps)
            yield place

    def rate(self, step: float) -> float:
        """The learning rate at one of the `places`."""
        warm_up = math.ceil(self.steps / 20)
        return self.learning_rate * min(step / warm_up, 1 - (step - 1) / self.steps)


def optimise(
    network: nn.Module,
    loss: Loss,
    training: Sequence[Tensor],
    validation: Sequence[Tensor],
    schedule: Schedule,
    device: torch.device | str = "cpu",
    checkpoint: str | None = None,
) -> float:
    """Fit `network` in place, keep its best state by validation, and return that state's loss.

    `training` and `validation` are tensors whose first axis counts samples. They go to `device` at
    once if they fit, and else a batch at a time. The network stays there, in evaluation mode. The
    starting state competes too, so fitting never leaves a network worse. On the CPU the same call
    gives the same bits. On a GPU the host waits only at the checks, and steps may use TF32.

    The members of a team each take a share of every batch. The state is saved now and then in the
    file `checkpoint`, from which the same call carries on.
    """
    device = devices.resolve(device)
    parameters = [p for p in network.to(device).parameters() if p.requires_grad]
    optimiser = schedule.optimiser([_real(parameter.detach())[None] for parameter in parameters])
    training, validation = _near(training, device), _near(validation, device)
    forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with forked, torch.enable_grad(), tf32(True):
        torch.manual_seed(schedule.seed)
        members, own = team.current(), list(real_state(network).values())
        members.follow(own)
        score = _mean_loss(network, loss, validation, schedule, device)
        best = torch.tensor(score, dtype=torch.float64)
        kept, saved = weights(network), Checkpoint(checkpoint, device)
        state = [*own, *optimiser.moments(), *kept.values(), best]
        done = saved.resume(state)
        network.train()
        batches = _batches(len(training[0]), schedule, training[0].device)
        course = enumerate(zip(schedule.checked_places(), batches, strict=False), 1)
        for steps, ((place, checked), rows) in itertools.islice(course, done, None):
            rows = members.share(rows)
            batch = (devices.moved(part.index_select(0, rows), device) for part in training)
            value, *gradients = _gradients(loss(network, *batch).flatten(), parameters, schedule)
            rate = torch.tensor([schedule.rate(place)], dtype=torch.float64)
            optimiser.step([gradient[None] for gradient in gradients], devices.moved(rate, device))
            if checked:
                members.follow(own)
                score = _mean_loss(network, loss, validation, schedule, device)
                curves.note(int(place), training=value, validation=score)
                if score < best:
                    best.fill_(score)
                    for old, new in zip(kept.values(), own, strict=True):
                        old.copy_(new)
                network.train()
            if saved.due:
                saved.save(state, steps)
    load_weights(network, kept)
    return float(best)


def _gradients(losses: Tensor, parameters: Sequence[Tensor], schedule: Schedule) -> list[Tensor]:
    """The whole batch's loss and then its real gradients, from this member's `losses`."""
    value, members = emphasised(losses, schedule.emphasis), team.current()
    gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
    found = [value.detach(), *map(_real, gradients)]
    if members.size == 1:
        return found
    return members.means(found, emphases(losses, schedule.emphasis).sum())


def _near(data: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move the data to `device` if it takes at most a quarter of the free memory; else the host."""
    away = sum(part.nbytes for part in data if part.device.type != device.type)
    fits = not away or device.type != "cuda" or 4 * away <= devices.free_bytes(device)
    return [part.to(device if fits else devices.CPU) for part in data]


def _batches(count: int, schedule: Schedule, device: torch.device) -> Iterator[Tensor]:
    """The rows of each step's batch, shuffled afresh for each pass over the data."""
    generator = torch.Generator().manual_seed(schedule.seed)
    per_pass = max(1, count // schedule.batch_size)
    for step in itertools.count():
        if step % per_pass == 0:
            order = devices.moved(torch.randperm(count, generator=generator), device)
            batches = order.split(schedule.batch_size)
        yield batches[step % per_pass]


@torch.no_grad()
@tf32(False)
def _mean_loss(
    network: nn.Module, loss: Loss, data: Sequence[Tensor], schedule: Schedule, device: torch.device
) -> float:
    network.eval()
    members, sums = team.current(), []
    shares = (members.share(part).split(4 * schedule.batch_size) for part in data)
    for batch in zip(*shares, strict=True):
        value = loss(network, *(devices.moved(part, device) for part in batch)).mean()
        sums.append(len(batch[0]) * value.double())
    count = sums[0].new_full((), len(members.share(data[0])))
    mean = float(members.means([torch.stack(sums).sum() / count], count)[0])
    return mean if math.isfinite(mean) else math.inf


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
