"""What runs inside a task or a training worker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayTaskError

from distmono.core.errors import InputError

if TYPE_CHECKING:
    import torch


def use_one_thread() -> None:
    """Limit BLAS and torch to one thread: workers share cores, and retries must be bit-exact."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def device() -> "torch.device":
    """The GPU that Ray assigned to this process, or else the CPU."""
    import torch

    return torch.device("cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu")


def call(function: Callable[[Any], Any], item: Any) -> Any:
    use_one_thread()
    return function(item)


@contextmanager
def plain_input_errors() -> Iterator[None]:
    """Raise another process's `InputError` as it was raised, without Ray's traceback in it."""
    try:
        yield
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, InputError):
            raise cause from None
        raise
