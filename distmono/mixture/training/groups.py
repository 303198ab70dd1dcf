"""Groups of samples that are not independent, such as the steps cut from one trajectory.

A held-out sample whose neighbours were trained on says little about a new input. So groups are held
out whole. The user may label them; otherwise they are looked for in short sketches of the samples.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

_SKETCH = 12  # numbers a sample
# A state in which more steps than this end is a state of rest, which unrelated runs may share.
_MOST_ARRIVALS = 4
_LEAST_CHAINED = 1 / 16  # the share of the outputs that must also be inputs
_FEWEST_RUNS = 4
_PROBES = 128  # how many steps are compared with the distance to the nearest other run
_ISOLATION = 2  # how many times a step's length that distance must be
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which mixes bits well


def sketch(batch: Tensor) -> Tensor:
    """A few numbers for each sample of an arranged batch, which roughly keep their distances."""
    rows = batch.flatten(1)
    if rows.shape[1] <= _SKETCH:
        return rows
    weights = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))
    return adaptive_avg_pool1d(rows * weights, _SKETCH)


def find_runs(inputs: Sequence[Tensor], output: Tensor) -> Tensor | None:
    """Each sample's run, numbered from 0, or None if the samples seem independent.

    The arguments are the sketches of all the samples, in the data's order.
    """
    whole = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), dim=1)
    links = [_chained(one, output) for one in inputs if one.shape == output.shape]
    links = [pairs for pairs in [*links, _consecutive(whole)] if pairs is not None]
    if not links:
        return None
    kinds = _kinds(whole)
    duplicates = np.stack([np.arange(len(kinds)), np.unique(kinds, return_index=True)[1][kinds]])
    ends = np.concatenate([*links, duplicates], axis=1)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(whole), len(whole)))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def _chained(x: Tensor, y: Tensor) -> np.ndarray | None:
    """The pairs of samples, (2, pairs), of which the first's output is the second's input."""
    starts, ends = np.split(_kinds(x, y), 2)
    starter = np.full(2 * len(x), -1)
    starter[starts] = np.arange(len(x))
    linked = (starter[ends] >= 0) & (starts != ends) & (np.bincount(ends)[ends] <= _MOST_ARRIVALS)
    if linked.mean() < _LEAST_CHAINED:
        return None
    return np.stack([linked.nonzero()[0], starter[ends[linked]]])


def _consecutive(x: Tensor) -> np.ndarray | None:
    """The pairs of consecutive samples, (2, pairs), that are steps of one run.

    Most samples must be much nearer to the next than to one at random, and also than to any sample
    of another run. The rows of a fine lattice of parameters pass the first test but not the second.
    """
    x = x - x.mean(0)
    x = x.div_(torch.maximum(x.amax(0), -x.amin(0)).clamp_min(1e-300)).float()
    x /= x.std(0, correction=0).clamp_min(1e-30)
    shuffled = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    steps, leaps = x.diff(dim=0).norm(dim=1), (x - x[shuffled]).norm(dim=1)
    near = leaps.median() / 2
    linked, by_chance = steps < near, (leaps < near).float().mean()
    runs = torch.cat([torch.zeros(1, dtype=torch.long), (~linked).cumsum(0)])
    if runs[-1] + 1 < _FEWEST_RUNS or linked.float().mean() < (1 + by_chance) / 2:
        return None
    firsts = linked.nonzero()[:, 0]
    probes = firsts[:: max(1, len(firsts) // _PROBES)]
    strangers = torch.stack([(x - x[n]).norm(dim=1)[runs != runs[n]].min() for n in probes])
    if (strangers > _ISOLATION * steps[probes]).float().mean() < 0.5:
        return None
    return torch.stack([firsts, firsts + 1]).numpy()


def _kinds(*blocks: Tensor) -> np.ndarray:
    """A number from zero up for each row of the `blocks`, which equal rows share.

    It sorts their hashes, since sorting the rows would take five copies of them.
    """
    return np.unique(np.concatenate(list(map(_hashes, blocks))), return_inverse=True)[1]


def _hashes(rows: Tensor) -> np.ndarray:
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        # The sum makes a negative zero positive.
        hashes ^= (column.double().numpy() + 0.0).view(np.uint64)
        hashes = (hashes ^ (hashes >> 32)) * _ODD
        hashes ^= hashes >> 29
    return hashes
