"""Whether a sample that was made again is the one that was stored."""

from collections.abc import Mapping

import numpy as np

# Another processor rounds otherwise, and a solver stops anywhere within its tolerance.
_RTOL, _ROUNDINGS = 1e-7, 100


def differing_array(before: Mapping[str, np.ndarray], now: Mapping[str, np.ndarray]) -> str | None:
    """Name an array that only one of the two has, or that differs by more than round-off."""
    for key in sorted(before.keys() | now.keys()):
        if key not in before or key not in now or not _agree(before[key], now[key]):
            return key
    return None


def _agree(before: np.ndarray, now: np.ndarray) -> bool:
    if before.shape != now.shape:
        return False
    if before.dtype.kind not in "fc":
        return np.array_equal(before, now)
    rtol = max(_RTOL, _ROUNDINGS * float(np.finfo(before.dtype).eps))
    size = np.abs(before).max(initial=0, where=np.isfinite(before))
    return np.allclose(before, now, rtol=0, atol=rtol * size, equal_nan=True)
