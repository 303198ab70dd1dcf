"""What a user may say about a mixture, in a job's YAML, on the command line or in Python."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from distmono.core.settings import Strict
from distmono.mixture.recipes import Recipe, recipe
from distmono.mixture.training.steps import Stepping
from distmono.networks import Space

_Dimensions = Annotated[int, Field(ge=1, le=3)]


class MixtureSettings(Strict):
    """Settings for training a mixture, each explained in docs/mixture.md.

    Whatever is left as None is worked out from the data.
    """

    leaves: PositiveInt = 16
    valency: int = Field(4, ge=2)
    height: int | None = Field(None, ge=0)
    min_samples: PositiveInt | None = None
    overlap: float = Field(0.3, ge=0)
    centres: Literal["values", "mlp"] = "values"

    expert: str = "auto"
    options: dict[str, bool | int | float | str] = {}
    steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    weight_decay: float | None = Field(None, ge=0)
    optimiser: Literal["muon", "adamw"] | None = None
    slopes: float | None = Field(None, ge=0)
    emphasis: float | None = Field(None, ge=0, le=2)
    effort: PositiveFloat = 1
    seconds: PositiveFloat | None = None
    symmetries: list[Literal["shift", "mirror", "swap"]] | None = None
    augment: bool | None = None
    seed: int = Field(0, ge=0, lt=2**62)
    memory_mb: PositiveFloat = 256

    x: str | list[str] | None = None
    y: str | None = None
    trajectories: str | None = None
    forcing: list[str] | None = None
    parameters: list[str] = []
    picked: str | None = None
    groups: str | None = None
    x_mask: str | None = None
    y_mask: str | None = None
    x_dimensions: _Dimensions | None = None
    y_dimensions: _Dimensions | None = None
    periodic: bool | None = None
    placement: Literal["ends", "near-end", "centres"] | None = None

    @model_validator(mode="after")
    def _forcing_is_among_the_inputs(self) -> Self:
        inputs = [self.x] if isinstance(self.x, str) else self.x or []
        if self.forcing and not (self.trajectories and set(self.forcing) <= set(inputs)):
            raise ValueError("forcing lists those inputs in x that change along the trajectories")
        return self

    @property
    def stepping(self) -> Stepping | None:
        if self.trajectories is None:
            return None
        labels = [key for key in (self.groups, self.picked) if key]
        return Stepping(self.trajectories, labels, self.forcing)

    def for_both_sides(self) -> Self:
        """A copy in which what is said of a trajectory's state holds for the next state too."""
        if self.stepping is None:
            return self
        same = {"y_mask": self.x_mask or self.y_mask, "x_mask": self.x_mask or self.y_mask}
        dimensions = self.x_dimensions or self.y_dimensions
        plain = [self.stepping.next_key] if self.trajectories in self.parameters else []
        return self.model_copy(
            update=same
            | {"x_dimensions": dimensions, "y_dimensions": dimensions}
            | {"parameters": [*self.parameters, *plain]}
        )

    def recipe(self, kind: str, source: Space) -> Recipe:
        """The kind's usual recipe, with whatever these settings change."""
        usual = recipe(kind, source)
        return replace(usual, **self.model_dump(include=set(vars(usual)), exclude_none=True))
