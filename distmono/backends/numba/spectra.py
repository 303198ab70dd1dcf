"""A mixture on a periodic line, from alignment to answer, in one kernel on Fourier coefficients."""

import numpy as np

from distmono.backends.numba.compiler import index, inlined, kernel
from distmono.backends.numba.mixture import powers
from distmono.backends.numba.perceptrons import forward
from distmono.backends.torch.mixture import TIE

_LARGEST = 1e15  # A larger input is left to the general path, which says what is wrong with it.


@kernel
def spectral_answers(
    spectra: np.ndarray,
    n: int,
    waves: np.ndarray,
    faint: float,
    patterns: np.ndarray,
    signs: np.ndarray,
    directions: np.ndarray,
    sizes: np.ndarray,
    onward: np.ndarray,
    numbers: np.ndarray,
    addresses: np.ndarray,
    widths: np.ndarray,
    leaves: np.ndarray,
) -> bool:
    """Replace the inputs' `spectra` by the answers', and fill `leaves`; or else return false.

    `spectra`, (samples, 2 * modes), holds complex numbers, of functions on `n` points. The other
    arrays are described by `mixture.spectral.SpectralMixture`. The result is false if the lowest
    mode of some input is too `faint` to align it, or if an input is not finite.
    """
    count, modes, two = len(spectra), index(n // 2 + 1), index(2)
    phases = np.empty((count, 2, n // 2 + 9), np.float32)
    aligned, mirrored = np.empty_like(spectra), np.zeros(count, np.bool_)
    for row in range(count):
        z, x, cosines, sines = spectra[row], aligned[row], phases[row, 0], phases[row, 1]
        cosine = np.float64(waves[0, 0] * z[2] + waves[0, 1] * z[3])
        sine = np.float64(waves[1, 0] * z[2] + waves[1, 1] * z[3])
        size = np.sqrt(cosine * cosine + sine * sine)
        if not faint <= size < _LARGEST:
            return False
        angle = np.arctan2(np.float32(sine), np.float32(cosine))
        powers(cosines, sines, complex(cosine / size, sine / size), angle, n)
        for k in range(modes):
            a, b = z[two * k], z[two * k + index(1)]
            x[k], x[modes + k] = a * cosines[k] - b * sines[k], a * sines[k] + b * cosines[k]
        as_it_is, in_the_mirror = _dot(x, patterns[0]), _dot(x, patterns[-1])
        if not abs(as_it_is) < _LARGEST:
            return False
        if as_it_is < in_the_mirror - TIE * max(abs(as_it_is), abs(in_the_mirror)):
            mirrored[row] = True
            for k in range(modes):
                x[k], x[modes + k] = signs[0] * x[k], -signs[0] * x[modes + k]
        node = 0
        while len(onward) > 1 and onward[node, 0] != node:
            rivals, least = onward[node], np.inf
            node = rivals[0]
            for child in rivals:
                score = _dot(x, directions[child]) + sizes[child]
                if score < least:
                    node, least = child, score
        leaves[row] = numbers[node]

    counts = np.zeros(len(addresses), np.int64)
    for leaf in leaves:
        counts[leaf] += 1
    rows, places = np.empty(count, np.int64), counts.cumsum() - counts
    for row, leaf in enumerate(leaves):
        rows[places[leaf]] = row
        places[leaf] += 1
    forward(aligned, aligned, rows, counts, addresses, widths)

    for row in range(count):
        z, y, cosines, sines = spectra[row], aligned[row], phases[row, 0], phases[row, 1]
        of_real = signs[1] if mirrored[row] else np.float32(1)
        of_imaginary = -signs[1] if mirrored[row] else np.float32(1)
        for k in range(modes):
            a, b = of_real * y[k], of_imaginary * y[modes + k]
            z[two * k] = a * cosines[k] + b * sines[k]
            z[two * k + index(1)] = b * cosines[k] - a * sines[k]
    return True


@inlined
def _dot(row: np.ndarray, other: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(index(len(row))):
        total += row[k] * other[k]
    return total
