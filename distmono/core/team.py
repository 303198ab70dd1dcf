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

    def share(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.size)[self.rank]

    def sums(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each real tensor's sum over the members, in one exchange."""
        if self.size == 1:
            return list(tensors)
        self.add(flat := torch.cat([tensor.flatten() for tensor in tensors]))
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [
            part.view(like.shape).to(like.dtype) for part, like in zip(parts, tensors, strict=True)
        ]

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Give these real tensors the leader's values, since unlike machines round differently."""
        if self.size > 1:
            own = [tensor if self.leads else torch.zeros_like(tensor) for tensor in tensors]
            for tensor, leaders in zip(tensors, self.sums(own), strict=True):
                tensor.copy_(leaders)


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
