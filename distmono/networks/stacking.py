"""Many coefficient networks fitted at once, as one batch of weights.

A small network's step is mostly overhead, which a stack shares. Its members share nothing else:
each has its own data, schedule and optimiser state, so its result does not depend on the others.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from distmono.core import devices
from distmono.networks import curves
from distmono.networks.checkpoints import Checkpoint
from distmono.networks.coefficient import CoefficientNetwork, rows_at_once
from distmono.networks.fitting import Schedule
from distmono.networks.graphs import Graphed
from distmono.networks.losses import RelativeLoss, emphasised
from distmono.networks.precision import tf32

_STEPS_A_DRAW = 64
# BLAS rounds by a matrix's address, so sizes are padded with zeros to give every member's the
# same alignment. The padding gets no gradient, and stays zero.
_ALIGNMENT = 4


@dataclass(frozen=True, eq=False)
class Member:
    """A network with its data in the coordinates of its bases, where a step is far cheaper.

    `training` and `validation` have a row a sample: the input's coefficients, and for each term of
    the loss the label's coordinates, the norm of what the basis misses, and the term's factor.
    `frames`, (output rank, terms, coordinates), takes an output's coefficients to those
    coordinates, so that the loss is exactly that of the whole functions.
    """

    network: CoefficientNetwork
    schedule: Schedule
    frames: Tensor
    training: Tensor
    validation: Tensor

    @classmethod
    def of(
        cls,
        network: CoefficientNetwork,
        loss: RelativeLoss,
        training: Sequence[Tensor],
        validation: Sequence[Tensor],
        schedule: Schedule,
    ) -> "Member":
        """Project the pairs (x, y) of `training` and `validation` on the network's bases.

        `network` must have been adapted.
        """
        rank, shape = len(network.decoder), network.target.shape
        width = rank + 1 + _padding(rank + 1)
        images = loss.images(network.decoder.double().view(-1, *shape))
        bases = [torch.linalg.qr(image.T) for image in images]

        def reduced(x: Tensor, y: Tensor) -> Tensor:
            blocks = (part.split(rows_at_once(network.target)) for part in (x, y))
            return torch.cat(list(map(block, *blocks)))

        def block(x: Tensor, y: Tensor) -> Tensor:
            coefficients = torch.addmm(network.offset, x.flatten(1), network.encoder.T)
            columns = [pad(coefficients, (0, _padding(len(network.offset))))]
            centred = loss.images(y - network.mean.view(shape))
            for image, (basis, _) in zip(centred, bases, strict=True):
                along = image @ basis.float()
                missed = image.addmm_(along, basis.float().T, alpha=-1).norm(dim=1, keepdim=True)
                columns += [pad(along, (0, width - 1 - along.shape[1])), missed]
            return torch.cat([*columns, torch.stack(loss.factors(y), dim=1)], dim=1)

        triangles = [pad(r.T, (0, width - len(r), 0, _padding(rank))) for _, r in bases]
        frames = torch.stack(triangles, dim=1).float()
        return cls(network, schedule, frames, reduced(*training), reduced(*validation))

    def parameters(self) -> list[Tensor]:
        """Views of each layer's matrix, (inputs, outputs), and then its bias, (1, outputs)."""
        layers = [part for part in self.network.mlp if isinstance(part, nn.Linear)]
        return [part.detach() for layer in layers for part in (layer.weight.T, layer.bias[None])]


def optimise_stack(
    members: Sequence[Member], device: torch.device | str = "cpu", checkpoint: str | None = None
) -> Iterator[tuple[int, float]]:
    """Fit each member's network as `optimise` would, and yield its number and loss as it ends.

    The networks have one shape, and their schedules differ only in their steps and seeds. On a
    GPU a step is one CUDA graph. The `checkpoint` serves only a stack of the same members.
    """
    # The longest go first, so that those still being fitted are always the start of the stack.
    order = sorted(range(len(members)), key=lambda number: -members[number].schedule.steps)
    stack = [members[number] for number in order]
    device = devices.resolve(device)
    fit, live = _Stack(stack, device), len(stack)
    step: Callable[[Tensor, Tensor], Tensor] = fit.step
    width = 2 * live
    courses = [member.schedule.checked_places() for member in stack]
    if (first := stack[0].schedule).seconds:  # They share one schedule, and must end together.
        courses = [first.checked_places(own) for own in itertools.tee(first.places(), live)]
    saved = Checkpoint(checkpoint, device)
    done = saved.resume(fit.state)
    batches = _Batches(stack, device)
    for steps in itertools.count(1):
        rows = batches.draw(live)
        upcoming = [next(course, None) for course in courses[:live]]
        places = [place for place in upcoming if place is not None]
        if steps <= done:
            continue
        for at in range(len(places), live):  # These have no step left.
            yield order[at], fit.finish(at)
        live = len(places)
        if live == 0:
            return
        rates = [stack[at].schedule.rate(place) for at, (place, _) in enumerate(places)]
        if device.type == "cuda":
            # A graph's shapes are fixed, so finished members stay in it, at rest, until half are.
            if 2 * live <= width:
                step, width = Graphed(fit.step, device), live
            rates += [0.0] * (width - live)
        values = step(rows, devices.moved(torch.tensor(rates), device))
        for at, (place, checked) in enumerate(places):
            if checked:
                found = fit.check(at)
                curves.note(int(place), order[at], training=values[at], validation=found)
        if live == len(stack) and saved.due:
            saved.save(fit.state, steps)


