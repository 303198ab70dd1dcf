"""The workers that share one fit. Each takes part of every batch, and they sum their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """One member's view. By default a team of one.

    `add(values)` replaces a tensor by its sum over the members, who must all call it in turn.
    """

    rank: int = 0
    size: int = 1
    add: Callable[[Tensor], None] = lambda values: None

    @property
    def leads(self) -> bool:
        """Only the leader writes files."""
        return self.rank == 0

    def share(self, batch: Tensor) -> Tensor:
        """This member's samples. With fewer samples than members, each takes them all."""
        return batch if len(batch) < self.size else batch.tensor_split(self.size)[self.rank]

    def means(self, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        """Each real tensor's mean over the members, who each have a `weight`, in one exchange."""
        if self.size == 1:
            return list(tensors)
        flat = torch.cat([*(tensor.flatten() for tensor in tensors), weight.new_ones(1)])
        self.add(flat.mul_(weight))
        parts = flat[:-1].div_(flat[-1]).split([tensor.numel() for tensor in tensors])
        return [part.view(like.shape) for part, like in zip(parts, tensors, strict=True)]

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Give these tensors the leader's values, since unlike machines round differently."""
        if self.size > 1:
            for tensor in tensors:
                self.add(own := tensor.contiguous() * self.leads)
                tensor.copy_(own)


_ALONE = Team()
_current: ContextVar[Team] = ContextVar("team", default=_ALONE)
current = _current.get


@contextmanager
def using(team: Team) -> Iterator[None]:
    token = _current.set(team)
    try:
        yield
    finally:
        _current.reset(token)
