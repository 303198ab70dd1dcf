"""An order of elimination that keeps the factors of a sparse matrix small.

Elimination is simulated on a quotient graph, with the approximate degrees of Amestoy, Davis and
Duff (1996). The next pivot is the one with the least approximate mean fill, after Rothberg and
Eisenstat (1998), which takes fewer operations than the one of least degree.

An *element* is an eliminated unknown, and stands for the clique of its remaining neighbours.
Unknowns with the same neighbours are merged into one, whose *weight* is their number.
"""

from typing import Any, NamedTuple

import numpy as np

from distmono.backends.numba.compiler import index, inlined, kernel, routine

signed: Any = np.int64  # numba would make a float of an unsigned number mixed with a signed one

_DENSE = 10  # A row with this many times the root of n entries is put last, and is not followed.
_BINS = 6  # of the queue, for each unit of the square root of the fill


class _Quotient(NamedTuple):
    """The quotient graph. `links` and `members` are pools of lists, and the rest are (n,).

    Unknown i has the list `links[starts[i] : ends[i]]`: its elements, and from `splits[i]` on its
    other neighbours. Element e has the list `members[starts[e] : ends[e]]`.

    Attributes:
        weights: Zero for an unknown that is gone, and negative while it is in the pivot's element.
        sizes: The weight of an element's members; zero once another element has absorbed it.
        degrees: A bound on the weight of an unknown's neighbours.
        following: Links the unknowns that were merged into a ring.
    """

    links: np.ndarray
    members: np.ndarray
    starts: np.ndarray
    splits: np.ndarray
    ends: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray
    degrees: np.ndarray
    following: np.ndarray


class _Queue(NamedTuple):
    """A doubly linked ring of unknowns for each bin of fill. Node n + b is the head of bin b."""

    before: np.ndarray
    after: np.ndarray


