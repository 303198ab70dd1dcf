"""What a user may say about a mixture, in a job's YAML, on the command line or in Python."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from distmono.core.settings import Strict

_Dimensions = Annotated[int, Field(ge=1, le=3)]


class MixtureSettings(Strict):
    """Whatever is left as None is worked out from the data. docs/mixture.md explains each."""

    leaves: PositiveInt = 16
    valency: int = Field(4, ge=2)
    height: int | None = Field(None, ge=0)
    min_samples: PositiveInt | None = None
    centres: Literal["values", "mlp"] = "values"

    expert: str = "auto"
    options: dict[str, bool | int | float | str] = {}
    steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    weight_decay: float | None = Field(None, ge=0)
    seed: int = Field(0, ge=0, lt=2**62)
    memory_mb: PositiveFloat = 256

    x: str | None = None
    y: str | None = None
    x_mask: str | None = None
    y_mask: str | None = None
    x_dimensions: _Dimensions | None = None
    y_dimensions: _Dimensions | None = None
    periodic: bool | None = None
    placement: Literal["ends", "near-end", "centres"] | None = None
