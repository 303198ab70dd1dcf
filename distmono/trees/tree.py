"""The tree of centres: built by nested k-means, and descended by the mixture paper's rule."""

import heapq
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.core.devices import moved
from distmono.networks import Space, load_weights, weights
from distmono.trees.centres import CentreNetworks
from distmono.trees.k_means import k_means, nearest


class Tree:
    """A tree of centres, which assigns each input to a leaf by nearest-centre descent in L2.

    Node 0 is the root, and `children` lists each node's children. `centres` is (nodes, space.size),
    or a ReLU MLP for each node. Leaves are numbered from left to right: `leaves` gives each one's
    node, and `numbers` each such node's leaf.
    """

    def __init__(
        self, space: Space, children: Sequence[Sequence[int]], centres: Tensor | CentreNetworks
    ) -> None:
        self.space, self.children, self.centres = space, [list(c) for c in children], centres
        links = [(parent, child) for parent, own in enumerate(children) for child in own]
        once = sorted(child for _, child in links) == list(range(1, len(children)))
        if not once or any(child <= parent for parent, child in links):
            raise ValueError("its nodes do not form a tree")
        self.leaves = self.leaves_under(0)
        self.numbers = np.zeros(len(children), dtype=np.int64)
        self.numbers[self.leaves] = range(len(self.leaves))
        # Each node's children, padded with the first. A leaf leads to itself.
        valency, self.height = max(map(len, children)), max(self.depths())
        self._next = np.array(
            [own + (own[:1] or [n]) * (valency - len(own)) for n, own in enumerate(self.children)],
            dtype=np.int64,
        )
        # |u - c|^2 is |u|^2 - 2 (u, c) + |c|^2, and the first term is the same for every child.
        # Double precision keeps an input's leaf from depending on the batch that it came in.
        values = (centres if isinstance(centres, Tensor) else centres.values()).double()
        self._sizes = (values.square() @ space.weights()).numpy()
        self._directions = -2 * values * space.weights()

    def leaves_under(self, node: int) -> list[int]:
        """The nodes at the bottom of a subtree, from left to right."""
        return [n for child in self.children[node] for n in self.leaves_under(child)] or [node]

    def depths(self) -> list[int]:
        """Each node's distance from the root."""
        depths = [0] * len(self.children)
        for node, own in enumerate(self.children):
            for child in own:
                depths[child] = depths[node] + 1
        return depths

    def members(self, leaves: Tensor) -> list[Tensor]:
        """For each node, the rows of the inputs that pass through it, given their `leaves`."""
        counts = leaves.bincount(minlength=len(self.leaves)).tolist()
        rows = dict(zip(self.leaves, leaves.argsort(stable=True).split(counts), strict=True))
        for node, own in reversed(list(enumerate(self.children))):
            if own:
                rows[node] = torch.cat([rows[child] for child in own]).sort().values
        return [rows[node] for node in range(len(self.children))]

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes' directions, sizes and children, as a compiled descent takes them."""
        return self._directions.numpy(), self._sizes, self._next

    def assign(self, x: Tensor) -> Tensor:
        """Each input's leaf: step to the nearest child in L2, the first one on a tie."""
        return moved(self.assign_on_host(x), x.device)

    def assign_on_host(self, x: Tensor) -> Tensor:
        """Do what `assign` does, but leave the result on the CPU, where the descent ends."""
        if torch.jit.is_tracing():
            return self._assign_in_a_graph(x.flatten(1).double())
        nodes = np.zeros(len(x), dtype=np.int64)
        if self.height:
            descend = backends.for_device(x.device).descend
            nodes = descend(x.detach().flatten(1), self._directions, self._sizes, self._next)
        return torch.from_numpy(self.numbers[nodes])

    def _assign_in_a_graph(self, points: Tensor) -> Tensor:
        """The descent of `assign` with no branch that depends on the data, for ONNX export."""
        scores = points @ self._directions.T + torch.from_numpy(self._sizes)
        nodes = torch.zeros_like(scores[:, 0], dtype=torch.long)
        for _ in range(self.height):
            rivals = torch.from_numpy(self._next).index_select(0, nodes)
            nodes = rivals.gather(1, scores.gather(1, rivals).argmin(1, keepdim=True))[:, 0]
        return torch.from_numpy(self.numbers).index_select(0, nodes)

    def distances(self, x: Tensor) -> Tensor:
        """The L2 distance from each input to each leaf's centre, as (samples, leaves)."""
        points = x.flatten(1).double()
        directions, sizes = self._directions[self.leaves], self._sizes[self.leaves]
        squares = points @ directions.T + torch.from_numpy(sizes)
        return (squares + (points.square() @ self.space.weights())[:, None]).clamp_min(0).sqrt()

    def pruned(self, splits: Collection[int]) -> tuple["Tree", list[int]]:
        """The tree in which only `splits` keep their children, and its nodes' old numbers."""
        kept, children = [0], []
        for node in kept:
            own = self.children[node] if node in splits else []
            children.append(list(range(len(kept), len(kept) + len(own))))
            kept += own
        centres = (
            self.centres[kept] if isinstance(self.centres, Tensor) else self.centres.only(kept)
        )
        return Tree(self.space, children, centres), kept

    def tensors(self) -> dict[str, Tensor]:
        """The tree as named tensors, from which `restore` rebuilds it."""
        parents = torch.full((len(self.children),), -1)
        for node, own in enumerate(self.children):
            parents[own] = node
        if isinstance(self.centres, Tensor):
            return {"parents": parents, "centres": self.centres}
        return {"parents": parents} | {f"mlp.{k}": v for k, v in weights(self.centres).items()}

    @classmethod
    def restore(cls, space: Space, tensors: dict[str, Tensor]) -> "Tree":
        children: list[list[int]] = [[] for _ in tensors["parents"]]
        for child, parent in enumerate(tensors["parents"].tolist()[1:], 1):
            children[parent].append(child)
        if "centres" in tensors:
            return cls(space, children, tensors["centres"])
        networks = CentreNetworks(space, len(children))
        load_weights(networks, {k[4:]: v for k, v in tensors.items() if k.startswith("mlp.")})
        return cls(space, children, networks)


