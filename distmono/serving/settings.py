"""The service's settings: the `args` of a Serve configuration."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from distmono import files
from distmono.core.settings import Strict


class Limits(Strict):
    """Limits on one request, and on the requests pending in one ingress replica."""

    body_bytes: PositiveInt = 64 << 20
    json_bytes: PositiveInt = 16 << 20
    unpacked_bytes: PositiveInt = 128 << 20
    samples: PositiveInt = 4096
    axis_points: PositiveInt = 2049
    predict_values: PositiveInt = 1 << 24
    solve_values: PositiveInt = 5_000_000
    steps: PositiveInt = 2000
    seconds: PositiveFloat = 60
    pending_requests: PositiveInt = 256
    pending_bytes: PositiveInt = 512 << 20


class ServiceSettings(Strict):
    """The service's settings. Replica counts, CPUs and GPU shares are per pool and per solver."""

    model: Annotated[str, AfterValidator(files.absolute)]
    pools: PositiveInt | None = None
    replicas: PositiveInt = 1
    max_replicas: PositiveInt = 2
    cpus: float = Field(0.1, ge=0.001)
    gpus: float | None = Field(None, ge=0, le=1)
    memory_mb: PositiveFloat = 1024
    allow_anonymous: bool = False
    limits: Limits = Limits()

    @property
    def most_replicas(self) -> int:
        return max(self.replicas, self.max_replicas)
