"""The second pass over the data: the tree sends each sample to its leaf's shard."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distmono import files
from distmono.mixture import Encoding, Inputs, Symmetries
from distmono.mixture.training.pairs import Pairs
from distmono.mixture.training.roles import BORROWED, TRAINING, Grouping, roles
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.survey import block_bytes
from distmono.trees import Probe, Tree
from distmono.work.runner import Runner

_MOST_LOANS = 2
_LEAVES_A_BLOCK = 256  # More would cut a block into files that cost mostly their round trips.


@dataclass(frozen=True)
class Sharding:
    """Writes the shards of a tree's leaves, or `only` of one, into `folder`."""

    folder: str
    source: Inputs
    target: Encoding
    symmetries: Symmetries
    tree: Tree
    probe: Probe
    settings: MixtureSettings
    grouping: Grouping | None
    only: int | None = None

    def write(self, pairs: Pairs, runner: Runner | None = None) -> Tensor:
        """Write a file for each leaf and span of the data, and return the counts of their samples.

        The counts are (leaves, spans, 2): a leaf's own samples, and those that it borrowed.
        """
        blocks = min(8, math.ceil(len(self.tree.leaves) / _LEAVES_A_BLOCK))
        size = blocks * block_bytes(self.settings)
        write = partial(self._write_span, len(pairs.spans(size)[0]))
        return torch.stack(list(pairs.map("Sorting it by leaf", write, size, runner)), dim=1)

    def _write_span(self, length: int, pairs: Pairs, span: range) -> Tensor:
        counts = torch.zeros(len(self.tree.leaves), 2, dtype=torch.long)
        waiting = defaultdict(list)
        for rows in pairs.spans(block_bytes(self.settings), span):
            inputs, y = pairs.read(rows, self.source, self.target)
            x, frame = self.symmetries.align(self.source.encode(inputs))
            columns = {"x": x, "y": self.symmetries.follow(self.target.encode(y), frame)}
            if frame.offsets is not None:  # A slide changes norms, so errors are measured undone.
                columns["offsets"] = frame.offsets
                if frame.element is not None:
                    columns["element"] = frame.element
            number = torch.tensor(rows)
            if self.grouping is None:
                picked = pairs.picked(self.settings.picked, rows)
                role, group = roles(inputs, self.settings.seed, picked), number
            else:
                role, group = self.grouping.role[number], self.grouping.group[number]
            columns |= {"role": role, "number": number, "group": group}
            columns["readings"], homes = self.probe.read(x), self.tree.assign(x)
            for kind, (some, leaves) in enumerate([(columns, homes), self._loans(columns, homes)]):
                counts[:, kind] += leaves.bincount(minlength=len(counts))
                for leaf in leaves.unique().tolist():
                    if self.only in (None, leaf):
                        own = (leaves == leaf).nonzero()[:, 0]
                        waiting[leaf].append({name: part[own] for name, part in some.items()})

        def write(leaf: int) -> None:
            pieces = waiting.pop(leaf)
            part = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
            files.write_tensors(_part(self.folder, leaf, span.start // length), part)

        _each(self.folder, write, list(waiting))
        return counts

    def _loans(self, columns: dict[str, Tensor], homes: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Copies of training samples for other leaves whose centres are nearly as close as home's.

        A leaf then sees beyond its border, and rare inputs, which are far from every centre, are
        shared most. A sample's mirror images count too, since alignment puts a border between them.
        """
        x, count = columns["x"], len(self.tree.leaves)
        images = range(self.symmetries.order)
        distances = torch.cat([self.tree.distances(self.symmetries.moved(x, g)) for g in images], 1)
        limit = (1 + self.settings.overlap) * distances.gather(1, homes[:, None])
        lends = self.settings.overlap > 0 and count > 1
        limit = limit.where((columns["role"] == TRAINING)[:, None] & lends, 0)
        distances.scatter_(1, homes[:, None], torch.inf)
        nearest, places = distances.topk(min(_MOST_LOANS, distances.shape[1]), largest=False)
        rows, places = (nearest < limit).nonzero()[:, 0], places[nearest < limit]
        loans = {name: part[rows] for name, part in columns.items()}
        if len(rows):
            loans["x"], loans["y"] = self.symmetries.augmented(x[rows], loans["y"], places // count)
        return loans | {"role": torch.full_like(rows, BORROWED)}, places % count


def _each(place: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map `function` over `items`, in threads if `place` is remote.

    Threads only pay on remote storage, and each one's heap keeps the memory that it used.
    """
    return list(map(function, items)) if files.is_local(place) else files.each(function, items)


def _part(folder: str, leaf: int, span: int) -> str:
    return files.join(folder, "shards", f"{leaf}-{span}.safetensors")


@dataclass(frozen=True)
class Shard:
    """The `count` samples under one node, of which at most `most` are ever in memory.

    A leaf of the full tree also has `borrowed` samples, which count towards `most`.
    """

    paths: Sequence[str]
    count: int
    most: int
    borrowed: int

    @classmethod
    def of(cls, folder: str, counts: Tensor, leaves: Sequence[int], most: int) -> "Shard":
        """The shard of the node over `leaves`, from the `counts` that `Sharding.write` gave."""
        own, borrowed = counts[list(leaves)].sum((0, 1)).tolist()
        if len(leaves) > 1:  # An inner node uses no borrowed samples.
            counts, borrowed = counts[..., :1], 0
        spans = {leaf: counts[leaf].any(1).nonzero()[:, 0].tolist() for leaf in leaves}
        paths = [_part(folder, leaf, span) for leaf in leaves for span in spans[leaf]]
        return cls(paths, own, most, borrowed)

    @property
    def size(self) -> int:
        """How many samples `load` gives."""
        return min(self.count + self.borrowed, self.most)

    def parts(self) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors of each of the shard's files.

        Several files are read at a time, since on an object store each is a round trip.
        """
        step = max(1, len(self.paths) * self.most // (16 * self.count))
        for start in range(0, len(self.paths), step):
            some = self.paths[start : start + step]
            for part in _each(some[0], files.read_tensors, some):
                own = part["role"] != BORROWED
                yield part if self.borrowed or own.all() else {k: v[own] for k, v in part.items()}

    def load(self) -> dict[str, Tensor]:
        """Load `size` samples, an equal fraction of every file, sorted by role.

        Samples keep the data's order, so the root's expert is the same under any tree. That is
        why a mixture whose splits are all pruned is exactly the single expert.
        """
        columns: dict[str, Tensor] = {}
        seen = filled = 0
        for part in self.parts():
            seen += len(part["x"])
            start, filled = filled, seen * self.size // (self.count + self.borrowed)
            for name, values in part.items():
                if name not in columns:
                    columns[name] = values.new_empty(self.size, *values.shape[1:])
                columns[name][start:filled] = values[: filled - start]
        by_number = columns["number"].argsort(stable=True)
        order = by_number[columns["role"][by_number].argsort(stable=True)]
        return {name: columns.pop(name)[order] for name in list(columns)}
