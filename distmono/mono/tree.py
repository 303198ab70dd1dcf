"""The tree of centres: nested k-means builds it, and Algorithm 1 descends it."""

import heapq
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from distmono.mono.centres import CentreNetworks
from distmono.networks import Space, load_weights, weights

_FEW_VALUES = 512  # in an input, for a kernel to be worth loading
_FEW_NODES = 32  # for one product with all the centres to beat a product a node
_RESTARTS = 3
_ITERATIONS = 40


class Tree:
    """Node 0 is the root, and `children` lists each node's children.

    `centres` has one flattened function a node, or is a ReLU MLP for each. Leaves are numbered
    from left to right.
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
        self._numbers = np.zeros(len(children), dtype=np.int64)
        self._numbers[self.leaves] = range(len(self.leaves))
        # Each node's children, padded with the first. A leaf leads to itself.
        valency, self.height = max(map(len, children)), max(self.depths())
        self._next = np.array(
            [own + (own[:1] or [n]) * (valency - len(own)) for n, own in enumerate(self.children)]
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

    def assign(self, x: Tensor) -> Tensor:
        """Each input's leaf: step to the nearest child in L2, the first one on a tie."""
        points, nodes = x.detach().flatten(1), np.zeros(len(x), dtype=np.int64)
        rows = np.arange(len(x))
        if self.height and points.is_cpu and points.shape[1] <= _FEW_VALUES:
            from distmono.mono.kernels import descend

            flat, directions = points.contiguous().numpy(), self._directions.numpy()
            descend(nodes, flat, directions, self._sizes, self._next)
        elif len(self.children) > _FEW_NODES:
            self._descend(points.double(), rows, 0, nodes)
        elif self.height:
            scores = self._scores(points.double(), slice(None))
            for _ in range(self.height):
                rivals = self._next[nodes]
                nodes = rivals[rows, scores[rows[:, None], rivals].argmin(1)]
        return torch.from_numpy(self._numbers[nodes]).to(x.device)

    def _descend(self, points: Tensor, rows: np.ndarray, node: int, nodes: np.ndarray) -> None:
        """Write into `nodes` where the inputs `rows`, which have come to `node`, end."""
        nodes[rows] = node
        if (children := self.children[node]) and len(rows):
            here = points.index_select(0, torch.from_numpy(rows).to(points.device))
            nearest = self._scores(here, children).argmin(1)
            for place, child in enumerate(children):
                self._descend(points, rows[nearest == place], child, nodes)

    def _scores(self, points: Tensor, nodes: slice | list[int]) -> np.ndarray:
        products = points @ self._directions[nodes].to(points.device).T
        return products.numpy(force=True) + self._sizes[nodes]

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
        """The whole tree, for `restore`."""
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
) -> Tree:
    """Split `sample` by k-means, level by level and the fullest node first, up to `leaves` leaves.

    No leaf gets fewer than `smallest` of the samples, and equal samples stay together.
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
        points = flat[rows] * root
        found = _k_means(points, most, smallest, generator)
        if len(found) > 1:
            count += len(found) - 1
            labels = _nearest(points, found)[1]
            for label, centre in enumerate(found):
                group = rows[labels == label]
                heapq.heappush(waiting, (depth + 1, -len(group), len(children), group))
                children[node].append(len(children))
                children.append([])
                centres.append(centre / root)
    return Tree(space, children, torch.stack(centres))


def _k_means(points: Tensor, most: int, smallest: int, generator: torch.Generator) -> Tensor:
    """The centres of the tightest clustering found that has no cluster under `smallest`."""
    voters = points
    for _ in range(_RESTARTS):
        for count in range(most, 1, -1):
            tries = [_lloyd(voters, _seeds(voters, count, generator)) for _ in range(_RESTARTS)]
            tries.sort(key=lambda centres: float(_nearest(voters, centres)[0].sum()))
            for centres in tries:
                if _nearest(points, centres)[1].bincount(minlength=len(centres)).min() >= smallest:
                    return centres
        # A few outliers drew a centre of their own every time, so they lose their say.
        labels = _nearest(voters, tries[0])[1]
        voters = voters[labels == labels.mode().values]
    return points[:0]


def _seeds(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means++. It gives fewer than `count` centres if there are fewer distinct points."""
    odds, chosen = torch.ones(len(points)), []
    for _ in range(count):
        chosen.append(points[torch.multinomial(odds, 1, generator=generator)[0]])
        squares = (points - chosen[-1]).square().sum(1)
        odds = squares if len(chosen) == 1 else odds.minimum(squares)
        if not odds.any():
            break
    return torch.stack(chosen)


def _lloyd(points: Tensor, centres: Tensor) -> Tensor:
    """Move each centre to the mean of its points until none moves. One with no points goes."""
    for _ in range(_ITERATIONS):
        members = torch.nn.functional.one_hot(_nearest(points, centres)[1], len(centres)).T.float()
        members = members[members.any(1)]
        before, centres = centres, members @ points / members.sum(1, keepdim=True)
        if torch.equal(before, centres):
            break
    return centres


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centre, and which that is."""
    # About a point of the data, so that a large common offset does not cancel the differences.
    points, centres = points - centres[0], centres - centres[0]
    scores, labels = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).min(1)
    return scores + points.square_().sum(1), labels
