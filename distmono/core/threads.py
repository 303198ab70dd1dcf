"""How many threads torch uses, and threads of our own beside those."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import threadpoolctl
import torch

Result = TypeVar("Result")

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Set torch's number of threads to `count` inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def together(work: Callable[[int], Result], count: int) -> list[Result]:
    """Run `work(member)` on `count` threads at once. They may wait for each other.

    So either all of them start or none does, even if the caller is interrupted.
    """
    if count == 1:
        return [work(0)]
    everyone = threading.Barrier(count)

    def run(member: int) -> Result:
        everyone.wait()
        return work(member)

    quieten_openmp()
    with ThreadPoolExecutor(count, "distmono") as pool:
        try:
            futures = [pool.submit(run, member) for member in range(count)]
        except BaseException:
            everyone.abort()
            raise
        return [future.result() for future in futures]


def quieten_openmp() -> None:
    """Put OpenMP's idle threads to sleep: they would spin on the cores that our own need."""
    for runtime in _openmp_runtimes():
        if hasattr(runtime, "kmp_set_blocktime"):
            # LLVM's would wake from a pause, but sleeps after an operation with no time to spin.
            usual = runtime.kmp_get_blocktime()
            runtime.kmp_set_blocktime(0)
            torch.ones(2**16, dtype=torch.uint8)
            runtime.kmp_set_blocktime(usual)
        elif hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_SOFT_PAUSE)


@cache
def _openmp_runtimes() -> list[Any]:
    found = threadpoolctl.ThreadpoolController().select(user_api="openmp")
    return [runtime.dynlib for runtime in found.lib_controllers]