class _Stack:
    """The members' weights, data and best states on a device. Only `finish` copies to the host.

    Its products never use TF32: they are too small to gain, and experts reach errors below TF32's
    round-off.
    """

    def __init__(self, members: Sequence[Member], device: torch.device) -> None:
        self._own, self._schedule = [one.parameters() for one in members], members[0].schedule
        self._parameters = [
            _padded(torch.stack(parts), is_matrix=at % 2 == 0).to(device)
            for at, parts in enumerate(zip(*self._own, strict=True))
        ]
        self._frames = torch.stack([member.frames for member in members]).to(device)
        self._table = torch.cat([member.training for member in members]).to(device)
        self._validation = [devices.moved(member.validation, device) for member in members]
        self._optimiser = self._schedule.optimiser(self._parameters)
        self._kept = [part.clone() for part in self._parameters]
        self._best = torch.stack([self._score(at) for at in range(len(members))])
        self.state = [*self._parameters, *self._optimiser.moments(), *self._kept, self._best]

    @tf32(False)
    def step(self, rows: Tensor, rates: Tensor) -> Tensor:
        """Move the first `len(rates)` members on their `rows`, and return their losses."""
        live, table = len(rates), self._table
        with torch.enable_grad():
            moving = [part[:live].requires_grad_() for part in self._parameters]
            batch = table.index_select(0, rows[:live].flatten()).view(live, -1, table.shape[1])
            losses = _losses(batch, self._frames[:live], *moving)
            values = emphasised(losses, self._schedule.emphasis)
            gradients = torch.autograd.grad(values.sum(), moving)
        self._optimiser.step(gradients, rates)
        return values.detach()

    def check(self, at: int) -> Tensor:
        """A member's validation loss. Its state is kept if that is its best so far."""
        found = self._score(at)
        better = found < self._best[at]
        self._best[at] = found.where(better, self._best[at])
        for kept, current in zip(self._kept, self._parameters, strict=True):
            kept[at] = current[at].where(better, kept[at])
        return found

    def finish(self, at: int) -> float:
        """Put a member's best state into its network, and return that state's loss."""
        for own, kept in zip(self._own[at], self._kept, strict=True):
            own.copy_(kept[at, : own.shape[0], : own.shape[1]])
        return float(self._best[at])

    @tf32(False)
    def _score(self, at: int) -> Tensor:
        alone = [part[at : at + 1] for part in (self._frames, *self._parameters)]
        return _losses(self._validation[at][None], *alone).mean().nan_to_num(math.inf, math.inf)


def _padding(size: int) -> int:
    """How many zeros bring `size` up to a multiple of the alignment."""
    return -size % _ALIGNMENT


def _padded(stack: Tensor, is_matrix: bool) -> Tensor:
    """Pad the members' matrices on both axes, or their biases along their one row."""
    rows = _padding(stack.shape[1]) if is_matrix else 0
    return pad(stack, (0, _padding(stack.shape[2]), 0, rows))


def _losses(rows: Tensor, frames: Tensor, *parameters: Tensor) -> Tensor:
    """The loss of each of `rows`, (members, samples, columns), as (members, samples)."""
    rank, terms = parameters[0].shape[1], frames.shape[2]
    frames = frames.flatten(2)
    hidden, labels, factors = rows.split([rank, frames.shape[2], terms], dim=2)
    for at in range(0, len(parameters), 2):
        hidden = torch.baddbmm(parameters[at + 1], silu(hidden) if at else hidden, parameters[at])
    gaps = torch.baddbmm(labels, hidden, frames, alpha=-1).unflatten(2, (terms, -1))
    return (((gaps * gaps).sum(3) + 1e-30).sqrt() * factors).sum(2)


class _Batches:
    """Each step's rows of the members' training data, which is laid end to end."""

    def __init__(self, stack: Sequence[Member], device: torch.device) -> None:
        self._size, self._device = stack[0].schedule.batch_size, device
        counts = torch.tensor([len(member.training) for member in stack])
        self._starts = (counts.cumsum(0) - counts)[:, None]
        length = _STEPS_A_DRAW * self._size
        self._streams = [_shuffled(len(one.training), length, one.schedule.seed) for one in stack]
        self._own = torch.zeros(len(stack), length, dtype=torch.long)
        self._waiting = deque[Tensor]()

    def draw(self, live: int) -> Tensor:
        """The next step's rows, (members, batch). Only the first `live` members get new ones."""
        if not self._waiting:
            self._own[:live] = torch.stack([next(stream) for stream in self._streams[:live]])
            rows = devices.moved(self._own + self._starts, self._device)
            self._waiting.extend(rows.view(len(rows), -1, self._size).unbind(1))
        return self._waiting.popleft()


def _shuffled(count: int, size: int, seed: int) -> Iterator[Tensor]:
    """Endless passes over `count` rows, each in a new order, `size` rows at a time."""
    generator, rows = torch.Generator().manual_seed(seed), torch.zeros(0, dtype=torch.long)
    while True:
        passes = range(math.ceil((size - len(rows)) / count))
        rows = torch.cat([rows, *(torch.randperm(count, generator=generator) for _ in passes)])
        yield rows[:size]
        rows = rows[size:]
