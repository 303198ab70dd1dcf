"""The second pass over the data: the tree sends each sample to its leaf's shard."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.core.runner import Runner
from distmono.mixture import Encoding, Probe, Tree
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.survey import block_bytes

_HELD_OUT_ONE_IN = 8
_LEAVES_A_BLOCK = 256  # More would cut a block into files that cost mostly their round trips.


def held_out(x: Tensor, seed: int) -> Tensor:
    """Which samples are kept from fitting. Going by content keeps duplicates on one side."""
    salt = seed.to_bytes(8, "little")
    rows = x.flatten(1).contiguous().numpy()
    draws = [hashlib.blake2b(row, digest_size=1, salt=salt).digest()[0] for row in rows]
    return torch.tensor(draws) % _HELD_OUT_ONE_IN == 0


@dataclass(frozen=True)
class Sharding:
    """Writes the shards of a tree's leaves, or `only` of one, into `folder`."""

    folder: str
    source: Encoding
    target: Encoding
    tree: Tree
    probe: Probe
    settings: MixtureSettings
    only: int | None = None

    def write(self, pairs: Pairs, runner: Runner | None = None) -> Tensor:
        """Write a part for each leaf and span, and return their sizes as a table of that shape."""
        blocks = min(8, math.ceil(len(self.tree.leaves) / _LEAVES_A_BLOCK))
        size = blocks * block_bytes(self.settings)
        write = partial(self._write_span, len(pairs.spans(size)[0]))
        return torch.stack(list(pairs.map("Sorting it by leaf", write, size, runner)), dim=1)

    def _write_span(self, length: int, pairs: Pairs, span: range) -> Tensor:
        counts = torch.zeros(len(self.tree.leaves), dtype=torch.long)
        waiting = defaultdict(list)
        for rows in pairs.spans(block_bytes(self.settings), span):
            x, y = pairs.read(rows, self.source, self.target)
            x, y = self.source.encode(x), self.target.encode(y)
            columns = {"x": x, "y": y, "held": held_out(x, self.settings.seed)}
            columns |= {"readings": self.probe.read(x), "number": torch.tensor(rows)}
            leaves = self.tree.assign(x)
            counts += leaves.bincount(minlength=len(counts))
            for leaf in leaves.unique().tolist():
                if self.only in (None, leaf):
                    own = (leaves == leaf).nonzero()[:, 0]
                    waiting[leaf].append({name: part[own] for name, part in columns.items()})

        def write(leaf: int) -> None:
            pieces = waiting.pop(leaf)
            part = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
            files.write_tensors(_part(self.folder, leaf, span.start // length), part)

        _each(self.folder, write, list(waiting))
        return counts


def _each(place: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Threads only pay on remote storage, and each one's heap keeps the memory that it used."""
    return list(map(function, items)) if files.is_local(place) else files.each(function, items)


def _part(folder: str, leaf: int, span: int) -> str:
    return files.join(folder, "shards", f"{leaf}-{span}.safetensors")


@dataclass(frozen=True)
class Shard:
    """The `count` samples under one node, of which at most `most` are ever in memory."""

    paths: Sequence[str]
    count: int
    most: int

    @classmethod
    def of(cls, folder: str, counts: Tensor, leaves: Sequence[int], most: int) -> "Shard":
        paths = [_part(folder, n, b) for n in leaves for b in counts[n].nonzero()[:, 0].tolist()]
        return cls(paths, int(counts[list(leaves)].sum()), most)

    def parts(self) -> Iterator[dict[str, Tensor]]:
        """Read several at a time, since on an object store each is a round trip."""
        step = max(1, len(self.paths) * self.most // (16 * self.count))
        for start in range(0, len(self.paths), step):
            some = self.paths[start : start + step]
            yield from _each(some[0], files.read_tensors, some)

    def load(self) -> dict[str, Tensor]:
        """An even share of every part, with the held-out samples last.

        Samples keep the data's order, so the root's expert is the same under any tree. That is
        why a mixture whose splits are all pruned is exactly the single expert.
        """
        size = min(self.count, self.most)
        columns: dict[str, Tensor] = {}
        seen = filled = 0
        for part in self.parts():
            seen += len(part["x"])
            start, filled = filled, seen * size // self.count
            for name, values in part.items():
                if name not in columns:
                    columns[name] = values.new_empty(size, *values.shape[1:])
                columns[name][start:filled] = values[: filled - start]
        order = (columns["number"] + (columns["held"].long() << 62)).argsort()
        return {name: columns.pop(name)[order] for name in list(columns)}
