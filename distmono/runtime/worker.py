"""What runs inside a task or a training worker."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayTaskError

from distmono.core.errors import InputError, StorageBusy

if TYPE_CHECKING:
    import torch


class Done(NamedTuple):
    """What a task or fit returned, or its exception if it `failed`; and who ran it, and when."""

    value: Any
    worker: str
    start: float
    end: float
    failed: bool = False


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


def task(function: Callable[[Any], Any], item: Any) -> Done:
    start = time.time()
    return Done(call(function, item), _own_name(), start, time.time())


def attempted(work: Callable[[], Any], passing: type[Exception]) -> Done:
    """Run `work`, and return its result or its exception, unless that is of the kind `passing`.

    The value is pickled, so that the actor which passes it on need not import its modules.
    """
    start, failed = time.time(), True
    try:
        value, failed = cloudpickle.dumps(work()), False
    except passing:
        raise
    except (InputError, StorageBusy) as error:
        value = cloudpickle.dumps(error)
    except Exception:
        value = cloudpickle.dumps(RuntimeError(f"a worker failed:\n{traceback.format_exc()}"))
    return Done(value, _own_name(), start, time.time(), failed)


def opened(done: Done) -> Any:
    """Return the value of an attempt, or raise its exception."""
    value = cloudpickle.loads(done.value)
    if done.failed:
        raise value
    return value


def _own_name() -> str:
    return f"{ray.util.get_node_ip_address()}, process {os.getpid()}"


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
