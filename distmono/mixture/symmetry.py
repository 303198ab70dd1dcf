"""Symmetries of the map from inputs to outputs: shifts, mirrors and swaps of axes.

Every input is aligned, that is moved to one standard member of its orbit, before the tree sees it,
and the answer is moved back. Predictions then respect the symmetries exactly, and the experts have
only a fraction of the inputs to learn. Axes count from the last, which inputs and outputs share.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmono import backends
from distmono.core.devices import resident
from distmono.mixture.channels import ChannelMap, sources_and_signs
from distmono.mixture.peaks import peak_angles
from distmono.mixture.slides import Slides, cut_off, offsets_of, slid, widened
from distmono.networks import Space
from distmono.networks.precision import tf32

# Magnitudes of a Fourier coefficient. Inputs are scaled to unit spread.
_FAINT_MODE, _FAINT_MEDIAN_MODE = 2e-3, 3e-2


class Frame(NamedTuple):
    """How a batch was aligned: shifted by `angles`, slid by `offsets`, then moved by `element`.

    The first two are (samples, axes).
    """

    angles: Tensor | None
    element: Tensor | None
    offsets: Tensor | None


class _Action(NamedTuple):
    """A finite group on flattened functions: element g takes u to `signs[g] * u[places[g]]`."""

    places: Tensor
    signs: Tensor

    def __call__(self, fields: Tensor, element: Tensor) -> Tensor:
        index, signs = (resident(part, fields.device) for part in self)
        permute = backends.for_device(fields.device).permute
        return permute(fields.flatten(1), index, signs, element).view(-1, *fields.shape[1:])

    def inverse(self) -> "_Action":
        places = self.places.argsort(dim=1)
        return _Action(places, self.signs.gather(1, places))

    @classmethod
    def of(cls, places: Tensor, change: ChannelMap) -> "_Action":
        """One element, which moves the points to `places`, (channels, *grid), and maps channels."""
        sources, signs = sources_and_signs(change, len(places))
        return cls(places[sources].flatten(), signs.repeat_interleave(places[0].numel()))

    def then(self, other: "_Action") -> "_Action":
        """The product of two single elements."""
        return _Action(self.places[other.places], self.signs[other.places] * other.signs)


@dataclass(frozen=True, eq=False)
class Symmetries:
    """The shifts, mirrors and swaps of axes under which the map is equivariant.

    Each entry of `mirrors` is an axis, and the `ChannelMap`s of the input and the output when it is
    flipped. One of `swaps` is two axes, and then two such maps. If `moves_output` is false, the
    output has no grid, and only its sign can change. With `augments`, experts are fitted to every
    mirror image and swap of their samples, and answer with the mean over them, which costs `order`
    times as much and cancels part of their error.

    An input is shifted by the phases of its lowest Fourier modes, unless one of their coefficients
    is under `faint_mode`; it is then shifted by its peak. If `faint_mode` is None, all inputs are.
    With `by_energy`, the modes and the peak are those of the sum of the channels' squares, which no
    channel map changes. `shifts` are periodic axes, and `slides` bounded ones.
    """

    source: Space
    target: Space
    moves_output: bool = True
    shifts: Sequence[int] = ()
    mirrors: Sequence[Sequence[Any]] = ()
    swaps: Sequence[Sequence[Any]] = ()
    augments: bool = False
    faint_mode: float | None = _FAINT_MODE
    by_energy: bool = False
    slides: Slides = ()

    @cached_property
    def order(self) -> int:
        """The order of the finite group that the mirrors and swaps generate."""
        return len(self._actions[0].signs) if self.mirrors or self.swaps else 1

    def names(self) -> list[str]:
        held = {"shift": self.shifts or self.slides, "mirror": self.mirrors, "swap": self.swaps}
        return [name for name, axes in held.items() if axes]

    def align(self, x: Tensor) -> tuple[Tensor, Frame]:
        """Move inputs, (samples, channels, *grid), to standard position; also return the `Frame`.

        A shift gives the first channel's lowest Fourier mode a fixed phase, or moves the peak to
        the origin. A slide moves the front to the middle. Of the mirrors and swaps, it takes the
        one that best correlates the input with a fixed asymmetric function.
        """
        backend = backends.for_device(x.device)
        angles = offsets = element = None
        if self.shifts:
            angles = self._angles(self._guide(x))
            x = self._shifted(x, angles)
        if self.slides:
            offsets = offsets_of(x, self.slides)
            x = slid(x, offsets, self.slides)
        if self.order > 1:
            element = backend.likest(x.flatten(1), resident(self.lopsided, x.device))
            x = self._actions[0](x, element)
        return x, Frame(angles, element, offsets)

    def cut_from(self, x: Tensor, y: Tensor) -> Tensor:
        """The most that sliding cuts off each pair's input or output. No error would show it."""
        offsets = offsets_of(x, self.slides)
        cut = cut_off(x, offsets, self.slides)
        return cut.maximum(cut_off(y, offsets, self.slides)) if self.moves_output else cut

    def reaching(self, x: Tensor) -> "Symmetries":
        """A copy whose slides also centre the inputs `x`, and their mirror images and swaps."""
        if not self.slides:
            return self
        images = (self.moved(x, element) for element in range(self.order))
        return replace(self, slides=reduce(widened, images, self.slides))

    def suited_to(self, x: Tensor) -> "Symmetries":
        """A copy that shifts every input by its peak, if a lowest mode is faint in half of `x`."""
        sizes = self._phases(self._guide(x))[1] if self.shifts else torch.ones(1, 1)
        faint = sizes.amin(1).median() < _FAINT_MEDIAN_MODE
        return replace(self, faint_mode=None if faint else _FAINT_MODE)

    def _guide(self, x: Tensor) -> Tensor:
        return x.square().sum(1, keepdim=True) if self.by_energy else x

    def _angles(self, x: Tensor) -> Tensor:
        """The shifts that align the inputs, (samples, axes)."""
        if self.faint_mode is None:
            return peak_angles(x, self.shifts, self._odd_axes)
        angles, sizes = self._phases(x)
        if not torch.jit.is_tracing() and sizes.numpy(force=True).min() >= self.faint_mode:
            return angles
        faint = sizes.amin(1, keepdim=True) < self.faint_mode
        return torch.where(faint, peak_angles(x, self.shifts, self._odd_axes), angles)

    def _phases(self, x: Tensor) -> tuple[Tensor, Tensor]:
        waves = resident(self.lowest_modes, x.device)
        return backends.for_device(x.device).phases(x.flatten(1), waves)

    @cached_property
    def _odd_axes(self) -> set[int]:
        """The axes whose mirror changes the input's sign."""
        return {axis for axis, sign, _ in self.mirrors if sign == -1 and not self.by_energy}

    def follow(self, y: Tensor, frame: Frame) -> Tensor:
        """Transform the outputs `y` to match inputs that `align` moved by `frame`."""
        if frame.angles is not None and self.moves_output:
            y = self._shifted(y, frame.angles)
        if frame.offsets is not None and self.moves_output:
            y = slid(y, frame.offsets, self.slides)
        return y if frame.element is None else self._actions[1](y, frame.element)

    def undo(self, y: Tensor, frame: Frame) -> Tensor:
        """The inverse of `follow`."""
        if frame.element is not None:
            y = self._undoing(y, frame.element)
        if frame.offsets is not None and self.moves_output:
            y = slid(y, -frame.offsets, self.slides)
        if frame.angles is not None and self.moves_output:
            y = self._shifted(y, -frame.angles)
        return y

    def augmented(self, x: Tensor, y: Tensor, element: Tensor) -> tuple[Tensor, Tensor]:
        """Transform each pair (x, y) by its group `element`, (samples,), a number below `order`."""
        if self.order == 1:
            return x, y
        return self._actions[0](x, element), self._actions[1](y, element)

    def moved(self, x: Tensor, element: int) -> Tensor:
        """Transform all the inputs by one group element. Element 0 is the identity."""
        return self._actions[0](x, _filled(x, element)) if element else x

    def ask(self, experts: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The outputs of aligned inputs: `experts(x)`, or its mean over the group if `augments`."""
        # A GPU's convolutions use TF32 unless told not to, and experts can be finer than it.
        with tf32(False) if x.is_cuda else nullcontext():
            y, count = experts(x), self.order if self.augments else 1
            for element in range(1, count):
                y = y + self._undoing(experts(self.moved(x, element)), _filled(x, element))
        return y / count if count > 1 else y

    def _shifted(self, fields: Tensor, angles: Tensor) -> Tensor:
        shift = backends.for_device(fields.device).shift
        for number, axis in enumerate(self.shifts):
            fields = shift(fields, angles[:, number], fields.dim() + axis)
        return fields

    @cached_property
    @torch.inference_mode(False)  # A tensor made in inference mode cannot enter a gradient later.
    def lowest_modes(self) -> Tensor:
        """(2 * shifts, values): a cosine and a sine along each axis, in the first channel.

        They are divided by the number of points, so that a product with one is a mean.
        """
        rows, shape = [], (1 if self.by_energy else self.source.channels, *self.source.shape[1:])
        for axis in self.shifts:
            n = self.source.shape[axis]
            # The aligned mode must survive the mirror, so an odd one needs a sine.
            lag = 1 / 4 if axis in self._odd_axes else 0
            angle = 2 * math.pi * (torch.arange(n).double() / n - lag)
            for wave in (angle.cos(), angle.sin()):
                rows.append(torch.zeros(shape))
                rows[-1][0] = wave.view(-1, *[1] * (-1 - axis))
        return torch.stack(rows).flatten(1) / math.prod(self.source.grid.shape)

    @cached_property
    def lopsided(self) -> Tensor:
        """An asymmetric function under each inverse group element, (order, values).

        An input's inner product with row g is the score of that input when moved by element g.
        """
        function = torch.ones(self.source.shape)
        for axis in range(-self.source.grid.ndim, 0):
            n = self.source.shape[axis]
            angle = torch.arange(n) * (2 if self.source.grid.periodic[axis] else 1) * math.pi / n
            wave = sum((k * angle + 1).cos() / k**2 for k in (1, 2, 3))
            # Each axis has its own amplitude, so that a swap changes the function too.
            along = torch.as_tensor(wave).view(-1, *[1] * (-1 - axis)) / abs(axis)
            function = function * (1 + along)
        index, signs = self._actions[0].inverse()
        return function.flatten()[index] * signs

    @cached_property
    def _undoing(self) -> _Action:
        return self._actions[1].inverse()

    @cached_property
    def _actions(self) -> tuple[_Action, _Action]:
        """The group that the mirrors and swaps generate, on inputs and on outputs."""
        x, y = (torch.arange(space.size).view(space.shape) for space in (self.source, self.target))
        moves = [(partial(self.mirrored, axis=axis), maps) for axis, *maps in self.mirrors]
        moves += [(partial(torch.transpose, dim0=a, dim1=b), maps) for a, b, *maps in self.swaps]
        generators = [
            (_Action.of(move(x), of_x), _Action.of(move(y) if self.moves_output else y, of_y))
            for move, (of_x, of_y) in moves
        ]
        group = [(_Action.of(x, 1), _Action.of(y, 1))]
        for on_x, on_y in group:  # The list grows until no product is new.
            for next_x, next_y in generators:
                new = on_x.then(next_x), on_y.then(next_y)
                if not any(_same(new[0], a) and _same(new[1], b) for a, b in group):
                    group.append(new)
        source, target = zip(*group, strict=True)
        return _stacked(source), _stacked(target)

    def mirrored(self, values: Tensor, axis: int) -> Tensor:
        """Reflect `values` along `axis`.

        Where the far boundary is not stored, the near one stands in for it and stays put.
        """
        grid = self.source.grid
        wraps = grid.periodic[axis] and (grid.placement != "centres" or axis in self.shifts)
        first_stays = wraps or grid.placement == "near-end"
        return values.flip(axis).roll(1 if first_stays else 0, axis)

    def describe(self) -> dict[str, Any]:
        listed = "mirrors", "swaps", "slides"
        lists = {name: [list(entry) for entry in getattr(self, name)] for name in listed}
        flags = {name: getattr(self, name) for name in ("moves_output", "augments", "by_energy")}
        return flags | {"shifts": list(self.shifts), "faint_mode": self.faint_mode} | lists


def _same(one: _Action, other: _Action) -> bool:
    return torch.equal(one.places, other.places) and torch.equal(one.signs, other.signs)


def _stacked(elements: Sequence[_Action]) -> _Action:
    return _Action(*map(torch.stack, zip(*elements, strict=True)))


def _filled(batch: Tensor, element: int) -> Tensor:
    return torch.full_like(batch.flatten(1)[:, 0], element, dtype=torch.long)
