"""A small mixture on a periodic line, restated on the Fourier coefficients of its functions.

There a shift is a product with phases, and a mirror is a conjugation. All else that touches a
function is linear: the tree's scores, and an expert's first and last layers. So one transform each
way and one kernel between them give the answer, in a fraction of the general path's time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.backends.torch.mixture import Perceptron
from distmono.core import devices
from distmono.core.devices import CPU, Device
from distmono.mixture.encoding import Encoding
from distmono.mixture.experts import Experts
from distmono.mixture.symmetry import Symmetries
from distmono.trees.tree import Tree

MOST_BYTES = 4 << 20
"""The size of all the experts, which are read at once and then held twice."""

_MOST_POINTS, _MOST_WEIGHTS = 512, 1 << 15  # With more, matrix products beat the kernel.
_REAL = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class SpectralMixture:
    """The arrays of the kernel. A function is its modes' real parts, and then their imaginary ones.

    Attributes:
        waves: (2, 2), from the lowest mode to the cosine and the sine of the aligning shift.
        patterns: The scores of an input as it is and, if there is a mirror, of its image.
        signs: Those that the input and the output take in the mirror.
        tree: The nodes' directions, sizes, children and numbers as leaves.
    """

    points: int
    waves: np.ndarray
    faint: float
    patterns: np.ndarray
    signs: np.ndarray
    tree: tuple[np.ndarray, ...]
    experts: list[Perceptron]

    @classmethod
    def of(
        cls,
        source: Encoding,
        target: Encoding,
        symmetries: Symmetries,
        tree: Tree,
        experts: Experts,
    ) -> "SpectralMixture | None":
        """The restated mixture, or None if it is not of the kind that the kernel takes."""
        faint, n = symmetries.faint_mode, source.space.size
        shifted = list(symmetries.shifts) == [-1] and not symmetries.by_energy
        lines = all(_is_a_plain_line(side, n) for side in (source, target))
        if faint is None or symmetries.augments or not (shifted and lines):
            return None
        if experts.blueprint.kind != "coefficient":
            return None
        networks = [experts.get(leaf, CPU) for leaf in range(len(tree.leaves))]
        small = [
            p for p in networks if isinstance(p, Perceptron) and len(p.weights) <= _MOST_WEIGHTS
        ]
        if len(small) < len(networks):
            return None

        def functionals(rows: Tensor) -> Tensor:
            """Rows that take of an input's modes what `rows` take of its inside form."""
            counts = torch.where(2 * torch.arange(n // 2 + 1) % n == 0, 1, 2).repeat(2)
            return (_modes(rows) * counts / n / source.scale.item()).float()

        def restated(network: Perceptron) -> Perceptron:
            (offset, encoder), *hidden, last = network.layers()
            mean, decoder = ((_modes(part) * target.scale.item()).float() for part in last)
            layers = [(offset, functionals(encoder.T).T), *hidden, (mean, decoder)]
            return Perceptron(layers, mean.shape)

        directions, sizes, onward = tree.arrays()
        directions = functionals(torch.from_numpy(directions)).numpy()
        return cls(
            points=n,
            waves=functionals(symmetries.lowest_modes)[:, [1, n // 2 + 2]].contiguous().numpy(),
            faint=faint,
            patterns=functionals(symmetries.lopsided).numpy(),
            signs=np.array(symmetries.mirrors[0][1:] if symmetries.mirrors else [1, 1], np.float32),
            tree=(directions, sizes, onward, tree.numbers),
            experts=list(map(restated, small)),
        )

    def takes_as_it_is(self, x: Any, device: Device) -> bool:
        """Whether `x` is a small NumPy batch for the CPU, with nothing to check or to rearrange.

        The kernel itself declines values that are not finite.
        """
        plain = type(x) is np.ndarray and x.dtype in _REAL and x.flags.carray
        fits = plain and x.shape[1:] == (self.points,) and 0 < x.size < devices.WORTH_A_GPU
        return fits and devices.wanted(device) in ("auto", "cpu")

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The answers and the leaves for an arranged batch, or None if the kernel cannot say."""
        kernel = backends.for_device(x.device).spectral_answers
        if kernel is None or x.requires_grad or x.shape[2] != self.points:
            return None
        spectra, leaves = torch.fft.rfft(x.float()).contiguous(), np.empty(x.shape[0], np.int64)
        values = spectra.numpy().view(np.float32).reshape(len(leaves), -1)
        alignment = self.waves, self.faint, self.patterns, self.signs
        addresses = np.array([expert.weights.data_ptr() for expert in self.experts])
        experts = addresses, self.experts[0].widths
        if not kernel(values, self.points, *alignment, *self.tree, *experts, leaves):
            return None
        return torch.fft.irfft(spectra, self.points), torch.from_numpy(leaves)


def _is_a_plain_line(side: Encoding, points: int) -> bool:
    """Whether it is one real channel on a line, whose inside form differs only by a factor."""
    on_a_line = side.plain is None and side.space.shape == (1, points) and points <= _MOST_POINTS
    return on_a_line and side.mask is None and not (side.offset.any() or side.double)


def _modes(rows: Tensor) -> Tensor:
    modes = torch.fft.rfft(rows.double())
    return torch.cat([modes.real, modes.imag], dim=-1)
