"""Cut a batch into blocks that fit the cache, and run them on threads."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import threadpoolctl
import torch

from distmono.solvers.system import System

Result = TypeVar("Result")

_WORTH_A_THREAD = 2**15  # unknowns; fewer take less time than the Python around them
_UNKNOWNS_ON_A_CPU = 2**18
_UNKNOWNS_ON_A_GPU = 2**23
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


def split(system: System) -> list[slice]:
    """Blocks of about one size, as many for each thread."""
    threads = torch.get_num_threads() if system.f.is_cpu else 1
    most = _UNKNOWNS_ON_A_CPU if system.f.is_cpu else _UNKNOWNS_ON_A_GPU
    unknowns = len(system) * system.matrix.size
    threads = max(1, min(threads, unknowns // _WORTH_A_THREAD))
    count = math.ceil(len(system) / (threads * math.ceil(unknowns / most / threads)))
    return [slice(start, start + count) for start in range(0, len(system), count)]


def run_all(work: Callable[[slice], Result], blocks: Sequence[slice], cpu: bool) -> list[Result]:
    """Use as many threads as torch does. Kernels, torch and SuperLU all release the interpreter."""
    threads = torch.get_num_threads()
    if not cpu or threads == 1 or len(blocks) == 1:
        return [work(block) for block in blocks]
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_callers_mode(block: slice) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work(block)

    for pause in _openmp_pauses():
        pause(_SOFT_PAUSE)
    futures = [_pool(threads, os.getpid()).submit(in_callers_mode, block) for block in blocks]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@cache
def _openmp_pauses() -> list[Any]:
    """After an operation, torch's idle threads spin for milliseconds on cores that blocks need."""
    runtimes = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    found = (getattr(runtime.dynlib, "omp_pause_resource_all", None) for runtime in runtimes)
    return [pause for pause in found if pause is not None]


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Workers whose own torch operations use one thread. A forked `process` needs new ones."""
    pool, everyone = ThreadPoolExecutor(threads, "distmono"), threading.Barrier(threads)

    def settle(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would otherwise come later and reset it.
        torch.set_num_threads(1)
        everyone.wait()

    list(pool.map(settle, range(threads)))
    torch.set_num_threads(threads)  # The workers' calls also changed the default for new threads.
    return pool
