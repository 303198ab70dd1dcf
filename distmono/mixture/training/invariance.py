"""Which symmetries the data has, judged on held-out samples.

The test uses kernel ridge regression, which takes milliseconds and needs no tuning. If a symmetry
is real, aligning the inputs cannot make the map harder to learn, and knowing how a sample was
aligned cannot make it easier. A symmetry that fails either test is reported and left out.

Where nobody has named any, symmetries are guessed. A guess needs more evidence: it must help the
regression, and the fitted mixture's errors must show no pattern that the guess would explain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.mixture import MoNO, Symmetries
from distmono.mixture.channels import in_words
from distmono.mixture.evidence import FEWEST, beats
from distmono.mixture.slides import NEGLIGIBLE_CUT, front_offsets
from distmono.mixture.training.actions import channel_maps
from distmono.mixture.training.roles import TRAINING, VALIDATION
from distmono.mixture.training.survey import Survey
from distmono.networks.losses import RelativeLoss, label_sizes

_MOST_SAMPLES = 768
_RIDGES = (1e-6, 1e-3)
_NOISY_RIDGES = (1, 30)  # for a mixture's errors, most of which no regression can predict
_FRAME_SHARE = 0.03
_LEAST_GAIN = 0.05
_NEGLIGIBLE = 1e-3
_LEAST_MOVED = 0.05  # the share of the inputs that alignment must move by a new symmetry
_FEWEST_POINTS = 8  # along an axis that slides
_NEEDS = {
    "shift": (
        "an axis that the input and the output share, and no mask; if it is not periodic, a front "
        "at varied places, which stays clear of both ends and has constant states, free of noise, "
        "on both sides"
    ),
    "mirror": "an axis that the input and the output share, and masks with that symmetry",
    "swap": (
        "two equal axes that the input and the output share, of which both or neither shift, and "
        "masks with that symmetry"
    ),
}


def verified(
    found: Survey, names: Sequence[str], demanded: bool, guessing: bool = False
) -> tuple[Symmetries, list[str]]:
    """The symmetries among `names` that the data has, and sentences that say what was found.

    A name that the grid rules out is an error if it was `demanded`, and else is passed over.
    """
    kept = Symmetries(found.source.space, found.target.space, found.target.plain is None)
    notes, errors = [], None
    for name in (name for name in _NEEDS if name in names):
        places = _places(found, name, kept)
        if demanded and not places:
            raise InputError(f"the symmetry {name} needs {_NEEDS[name]}")
        if places and int((found.role == VALIDATION).sum()) < FEWEST:
            notes.append(
                f"The symmetry {name} is not used: too few samples are held out to test it."
            )
            continue
        for place in places:
            if errors is None:
                errors = _errors(found, kept)[0]
            axes = f"axis {place[0]}" if len(place) == 1 else f"axes {place[0]} and {place[1]}"
            where = f"{name} of {axes}"
            for proposed, remark in _candidates(found, kept, name, place, guessing):
                candidate, without = proposed.suited_to(found.x), errors
                if candidate.by_energy != kept.by_energy:  # The test is of the symmetry alone.
                    without = _errors(found, replace(kept, by_energy=True).suited_to(found.x))[0]
                aligned, told = _errors(found, candidate, place[0] if name == "shift" else None)
                if not any(beats(rival, aligned, _LEAST_GAIN) for rival in (without, told)):
                    kept, errors = candidate, aligned
                    notes.append(f"The {where}{remark} holds on held-out samples, and is used.")
                    break
            else:
                notes.append(f"warning: held-out samples contradict the {where}; it is not used.")
    return kept.reaching(found.x), notes


def guessed(found: Survey) -> Symmetries | None:
    """The symmetries that the data does not contradict, if together they clearly help."""
    kept = verified(found, list(_NEEDS), demanded=False, guessing=True)[0]
    if not kept.names():
        return None
    none = replace(kept, shifts=(), slides=(), mirrors=(), swaps=())
    # The gain is plainest when few samples teach the regression and many judge it.
    role = torch.full((min(len(found.role), _MOST_SAMPLES),), VALIDATION)
    role[: len(role) // 6] = TRAINING
    found = replace(found, role=role)
    return kept if beats(_errors(found, kept)[0], _errors(found, none)[0], _LEAST_GAIN) else None


@torch.no_grad()
def leaves_a_pattern(found: Survey, mono: MoNO) -> bool:
    """Whether a regression on the inputs as given can predict part of the mixture's errors.

    A mixture that has a symmetry cannot learn how the data departs from it, however slightly. A
    pattern that shows as well in the aligned inputs is no such departure, only unfinished learning.
    """
    rows, count = _rows(found)
    labels, misses = _misses(found, mono, rows)
    sizes = label_sizes(labels[count:].norm(dim=1))
    aligned, frame = mono.symmetries.align(found.x[rows])
    moved = mono.symmetries.follow(misses, frame)
    as_given = _regression(_kernel(found.x[rows], count), misses, _NOISY_RIDGES, sizes)
    as_aligned = _regression(_kernel(aligned, count), moved, _NOISY_RIDGES, sizes)
    unexplained = misses[count:].flatten(1).norm(dim=1) / sizes
    return beats(as_given, unexplained) and bool(as_given.mean() < as_aligned.mean())


@torch.no_grad()
def validation_errors(found: Survey, mono: MoNO) -> Tensor:
    """The mixture's relative error on each of the survey's validation samples."""
    labels, misses = _misses(found, mono, (found.role == VALIDATION).nonzero()[:, 0])
    return misses.flatten(1).norm(dim=1) / label_sizes(labels.norm(dim=1))


def _misses(found: Survey, mono: MoNO, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The labels of some `rows` and the mixture's errors on them, weighted by quadrature."""
    answers = mono.outputs(found.x[rows])
    y, root = found.y[rows], RelativeLoss(found.target.space, found.target.mask).root
    return (y * root).flatten(1), (y - answers) * root


