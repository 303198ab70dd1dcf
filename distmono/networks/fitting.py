"""The one fitting loop, which local and Ray training share."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distmono.networks import curves
from distmono.networks.blueprint import load_weights, weights
from distmono.networks.space import Space

Loss = Callable[..., Tensor]
"""`loss(network, *batch)` returns one loss a sample, or their mean."""


@dataclass(frozen=True)
class Schedule:
    """`steps` of AdamW, whose rate warms up to `learning_rate` and then falls linearly to zero.

    Gradients are clipped to the norm `clip`, and the validation loss is taken `checks` times.
    """

    steps: int
    batch_size: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 1e-4
    clip: float = 1.0
    checks: int = 10
    seed: int = 0

    def places(self) -> Iterator[float]:
        """How far through the schedule each step is, from 1 to `steps`."""
        return iter(range(1, self.steps + 1))

    def rate(self, step: float) -> float:
        """The learning rate at one of the `places`."""
        warm_up = math.ceil(self.steps / 20)
        return self.learning_rate * min(step / warm_up, 1 - (step - 1) / self.steps)


def relative_errors(predicted: Tensor, y: Tensor, root: Tensor) -> Tensor:
    """Each sample's relative error, in the norm whose weights have the square roots `root`."""
    sizes = (y * root).flatten(1).norm(dim=1)
    # A vanishing label would outweigh all the others, so it is measured against their size.
    usual = sizes.mean()
    sizes = sizes.where(sizes > 1e-6 * usual, usual.where(usual > 0, 1))
    return ((predicted - y) * root).flatten(1).norm(dim=1) / sizes


def relative_loss(space: Space, mask: Tensor | None = None) -> Loss:
    """The loss for batches (x, y): each prediction's relative L2 error where `mask` is true."""
    root = (space.weights().sqrt().view(space.shape) * (1 if mask is None else mask)).float()
    return lambda network, x, y: relative_errors(network(x), y, root.to(y.device))


def optimise(
    network: nn.Module,
    loss: Loss,
    training: Sequence[Tensor],
    validation: Sequence[Tensor],
    schedule: Schedule,
    device: torch.device | str = "cpu",
) -> float:
    """Fit `network` in place, keep its best state by validation, and return that state's loss.

    `training` and `validation` are tensors whose first axis counts samples; they reach `device`
    a batch at a time. The network stays there, in evaluation mode. The starting state competes
    too, so fitting never leaves a network worse. On the CPU the same call gives the same bits.
    """
    device = torch.device(device)
    parameters = [p for p in network.to(device).parameters() if p.requires_grad]
    optimiser = _AdamW(parameters, schedule)
    checks = {math.ceil(schedule.steps * (i + 1) / schedule.checks) for i in range(schedule.checks)}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(schedule.seed)
        best, kept = _mean_loss(network, loss, validation, schedule, device), weights(network)
        network.train()
        for place, rows in zip(
            schedule.places(), _batches(len(training[0]), schedule), strict=False
        ):
            batch = (part.index_select(0, rows.to(part.device)).to(device) for part in training)
            value = loss(network, *batch).mean()
            optimiser.step(torch.autograd.grad(value, parameters, materialize_grads=True), place)
            if place >= min(checks):
                checks = {check for check in checks if check > place}
                score = _mean_loss(network, loss, validation, schedule, device)
                curves.note(int(place), training=value.item(), validation=score)
                if score < best:
                    best, kept = score, weights(network)
                network.train()
    load_weights(network, kept)
    return best


def _batches(count: int, schedule: Schedule) -> Iterator[Tensor]:
    """The rows of each step's batch, shuffled afresh for each pass over the data."""
    generator = torch.Generator().manual_seed(schedule.seed)
    per_pass = max(1, count // schedule.batch_size)
    for step in itertools.count():
        if step % per_pass == 0:
            batches = torch.randperm(count, generator=generator).split(schedule.batch_size)
        yield batches[step % per_pass]


@torch.no_grad()
def _mean_loss(
    network: nn.Module, loss: Loss, data: Sequence[Tensor], schedule: Schedule, device: torch.device
) -> float:
    network.eval()
    total = 0.0
    for batch in zip(*(part.split(4 * schedule.batch_size) for part in data), strict=True):
        total += len(batch[0]) * float(loss(network, *(part.to(device) for part in batch)).mean())
    return total / len(data[0]) if math.isfinite(total) else math.inf


class _AdamW:
    """AdamW with clipping, on all the parameters as one vector.

    Experts are so small that torch's optimiser and clipping would take longer than the gradient,
    and importing that optimiser takes longer than fitting a leaf.
    """

    BETAS = (0.9, 0.99)

    def __init__(self, parameters: Sequence[Tensor], schedule: Schedule) -> None:
        self.schedule, self.count = schedule, 0
        self.parameters = [_real(parameter.detach()) for parameter in parameters]
        self.values = torch.cat([parameter.flatten() for parameter in self.parameters])
        pieces = self.values.split([parameter.numel() for parameter in self.parameters])
        self.views = [v.view(p.shape) for v, p in zip(pieces, self.parameters, strict=True)]
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)

    def step(self, gradients: Sequence[Tensor], place: float) -> None:
        step = self.count = self.count + 1
        gradient = torch.cat([_real(part).flatten() for part in gradients])
        size = float(gradient.norm())
        if not math.isfinite(size):
            return
        if size > self.schedule.clip:
            gradient *= self.schedule.clip / size
        (first, second), rate = self.BETAS, self.schedule.rate(place)
        self.mean.lerp_(gradient, 1 - first)
        self.square.lerp_(gradient.square_(), 1 - second)
        spread = (self.square / (1 - second**step)).sqrt_().add_(1e-8)
        self.values.mul_(1 - rate * self.schedule.weight_decay)
        self.values.addcdiv_(self.mean, spread, value=-rate / (1 - first**step))
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.copy_(view)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
