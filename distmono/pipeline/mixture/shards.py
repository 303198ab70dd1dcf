"""The second pass over the data: the tree sends each sample to its leaf's shard."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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
    counts = []
    for block, (x, y) in enumerate(blocks):
        leaf = tree.assign(x)
        columns = {"x": x, "y": y, "held": held_out(x, seed), "readings": probe.read(x)}
        counts.append(leaf.bincount(minlength=len(tree.leaves)))
        parts = {
            _part(folder, number, block): {k: rows[leaf == number] for k, rows in columns.items()}
            for number in leaf.unique().tolist()
            if only in (None, number)
        }
        files.each(lambda part: files.write_tensors(*part), list(parts.items()))
    return torch.stack(counts, dim=1)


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
        return map(files.read_tensors, self.paths)

    def load(self) -> dict[str, Tensor]:
        """An even share of every part, with the held-out samples last."""
        size = min(self.count, self.most)
        columns: dict[str, Tensor] = {}
        seen, front, back = 0, 0, size
        for part in self.parts():
            before, seen = seen, seen + len(part["x"])
            share = math.floor(seen * size / self.count) - math.floor(before * size / self.count)
            held = part["held"][:share]
            kept_back = int(held.sum())
            for name, values in part.items():
                if name not in columns:
                    columns[name] = values.new_empty(size, *values.shape[1:])
                columns[name][front : front + share - kept_back] = values[:share][~held]
                columns[name][back - kept_back : back] = values[:share][held]
            front, back = front + share - kept_back, back - kept_back
        return columns
