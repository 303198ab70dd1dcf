"""The range of each parameter, and of each field's amplitude, in the training data.

An envelope of POD coordinates judges an input as a whole. It passes one parameter that is too small
among several, and a positive field that has shrunk a thousandfold, as it does in other units.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distmono.core.devices import resident
from distmono.mixture.encoding import Encoding
from distmono.mixture.inputs import Inputs

_MOST_EXTREMES = 16
_ROUND_OFF = 1e-3  # of a parameter's standard deviation
_AMPLITUDE_SLACK = 0.2  # in its logarithm, since an amplitude changes a little with the grid
_LEAST_AMPLITUDE = 1e-6  # Inputs are scaled to unit spread, so less is as good as zero.


@dataclass(frozen=True, eq=False)
class Ranges:
    """The least and the greatest familiar value, (quantities,), of each quantity of an input.

    A quantity is a parameter, or the logarithm of the root mean square of a field's channel.
    """

    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, source: Inputs, encoded: Sequence[Tensor]) -> "Ranges":
        """The ranges of some samples, given as each input's batch in the inside form.

        Each end moves out by the spread of the few values nearest to it. That is little at the
        sharp end of a uniform distribution, and much in a long tail.
        """
        ends = []
        for part, batch in zip(source.parts, encoded, strict=True):
            slack = _ROUND_OFF if part.is_parameters else _AMPLITUDE_SLACK
            for column in _quantities(part, batch).T:
                values = column.unique()
                k = min(_MOST_EXTREMES, len(values) // 8)
                below, above = values[k] - values[0], values[-1] - values[-1 - k]
                ends.append([values[0] - below - slack, values[-1] + above + slack])
        return cls(*torch.tensor(ends).T.contiguous())

    def exceeded(self, source: Inputs, encoded: Sequence[Tensor]) -> Tensor:
        """Whether some quantity of each sample lies outside its range, (samples,)."""
        batches = zip(source.parts, encoded, strict=True)
        values = torch.cat([_quantities(part, batch.detach()) for part, batch in batches], dim=1)
        low, high = resident(self.low, values.device), resident(self.high, values.device)
        return ((values < low) | (values > high)).any(1)

    def joined(self, other: "Ranges") -> "Ranges":
        return Ranges(self.low.minimum(other.low), self.high.maximum(other.high))

    def describe(self) -> dict[str, list[float]]:
        return {"low": self.low.tolist(), "high": self.high.tolist()}

    @classmethod
    def restore(cls, record: Mapping[str, Sequence[float]]) -> "Ranges":
        return cls(*torch.tensor([record["low"], record["high"]], dtype=torch.float32))


def _quantities(part: Encoding, batch: Tensor) -> Tensor:
    if part.is_parameters:
        return batch.flatten(1)
    return part.amplitudes(batch).clamp_min(_LEAST_AMPLITUDE).log()
