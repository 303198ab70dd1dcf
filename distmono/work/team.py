"""Data-parallel training: each worker of a team takes part of a batch, and gradients are summed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """One worker's handle on the team that shares a fit. The default is a team of one.

    `add(values)` is an all-reduce: it replaces a tensor by its sum over the members, who must all
    make the same sequence of calls.
    """

    rank: int = 0
    size: int = 1
    add: Callable[[Tensor], None] = lambda values: None

    @property
    def leads(self) -> bool:
        """Whether this member is the leader, rank 0. Only the leader writes files."""
        return self.rank == 0

    def share(self, batch: Tensor) -> Tensor:
        """Return this member's part of `batch`, or all of it if members outnumber samples."""
        return batch if len(batch) < self.size else batch.tensor_split(self.size)[self.rank]

    def means(self, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        """Average real tensors over the members, weighted by their `weight`, in one all-reduce."""
        if self.size == 1:
            return list(tensors)
        flat = torch.cat([*(tensor.flatten() for tensor in tensors), weight.new_ones(1)])
        self.add(flat.mul_(weight))
        parts = flat[:-1].div_(flat[-1]).split([tensor.numel() for tensor in tensors])
        return [part.view(like.shape) for part, like in zip(parts, tensors, strict=True)]

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Broadcast the leader's values into `tensors`, since machines may round differently."""
        if self.size > 1:
            for tensor in tensors:
                # The others add zeros, so the sum is the leader's tensor.
                term = tensor.new_zeros(tensor.shape)
                if self.leads:
                    term.copy_(tensor)
                self.add(term)
                tensor.copy_(term)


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