@kernel
def minimum_fill(firsts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the unknowns of a symmetric CSR pattern in a good order of elimination."""
    n = len(firsts) - 1
    starts, splits, ends = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    weights, sizes, degrees = np.zeros(n, np.int32), np.zeros(n, np.int32), np.zeros(n, np.int32)
    links, members = columns.copy(), np.empty(len(columns) + 2 * n, np.uint32)
    following, order, count = np.empty(n, np.uint32), np.empty(n, np.int32), n
    for i in range(n):
        starts[i], splits[i], ends[i], following[i] = firsts[i], firsts[i], firsts[i + 1], i
        if ends[i] - starts[i] <= _DENSE * np.sqrt(n):
            weights[i] = 1
        else:
            count -= 1
            order[count] = i
    before, after = np.empty((_BINS + 1) * n, np.uint32), np.empty((_BINS + 1) * n, np.uint32)
    for node in range(len(before)):
        before[node] = after[node] = node
    graph = _Quotient(links, members, starts, splits, ends, weights, sizes, degrees, following)
    _eliminate(graph, _Queue(before, after), order[:count])
    return order


@inlined
def _eliminate(graph: _Quotient, queue: _Queue, order: np.ndarray) -> None:
    """Eliminate the unknowns that have a weight, and write them into `order`."""
    links, members, starts, _, ends, weights, sizes, degrees, following = graph
    n, count = len(weights), len(order)
    outside, stamps = np.empty(n, np.int32), np.full(n, -1)
    keys, seen, linked = np.empty(n, np.int64), np.full(n, -1), np.empty(n)
    heads, chain = np.full(1024, -1), np.empty(n, np.int64)
    for i in range(n):
        for at in range(index(starts[i]), index(ends[i])):
            degrees[i] += weights[links[at]] if links[at] != i else 0
        if weights[i]:
            _enqueue(queue, i, n + _bin(degrees[i], 0.0, 1))
    done, used, lowest = 0, 0, n
    while done < count:
        while queue.after[lowest] == lowest:
            lowest += 1
        pivot = signed(queue.after[lowest])
        if used + n > len(members):
            used = _compact(graph, order[:done])
        _form_element(graph, queue, pivot, used)
        _weigh_outsides(graph, pivot, outside, stamps)
        _prune(graph, pivot, outside, keys, linked)
        _merge_alike(graph, pivot, keys, heads, chain, seen)
        i = pivot
        while True:
            order[done], done, i = i, done + 1, signed(following[i])
            if i == pivot:
                break
        for at in range(index(starts[pivot]), index(ends[pivot])):
            i = signed(members[at])
            if weights[i]:
                weights[i] = weight = -weights[i]
                joined = sizes[pivot] - weight
                degrees[i] = min(degrees[i] + joined, count - done - weight)
                head = n + _bin(degrees[i], linked[i] + _pairs(joined), weight)
                _enqueue(queue, i, head)
                members[used], used, lowest = i, used + 1, min(lowest, head)
        ends[pivot] = used


@routine
def _pairs(count: int) -> float:
    return count * (count - 1.0) / 2


@routine
def _bin(degree: int, linked: float, weight: int) -> int:
    """Return the queue's bin for an unknown, `linked` pairs of whose neighbours need no fill."""
    fill = max(_pairs(degree) - linked, 0.0)
    return signed(_BINS * np.sqrt(fill / (weight + 1)))


@routine
def _enqueue(queue: _Queue, i: int, head: int) -> None:
    first = queue.after[head]
    queue.before[i], queue.after[i] = head, first
    queue.after[head] = queue.before[first] = i


@routine
def _dequeue(queue: _Queue, i: int) -> None:
    before, after = queue.before[i], queue.after[i]
    queue.after[before], queue.before[after] = after, before


@routine
def _compact(graph: _Quotient, eliminated: np.ndarray) -> int:
    """Close the gaps that absorbed elements have left in `members`, and return the length used."""
    used = 0
    for e in eliminated:
        if graph.sizes[e]:
            start, graph.starts[e] = graph.starts[e], used
            for at in range(start, graph.ends[e]):
                graph.members[used], used = graph.members[at], used + 1
            graph.ends[e] = used
    return used


@routine
def _form_element(graph: _Quotient, queue: _Queue, pivot: int, used: int) -> None:
    """Turn `pivot` into the element of all its neighbours, which absorbs its own elements."""
    links, members, starts, splits, ends, weights, sizes, _, _ = graph
    _dequeue(queue, pivot)
    weights[pivot], end, size = 0, used, 0
    for place in range(starts[pivot], splits[pivot] + 1):
        pool, first, last = links, splits[pivot], ends[pivot]
        if place < splits[pivot]:
            e = links[place]
            pool, first, last = members, starts[e], ends[e]
            sizes[e] = 0
        for at in range(index(first), index(last)):
            i = pool[at]
            if weights[i] > 0:
                size, weights[i] = size + weights[i], -weights[i]
                members[end], end = i, end + 1
                _dequeue(queue, i)
    starts[pivot], ends[pivot], sizes[pivot] = used, end, size


@routine
def _weigh_outsides(graph: _Quotient, pivot: int, outside: np.ndarray, stamps: np.ndarray) -> None:
    """Find the weight that each element which overlaps the pivot's has `outside` it."""
    links, members, starts, splits, ends, weights, sizes, _, _ = graph
    for place in range(index(starts[pivot]), index(ends[pivot])):
        i = members[place]
        for at in range(index(starts[i]), index(splits[i])):
            e = links[at]
            outside[e] = (outside[e] if stamps[e] == pivot else sizes[e]) + weights[i]
            stamps[e] = pivot


@routine
def _prune(
    graph: _Quotient, pivot: int, outside: np.ndarray, keys: np.ndarray, linked: np.ndarray
) -> None:
    """Replace the links that the pivot's element covers by one to it, in each member's list.

    `degrees` receives the weight of the neighbours outside the element, `linked` the pairs of them
    that share another, and `keys` a hash of the list. A member with no such neighbour is eliminated
    with the pivot.
    """
    links, members, starts, splits, ends, weights, sizes, degrees, following = graph
    one = index(1)
    for place in range(index(starts[pivot]), index(ends[pivot])):
        i = members[place]
        end, degree, key, pairs = index(starts[i]), 0, 0, 0.0
        for at in range(index(starts[i]), index(splits[i])):
            e = links[at]
            kept = outside[e] > 0
            pairs += kept * _pairs(outside[e])
            links[end], sizes[e] = e, sizes[e] * kept
            end, degree, key = end + index(kept), degree + kept * outside[e], key + kept * e
        split = end
        for at in range(index(splits[i]), index(ends[i])):
            j = links[at]
            kept = weights[j] > 0
            links[end] = j
            end, degree, key = end + index(kept), degree + kept * weights[j], key + kept * j
        if degree:
            # The link to the pivot, or to an element that it absorbed, has left room for this.
            links[end], links[split] = links[split], pivot
            splits[i], ends[i] = split + one, end + one
            degrees[i], keys[i], linked[i] = min(degrees[i], degree), key, pairs
        else:
            sizes[pivot], weights[i] = sizes[pivot] + weights[i], 0
            following[pivot], following[i] = following[i], following[pivot]


@routine
def _merge_alike(
    graph: _Quotient,
    pivot: int,
    keys: np.ndarray,
    heads: np.ndarray,
    chain: np.ndarray,
    seen: np.ndarray,
) -> None:
    """Merge the members of the pivot's element that have the same lists.

    `heads` and `chain` are a hash table, which is left empty.
    """
    members, weights, following = graph.members, graph.weights, graph.following
    first, last, mask = index(graph.starts[pivot]), index(graph.ends[pivot]), len(heads) - 1
    for place in range(first, last):
        i = signed(members[place])
        if weights[i]:
            slot = keys[i] & mask
            j = heads[slot]
            while j >= 0 and not (keys[j] == keys[i] and _are_alike(graph, i, j, seen)):
                j = chain[j]
            if j < 0:
                chain[i], heads[slot] = heads[slot], i
            else:
                weights[j], weights[i] = weights[j] + weights[i], 0
                following[j], following[i] = following[i], following[j]
    for place in range(first, last):
        if weights[members[place]]:
            heads[keys[members[place]] & mask] = -1


@routine
def _are_alike(graph: _Quotient, i: int, j: int, seen: np.ndarray) -> bool:
    """Whether two unknowns have the same links. `seen` holds no unknown before, and none after."""
    links, starts, ends = graph.links, graph.starts, graph.ends
    alike = ends[i] - starts[i] == ends[j] - starts[j]
    for at in range(index(starts[i]), index(ends[i])):
        seen[links[at]] = i
    for at in range(index(starts[j]), index(ends[j])):
        alike &= seen[links[at]] == i
    for at in range(index(starts[i]), index(ends[i])):
        seen[links[at]] = -1
    return alike
