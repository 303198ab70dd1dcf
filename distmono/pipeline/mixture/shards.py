"""The second pass over the data: the tree sends each sample to its leaf's shard."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.mono import Probe, Tree

_HELD_OUT_ONE_IN = 8


def held_out(x: Tensor, seed: int) -> Tensor:
    """Which samples are kept from fitting. Going by content keeps duplicates on one side."""
    salt = seed.to_bytes(8, "little")
    rows = x.flatten(1).contiguous().numpy()
    draws = [hashlib.blake2b(row, digest_size=1, salt=salt).digest()[0] for row in rows]
    return torch.tensor(draws) % _HELD_OUT_ONE_IN == 0


def write_shards(
    folder: str,
    blocks: Iterable[tuple[Tensor, Tensor]],
    tree: Tree,
    probe: Probe,
    seed: int,
    only: int | None = None,
) -> Tensor:
    """Write a part for each leaf and block, and return their sizes as a table of that shape."""
    counts, start = [], 0
    for block, (x, y) in enumerate(blocks):
        leaf = tree.assign(x)
        columns = {"x": x, "y": y, "held": held_out(x, seed), "readings": probe.read(x)}
        columns["number"], start = start + torch.arange(len(x)), start + len(x)
        counts.append(leaf.bincount(minlength=len(tree.leaves)))
        parts = {
            _part(folder, number, block): {k: rows[leaf == number] for k, rows in columns.items()}
            for number in leaf.unique().tolist()
            if only in (None, number)
        }
        _each(folder, lambda part: files.write_tensors(*part), list(parts.items()))
    return torch.stack(counts, dim=1)


def _each(place: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Threads only pay on remote storage, and each one's heap keeps the memory that it used."""
    return list(map(function, items)) if files.is_local(place) else files.each(function, items)


def _part(folder: str, leaf: int, block: int) -> str:
    return files.join(folder, "shards", f"{leaf}-{block}.safetensors")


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
