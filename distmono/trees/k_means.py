"""k-means with a minimum cluster size, for points that are centred on the origin."""

import torch
from torch import Tensor

_RESTARTS = 3
_ITERATIONS, _ROUGH_ITERATIONS = 40, 16


def k_means(
    points: Tensor, most: int, smallest: int, generator: torch.Generator, rough: bool = False
) -> Tensor:
    """The centres, (clusters, dimensions), of the best clustering found into `most` or fewer.

    Every cluster has at least `smallest` points. If no such clustering is found, no centre is
    returned.
    """
    voters, starts, steps = points, _RESTARTS, _ITERATIONS
    if rough:
        starts, steps = 1, _ROUGH_ITERATIONS
    for _ in range(_RESTARTS):
        for count in range(most, 1, -1):
            tries = [_lloyd(voters, _seeds(voters, count, generator), steps) for _ in range(starts)]
            tries.sort(key=lambda centres: float(nearest(voters, centres)[0].sum()))
            for centres in tries:
                if nearest(points, centres)[1].bincount(minlength=len(centres)).min() >= smallest:
                    return centres
        # A few outliers drew a centre of their own every time, so only the largest cluster's points
        # choose the next centres.
        labels = nearest(voters, tries[0])[1]
        voters = voters[labels == labels.mode().values]
    return points[:0]


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's least value of |x - c|^2 - |x|^2 over the centres, and that centre's index."""
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).min(1)


def _seeds(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Initial centres by k-means++: `count` of them, or as many as there are distinct points."""
    odds, chosen = torch.ones(len(points)), []
    for _ in range(count):
        chosen.append(points[torch.multinomial(odds, 1, generator=generator)[0]])
        squares = (points - chosen[-1]).square_().sum(1)
        odds = squares if len(chosen) == 1 else odds.minimum(squares)
        if not odds.any():
            break
    return torch.stack(chosen)


def _lloyd(points: Tensor, centres: Tensor, steps: int) -> Tensor:
    """Run Lloyd's algorithm from `centres`, dropping any centre whose cluster is empty."""
    for _ in range(steps):
        members = torch.nn.functional.one_hot(nearest(points, centres)[1], len(centres)).T.float()
        members = members[members.any(1)]
        before, centres = centres, members @ points / members.sum(1, keepdim=True)
        if torch.equal(before, centres):
            break
    return centres