def grow(
    space: Space,
    sample: Tensor,
    leaves: int,
    valency: int = 4,
    height: int | None = None,
    smallest: int = 1,
    seed: int = 0,
    rough: bool = False,
) -> Tree:
    """Split `sample` by k-means, level by level and the fullest node first, up to `leaves` leaves.

    No leaf gets fewer than `smallest` of the samples, and equal samples stay together. A `rough`
    split takes the first clustering that it finds, which suits samples that are spread evenly.
    """
    root = space.weights().sqrt().float()
    flat = sample.flatten(1).cpu()
    generator = torch.Generator().manual_seed(seed)
    children: list[list[int]] = [[]]
    centres, count = [flat.mean(0)], 1
    waiting = [(0, -len(flat), 0, torch.arange(len(flat)))]
    while waiting and count < leaves:
        depth, _, node, rows = heapq.heappop(waiting)
        most = min(valency, leaves - count + 1, len(rows) // smallest)
        if most < 2 or depth == height:
            continue
        # About their centre, so that a large common offset does not cancel the differences.
        points = flat[rows].sub_(centres[node]).mul_(root)
        found = k_means(points, most, smallest, generator, rough)
        if len(found) > 1:
            count += len(found) - 1
            labels = nearest(points, found)[1]
            for label, centre in enumerate(found):
                group = rows[labels == label]
                heapq.heappush(waiting, (depth + 1, -len(group), len(children), group))
                children[node].append(len(children))
                children.append([])
                centres.append(centres[node] + centre / root)
    return Tree(space, children, torch.stack(centres))
