"""What runs inside a task or a training worker."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayTaskError

from distmono.core.errors import InputError, StorageBusy

if TYPE_CHECKING:
    import torch


def use_one_thread() -> None:
    """Limit BLAS and torch to one thread: workers share cores, and retries must be bit-exact."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def device() -> "torch.device":
    """Return the GPU that Ray assigned to this process, or the CPU if it assigned none.

    With `DISTMONO_LOGICAL_GPUS=1`, GPUs count only for scheduling and the work runs on the CPU.
    This simulates a GPU cluster on machines that have none.
    """
    from distmono.core import devices

    if not ray.get_gpu_ids() or os.environ.get("DISTMONO_LOGICAL_GPUS") == "1":
        return devices.CPU
    if not (found := devices.gpus()):
        raise InputError(
            f"a worker on {ray.util.get_node_ip_address()} was given a GPU, but cannot use it: "
            f"{devices.why_no_gpu()}. Mend that node, or add --gpus 0"
        )
    return found[0]


def call(function: Callable[[Any], Any], item: Any) -> Any:
    """Return `function(item)`, run on one thread with "auto" meaning the device Ray assigned."""
    use_one_thread()
    if "torch" not in sys.modules:
        return function(item)
    from distmono.core import devices

    with devices.using(device()):
        return function(item)


@contextmanager
def plain_input_errors() -> Iterator[None]:
    """Raise another process's `InputError` or `StorageBusy` without Ray's traceback in it."""
    try:
        yield
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, InputError | StorageBusy):
            raise cause from None
        raise
