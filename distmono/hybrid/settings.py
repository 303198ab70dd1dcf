"""How a hybrid solver is trained, and the preset that holds the router paper's Tables 3 and 4."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from distmono.core.settings import Layers, SampleCount, Strict, Width
from distmono.hybrid.classical import classical

Share = Annotated[float, Field(ge=0, le=1)]


class CorrectorSettings(Strict):
    """Settings for the neural corrector and its training.

    Attributes:
        network: A kind of network, built with `options`. "auto" is "green" on a grid and
            "low-rank" without one.
        samples: Systems to fit to. `validation` more select the state that is kept.
        steps: Gradient steps in all.
        rollouts: How often the training residuals are gathered afresh, from iterations that use
            the network as it is by then. With 0 it sees only the right-hand sides.
    """

    network: str = "auto"
    options: dict[str, int | float | str] = {}
    samples: SampleCount = 256
    validation: SampleCount = 32
    steps: PositiveInt = 900
    rollouts: NonNegativeInt = 3
    batch_size: SampleCount = 32
    learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.0


class RouterSettings(Strict):
    """Settings for the LSTM router and its training.

    Attributes:
        horizon: Steps of a training roll-out.
        epochs: Each epoch rolls out all `samples` afresh, and goes over them `passes` times.
        loss: "paper" is the router paper's surrogate loss (10), and keeps the weights of least
            validation loss. "normalised" is (10) on costs made comparable between steps, and keeps
            the weights of least validation error.
        warm_up: Epochs before teacher forcing starts to decay and the window to grow.
        teacher_start: The chance that a step follows the oracle. It is multiplied by
            `teacher_decay` each epoch, down to `teacher_end`.
        window_start: The share of the horizon through which gradients flow. It is multiplied by
            `window_growth` every `window_every` epochs.
    """

    samples: SampleCount = 128
    validation: SampleCount = 32
    horizon: Annotated[int, Field(ge=1, le=100_000)] = 48
    width: Width = 32
    depth: Layers = 1
    loss: Literal["normalised", "paper"] = "normalised"
    epochs: PositiveInt = 8
    passes: PositiveInt = 20
    batch_size: SampleCount = 16
    learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 1e-3
    warm_up: NonNegativeInt = 1
    teacher_start: Share = 1.0
    teacher_decay: Share = 0.7
    teacher_end: Share = 0.0
    window_start: Annotated[float, Field(gt=0, le=1)] = 0.25
    window_growth: Annotated[float, Field(ge=1)] = 2.0
    window_every: PositiveInt = 2

    def teacher(self, epoch: int) -> float:
        """The chance of teacher forcing in an epoch, counting from 1."""
        if epoch <= self.warm_up:
            return self.teacher_start
        decayed = self.teacher_start * self.teacher_decay ** (epoch - self.warm_up)
        return max(decayed, self.teacher_end)

    def window(self, epoch: int) -> int:
        """The steps of truncated back-propagation in an epoch: the router paper's (12)."""
        share = self.window_start
        for _ in range(max(0, epoch - self.warm_up) // self.window_every):
            share = min(1, share * self.window_growth)
        return max(1, round(share * self.horizon))


_PAPER: dict[str, dict[str, Any]] = {
    "corrector": {
        "network": "deeponet",
        "options": {"rank": 64, "width": 128, "depth": 2},
        "samples": 15_000,
        "validation": 3_000,
        "steps": 100 * (15_000 // 128),
        "rollouts": 0,
        "batch_size": 128,
        "learning_rate": 1e-3,
        "weight_decay": 0.005,
    },
    "router": {
        "samples": 64,
        "validation": 32,
        "horizon": 300,
        "width": 64,
        "depth": 3,
        "loss": "paper",
        "epochs": 100,
        "passes": 1,
        "batch_size": 32,
        "learning_rate": 1e-3,
        "weight_decay": 0.005,
        "warm_up": 10,
        "teacher_start": 1.0,
        "teacher_decay": 0.95,
        "teacher_end": 0.0,
        "window_start": 0.1,
        "window_growth": 1.25,
        "window_every": 4,
    },
}


class HybridSettings(Strict):
    """Settings for a neural corrector, the classical ones beside it, and their router.

    Attributes:
        preset: "paper" makes the router paper's Tables 3 and 4 the defaults of `corrector` and
            `router`.
        classical: Names such as "jacobi", "jacobi:0.8", "gauss-seidel" and "v-cycle".
    """

    preset: Literal["default", "paper"] = "default"
    classical: Annotated[tuple[str, ...], Field(min_length=1)] = ("jacobi", "gauss-seidel")
    corrector: CorrectorSettings = CorrectorSettings()
    router: RouterSettings = RouterSettings()
    seed: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("preset") != "paper":
            return given
        parts = {part: given.get(part, {}) for part in _PAPER}
        return given | {p: _PAPER[p] | own for p, own in parts.items() if isinstance(own, dict)}

    @field_validator("classical")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            classical(name)
        return names
