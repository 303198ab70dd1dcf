"""One kernel from a family's weights to verified answers, through a tree of reduced models.

Samples are sorted by leaf, and solved eight at a time, one in each vector lane. A lane's
arithmetic does not depend on its neighbours, so an answer has the same bits in any batch.
`solvers.projection.hierarchy` has the reference, in batched products.
"""

import numpy as np

from distmono.backends.numba.affine import blank, group
from distmono.backends.numba.compiler import kernel
from distmono.backends.numba.dense import room_for, solve_in_lanes
from distmono.backends.numba.lanes import (
    LANES,
    conjugate,
    gather,
    less_product,
    load,
    negative,
    plus_square,
    scatter,
    spread,
    store,
    times,
    zero,
)
from distmono.backends.numba.mixture import _descend
from distmono.backends.packed import ROWS, SAFE_NORMS, Descent, Flat, Models, Norms

_FEW_COLUMNS = 160  # A triangle of this size stays in the cache.
_GROUPS = 6  # of eight samples, that share one pass over any larger one


def reduced_answers(
    weights: np.ndarray,
    nodes: np.ndarray,
    rtol: float,
    tree: tuple[Descent, Models, Norms],
    views: Flat,
    symmetric: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Answer each sample at its leaf, and again at the root if it misses `rtol` there.

    Args:
        weights: Those of the matrix's terms and then of the loads, (samples, terms + loads).
        nodes: The node at which each sample starts its descent. It is replaced by its leaf.
        views: For each node, the matrix (k, rank) that turns coefficients into an answer.

    Returns:
        The answers, (samples, k); their `Yardstick.relative` residuals, (samples, 2); and whether
        the root gave each.
    """
    count, models = len(weights), tree[1]
    y = np.empty((count, views.starts[1] // models.ranks[0]), weights.dtype)
    relative, by_root = np.empty((count, 2)), np.zeros(count, np.bool_)
    _answer(y, relative, by_root, nodes, weights, rtol, *tree, views, symmetric)
    return y, relative, by_root


@kernel
def combine(out: np.ndarray, x: np.ndarray, vectors: np.ndarray) -> None:
    """Set `out = x @ vectors`. Each pass adds four vectors, so that the sum is seldom written."""
    rank = x.shape[1]
    whole = rank - rank % 4
    for sample in range(len(x)):
        u, own = out[sample], x[sample]
        for i in range(len(u)):
            u[i] = 0
        for j in range(0, whole, 4):
            a, b, c, d = vectors[j], vectors[j + 1], vectors[j + 2], vectors[j + 3]
            xa, xb, xc, xd = own[j], own[j + 1], own[j + 2], own[j + 3]
            for i in range(len(u)):
                u[i] += xa * a[i] + xb * b[i] + xc * c[i] + xd * d[i]
        for j in range(whole, rank):
            a, xa = vectors[j], own[j]
            for i in range(len(u)):
                u[i] += xa * a[i]


@kernel
def _answer(
    y: np.ndarray,
    relative: np.ndarray,
    by_root: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    rtol: float,
    descent: Descent,
    models: Models,
    norms: Norms,
    views: Flat,
    symmetric: bool,
) -> None:
    terms, count = len(norms.typical), len(models.ranks)
    if count > 1:
        points = _points(weights, descent)
        _descend(nodes, points, descent.directions, descent.sizes, descent.onward)
    units = _units(weights, norms)
    order, starts = _sorted_by(nodes, count)
    # The last step is for the misses. It shares this loop so that `_answer_at` is compiled once.
    for step in range(count + 1):
        if step < count:
            node, rows = step, order[starts[step] : starts[step + 1]]
        else:
            node, missed = 0, 0
            for sample in range(len(nodes)):
                if nodes[sample] != 0 and rtol < np.inf and not relative[sample, 1] <= rtol:
                    order[missed], by_root[sample] = sample, True
                    missed += 1
            rows = order[:missed]
        if len(rows):
            _answer_at(y, relative, rows, node, weights, terms, units, models, views, symmetric)


@kernel
def _points(weights: np.ndarray, descent: Descent) -> np.ndarray:
    """The samples' points in the chart, (samples, 2 terms), as `Chart.points` gives them."""
    parts = len(descent.signs)
    points, point = np.empty((len(weights), parts), np.float32), np.empty(parts)
    matters = np.zeros(parts, np.bool_)
    for part in range(parts):
        for k in range(parts):
            matters[part] |= descent.metric[part, k] != 0
    for sample in range(len(weights)):
        for k in range(parts):
            point[k] = 0
        for part in range(parts):
            if matters[part]:
                weight = weights[sample, part // 2]
                value = weight.imag if part % 2 else weight.real
                if descent.signs[part]:
                    value = np.log(max(value * descent.signs[part], 1e-300))
                for k in range(parts):
                    point[k] += (value - descent.middle[part]) * descent.metric[part, k]
        for k in range(parts):
            points[sample, k] = point[k]
    return points


@kernel
def _sorted_by(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort: the samples in the order of their labels, and where each label starts."""
    ends = np.zeros(count + 2, np.int64)
    for label in labels:
        ends[label + 2] += 1
    for label in range(count):
        ends[label + 2] += ends[label + 1]
    order = np.empty(len(labels), np.int64)
    for sample, label in enumerate(labels):
        order[ends[label + 1]] = sample
        ends[label + 1] += 1
    return order, ends


@kernel
def _units(weights: np.ndarray, norms: Norms) -> np.ndarray:
    """The squares of `Yardstick.units`, (samples, 3)."""
    terms, m = len(norms.typical), weights.shape[1]
    loads, units = m - terms, np.empty((len(weights), 3))
    f, sums, ratios = np.empty(m, weights.dtype), np.empty(m, weights.dtype), np.empty(terms)
    for sample in range(len(weights)):
        is_safe = True
        for norm in range(2):
            size, length, overlap, is_zero = 0.0, 0.0, 0 * weights[0, 0], True
            for i in range(m):
                a = b = 0 * overlap
                for k in range(i, loads):
                    a += norms.triangles[norm, i, k] * weights[sample, terms + k]
                for k in range(max(i, loads), m):
                    b += norms.triangles[norm, i, k] * weights[sample, k - loads]
                f[i], sums[i] = a, b
                is_zero &= a == 0
                size += a.real**2 + a.imag**2
                length += b.real**2 + b.imag**2
                overlap += b.conjugate() * a
            datum, left = overlap * (1 / length if length else 0.0), 0.0
            for i in range(m):
                a = f[i] - datum * sums[i]
                left += a.real**2 + a.imag**2
            units[sample, 1 + norm] = left
            if norm == 0:
                units[sample, 0] = size
            is_safe &= is_zero or SAFE_NORMS[0] ** 2 < size < SAFE_NORMS[1] ** 2
        for q in range(terms):
            ratios[q] = abs(weights[sample, q]) / norms.typical[q]
        least, most = 0.0, np.inf
        for level in ratios:
            below = above = level
            for q in range(terms):
                below -= norms.largest_shares[q] * max(level - ratios[q], 0.0)
                above += norms.largest_shares[q] * max(ratios[q] - level, 0.0)
            least, most = max(least, below), min(most, above)
        units[sample, 2] *= (least / most) ** 2
        if not is_safe:
            units[sample] = np.nan
    return units


@kernel
def _answer_at(
    y: np.ndarray,
    relative: np.ndarray,
    rows: np.ndarray,
    node: int,
    weights: np.ndarray,
    terms: int,
    units: np.ndarray,
    models: Models,
    views: Flat,
    symmetric: bool,
) -> None:
    """Fill the samples `rows` of `y` and `relative` from the model at `node`."""
    rank, loads = models.ranks[node], weights.shape[1] - terms
    tests = terms if models.least_squares else 1
    matrices = _part(models.matrices, node).reshape(tests * terms, rank, rank)
    projected = _part(models.loads, node).reshape(tests * loads, rank)
    strips = _part(models.triangles, node).reshape(2, -1, ROWS)
    view = _part(views, node).reshape(-1, rank)

    w, x = blank(terms + loads, weights), blank(rank, weights)
    of_matrices, of_loads = blank(tests * terms, weights), blank(tests * loads, weights)
    room = room_for(rank, weights)
    columns = (loads + rank * terms + ROWS - 1) // ROWS * ROWS
    groups = (len(rows) + LANES - 1) // LANES
    together = min(groups, 1 if columns <= _FEW_COLUMNS else _GROUPS)
    mixes, squares = blank(together * columns, weights), blank(2 * together, relative)
    for i in range(len(mixes)):
        store(mixes, i, zero(x))
    for first in range(0, len(rows), LANES):
        a, b, c, d, e, f, g, h = group(first, rows)
        samples = rows[a], rows[b], rows[c], rows[d], rows[e], rows[f], rows[g], rows[h]
        for q in range(terms + loads):
            store(w, q, gather(weights, samples, q))
        for p in range(tests):
            for q in range(terms + loads):
                weight = load(w, q)
                if models.least_squares:
                    weight = times(conjugate(load(w, p)), weight)
                if q < terms:
                    store(of_matrices, p * terms + q, weight)
                else:
                    store(of_loads, p * loads + q - terms, weight)
        for j in range(rank):
            total = zero(x)
            for k in range(len(projected)):
                total = less_product(total, spread(-projected[k, j]), load(of_loads, k))
            store(x, j, total)
        solve_in_lanes(x, matrices, of_matrices, symmetric, room)

        for i in range(len(view)):
            total = zero(x)
            for j in range(rank):
                total = less_product(total, spread(view[i, j]), load(x, j))
            scatter(y, samples, i, negative(total))

        place = first // LANES % together
        mixed = mixes[place * columns : (place + 1) * columns]
        for k in range(loads):
            store(mixed, k, load(w, terms + k))
        for j in range(rank):
            for q in range(terms):
                store(mixed, loads + j * terms + q, times(negative(load(w, q)), load(x, j)))
        if place + 1 == together or first + LANES >= len(rows):
            for norm in range(2):
                own = squares[norm * together : norm * together + place + 1]
                _store_squares(own, strips[norm], mixes, columns)
            waiting = rows[first - place * LANES : first + LANES]
            _store_relative(relative, waiting, squares, together, units)


@kernel
def _store_relative(
    relative: np.ndarray, rows: np.ndarray, squares: np.ndarray, groups: int, units: np.ndarray
) -> None:
    """Fill in `Yardstick.relative` from the plain `squares` of some groups, and then the scaled."""
    for place, sample in enumerate(rows):
        row, lane = place // LANES, place % LANES
        plain, scaled = squares[row, lane], squares[groups + row, lane]
        if plain == 0 and scaled == 0 and not np.isnan(units[sample, 0]):
            relative[sample, 0] = relative[sample, 1] = 0
            continue
        plain_share, scaled_share = plain / units[sample, 1], scaled / units[sample, 2]
        relative[sample, 0] = np.sqrt(plain / units[sample, 0])
        relative[sample, 1] = np.sqrt(np.maximum(plain_share, scaled_share))


@kernel
def _part(flat: Flat, node: int) -> np.ndarray:
    return flat.values[flat.starts[node] : flat.starts[node + 1]]


@kernel
def _store_squares(squares: np.ndarray, strips: np.ndarray, mixes: np.ndarray, m: int) -> None:
    """Store the squared norms of a triangle, `in_strips`, times each group's `m` lanes of `mixes`.

    A strip serves every group while it is in the cache, since a large triangle does not fit there.
    """
    at = 0
    for number in range(len(squares)):
        store(squares, number, zero(squares))
    for first in range(0, m, ROWS):
        for number in range(len(squares)):
            t0 = t1 = t2 = t3 = zero(mixes)
            for column in range(first, m):
                b, place = load(mixes, number * m + column), np.uint64(at + column - first)
                t0 = less_product(t0, spread(strips[place, 0]), b)
                t1 = less_product(t1, spread(strips[place, 1]), b)
                t2 = less_product(t2, spread(strips[place, 2]), b)
                t3 = less_product(t3, spread(strips[place, 3]), b)
            total = plus_square(plus_square(load(squares, number), t0), t1)
            store(squares, number, plus_square(plus_square(total, t2), t3))
        at += m - first
