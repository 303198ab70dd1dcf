"""Cut a batch into blocks that fit the cache, and run them on threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from distmono.solvers.system import System

Result = TypeVar("Result")

_UNKNOWNS_ON_A_CPU = 2**17
_UNKNOWNS_ON_A_GPU = 2**23


def split(system: System) -> list[slice]:
    """The blocks. They do not depend on the number of threads, so neither does any result."""
    unknowns = _UNKNOWNS_ON_A_CPU if system.f.is_cpu else _UNKNOWNS_ON_A_GPU
    count = max(1, unknowns // system.matrix.size)
    return [slice(start, start + count) for start in range(0, len(system), count)]


def run_all(work: Callable[[slice], Result], blocks: Sequence[slice], cpu: bool) -> list[Result]:
    """Use as many threads as torch does. Kernels, torch and SuperLU all release the interpreter."""
    threads = torch.get_num_threads()
    if not cpu or threads == 1 or len(blocks) == 1:
        return [work(block) for block in blocks]
    pool = ThreadPoolExecutor(threads, initializer=_one_torch_thread)
    try:
        return list(pool.map(work, blocks))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # Workers' calls also changed the default for new threads.


def _one_torch_thread() -> None:
    torch.get_num_threads()  # A thread's first call would otherwise come later and reset the count.
    torch.set_num_threads(1)