def _places(found: Survey, name: str, kept: Symmetries) -> list[tuple[int, ...]]:
    """The axes, or pairs of axes, on which the grids and the masks allow the symmetry."""
    if found.source.field is None:
        return []
    grids = [kept.source.grid, kept.target.grid] if kept.moves_output else [kept.source.grid]
    masks = [part.mask for part in (*found.source.parts, found.target) if part.mask is not None]

    def length(grid: Grid, axis: int) -> tuple[float, bool]:
        return grid.extent[axis], grid.periodic[axis]

    shared = range(-min(grid.ndim for grid in grids), 0)
    axes = [axis for axis in shared if length(grids[0], axis) == length(grids[-1], axis)]
    if name == "shift":
        free = [] if masks else axes
        return [(a,) for a in free if grids[0].periodic[a] or _can_slide(found, kept, a)]
    if name == "mirror":
        return [(a,) for a in axes if all(torch.equal(m, kept.mirrored(m, a)) for m in masks)]
    moving = [*kept.shifts, *(axis for axis, *_ in kept.slides)]
    return [
        (a, b)
        for a, b in combinations(axes, 2)
        if all(
            grid.shape[a] == grid.shape[b] and length(grid, a) == length(grid, b) for grid in grids
        )
        and (a in moving) == (b in moving)
        and all(torch.equal(mask, mask.transpose(a, b)) for mask in masks)
    ]


def _can_slide(found: Survey, kept: Symmetries, axis: int) -> bool:
    """Whether the inputs' fronts lie at varied places along `axis`, and a slide loses nothing."""
    points = found.x.shape[axis]
    if points < _FEWEST_POINTS or (kept.moves_output and found.y.shape[axis] != points):
        return False
    x, y = found.x[:_MOST_SAMPLES], found.y[:_MOST_SAMPLES]
    if front_offsets(x, axis).float().std() < 1:
        return False

    def stay_whole(x: Tensor, y: Tensor) -> bool:
        return bool(_sliding(x, kept, axis).cut_from(x, y).mean() < NEGLIGIBLE_CUT)

    # Most data fails on a few samples, and need not be copied whole.
    return stay_whole(x, y) and stay_whole(found.x, found.y)


def _sliding(x: Tensor, kept: Symmetries, axis: int) -> Symmetries:
    """`kept` with a slide along `axis`, by as far as centres any of the inputs `x`."""
    offsets = front_offsets(x, axis)
    return replace(kept, slides=[*kept.slides, (axis, int(offsets.min()), int(offsets.max()))])


def _candidates(
    found: Survey, kept: Symmetries, name: str, place: tuple[int, ...], guessing: bool
) -> Iterator[tuple[Symmetries, str]]:
    """Yield `kept` with one more symmetry, and a remark for the user on what it does to channels.

    A mirror or a swap may have several candidates, which differ in that.
    """
    if name == "shift":
        (axis,) = place
        if kept.source.grid.periodic[axis]:
            yield replace(kept, shifts=[*kept.shifts, axis]), ""
        else:
            yield _sliding(found.x, kept, axis), ""
        return
    move = partial(kept.mirrored, axis=place[0])
    if name == "swap":
        move = partial(torch.transpose, dim0=place[0], dim1=place[1])
    for of_x, of_y in channel_maps(found, move, name == "swap", guessing):
        entry = (*place, of_x, of_y)
        if name == "swap":
            candidate = replace(kept, swaps=[*kept.swaps, entry])
        else:
            candidate = replace(kept, mirrors=[*kept.mirrors, entry])
        # The input's own modes align it only if they keep their phases, or all lie along the axis.
        along = of_x == -1 and name == "mirror" and set(kept.shifts) <= set(place)
        if kept.shifts and of_x != 1 and not along:
            candidate = replace(candidate, by_energy=True)
        is_claim = guessing or (of_x, of_y) != (1, 1) or found.x.shape[1] > 1
        if _is_faithful(candidate) and (not is_claim or _has_images(found, kept, candidate)):
            phrases = [*in_words(of_x, "input"), *in_words(of_y, "output")]
            yield candidate, f", which {' and '.join(phrases)}," if phrases else ""


