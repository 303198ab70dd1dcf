"""The test by which held-out errors decide on a split or a symmetry."""

import math

from torch import Tensor

FEWEST = 8
_STANDARD_ERRORS = 2.0
_LEAST_GAIN = 0.01


def beats(challenger: Tensor, holder: Tensor, least_gain: float = _LEAST_GAIN) -> bool:
    """Whether the errors `challenger` are significantly lower than `holder`, by a paired test.

    Both are (samples,), on the same samples. The mean gain must exceed two standard errors, so that
    luck in a small held-out set does not pass, and also `least_gain` times the holder's mean.
    """
    if len(holder) < FEWEST:
        return False
    gains = holder - challenger
    luck = _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > max(luck, least_gain * holder.mean()))
