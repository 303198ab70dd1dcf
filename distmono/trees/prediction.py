"""What a tree and its leaves answer at once."""

from typing import Any, NamedTuple


class _Answer(NamedTuple):
    y: Any
    leaf: Any
    unfamiliar: Any


class Prediction(_Answer):
    """For each input: the answer, the leaf that gave it, and whether it is unfamiliar there.

    It unpacks to those three. `error` is a bound on each answer's relative L2 error that holds for
    nine inputs in ten, or None if the model has no bounds. It is infinite for an unfamiliar input,
    and for an answer that is not finite.
    """

    error: Any

    def __new__(cls, y: Any, leaf: Any, unfamiliar: Any, error: Any = None) -> "Prediction":
        self = super().__new__(cls, y, leaf, unfamiliar)
        self.error = error
        return self

    def arrays(self) -> dict[str, Any]:
        """The prediction's arrays by name, as files and the server's replies hold them."""
        return self._asdict() | ({} if self.error is None else {"error": self.error})


# A named tuple's own methods, such as `_replace`, make copies without calling `__new__`.
Prediction.error = None