def _is_faithful(symmetries: Symmetries) -> bool:
    """Whether every product of the mirrors and swaps that moves no point changes no channel."""
    mirrors = [(axis, 1, 1) for axis, *_ in symmetries.mirrors]
    swaps = [(a, b, 1, 1) for a, b, *_ in symmetries.swaps]
    return symmetries.order == replace(symmetries, mirrors=mirrors, swaps=swaps).order


def _has_images(found: Survey, kept: Symmetries, candidate: Symmetries) -> bool:
    """Whether inputs lie on both sides of the new symmetry. Otherwise no test of it can fail."""
    if candidate.order == kept.order:  # It follows from the others.
        return True
    elements = candidate.suited_to(found.x).align(found.x[:_MOST_SAMPLES])[1].element
    assert elements is not None
    counts = elements.bincount().sort(descending=True).values
    return bool(counts[kept.order :].sum() > _LEAST_MOVED * len(elements))


def _errors(
    found: Survey, symmetries: Symmetries, axis: int | None = None
) -> tuple[Tensor, Tensor]:
    """Held-out errors of a regression on aligned pairs, and of one that also knows their frames.

    The frame is the shift along `axis` if that is given, and else the element of the group.
    """
    rows, count = _rows(found)
    x, frame = symmetries.align(found.x[rows])
    loss = RelativeLoss(found.target.space, found.target.mask)
    y = next(loss.images(symmetries.follow(found.y[rows], frame)))
    sizes, kernel = label_sizes(y[count:].norm(dim=1)), _kernel(x, count)
    alike: Tensor | float = 0.0
    if axis in symmetries.shifts and frame.angles is not None:
        angles = frame.angles[:, symmetries.shifts.index(axis)].double()
        alike = ((angles[:, None] - angles[:count]).cos() - 1).exp()
    elif axis is not None and frame.offsets is not None:
        offsets = frame.offsets[:, -1].double()  # The slide on test is the last.
        alike = (-((offsets[:, None] - offsets[:count]) / offsets.std()).square() / 2).exp()
    elif frame.element is not None:
        alike = (frame.element[:, None] == frame.element[:count]).double()
    aligned, told = (
        _regression(one, y, _RIDGES, sizes).clamp_min(_NEGLIGIBLE)
        for one in (kernel, kernel * (1 + _FRAME_SHARE * alike))
    )
    return aligned, told


def _rows(found: Survey) -> tuple[Tensor, int]:
    """The indices of some training samples and then the validation ones; and the former's count."""
    known = (found.role == TRAINING).nonzero()[:_MOST_SAMPLES, 0]
    return torch.cat([known, (found.role == VALIDATION).nonzero()[:, 0]]), len(known)


def _kernel(x: Tensor, count: int) -> Tensor:
    """The linear plus Gaussian kernel matrix, (samples, count), of `x` and its first `count`."""
    x = (x - x.mean(0)).flatten(1).double()
    x /= x.square().sum(1).mean().clamp_min(1e-30).sqrt()
    products, squares = x @ x[:count].T, x.square().sum(1)
    return 1 + products + (-(squares[:, None] + squares[:count] - 2 * products) / 4).exp()


def _regression(kernel: Tensor, y: Tensor, ridges: Sequence[float], sizes: Tensor) -> Tensor:
    """The held-out errors of kernel ridge regression over `sizes`, at the best of `ridges`.

    `kernel` is (samples, count). The first `count` rows are fitted, and the others are held out.
    """
    count, tries = kernel.shape[1], []
    y = (y - y[:count].mean(0)).flatten(1)
    for ridge in ridges:
        factor = torch.linalg.cholesky(kernel[:count] + ridge * torch.eye(count))
        guess = torch.cholesky_solve(kernel[count:].T, factor).T.float() @ y[:count]
        tries.append((guess - y[count:]).norm(dim=1) / sizes)
    return min(tries, key=lambda errors: float(errors.mean()))
