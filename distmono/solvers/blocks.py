"""Cut a batch into blocks that fit a core's cache or a GPU's memory, and run them."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from distmono.core import devices
from distmono.core.memory import OutOfMemory
from distmono.core.threads import quieten_openmp
from distmono.solvers.system import System

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_WORTH_A_THREAD = 2**15  # unknowns; fewer take less time than the Python around them
_FOR_A_LEAF = 2**19  # unknowns


def split(system: System, samples: int, together: int = 1, vectors: int = 32) -> list[slice]:
    """Split `samples` systems into blocks of about equal size, equally many for each thread.

    A method that works on several samples `together` has far more data for each, and so gets the
    smallest blocks that outweigh Python's overhead. On a GPU a block takes at most half of the free
    memory, given that its method keeps `vectors` vectors for each sample.
    """
    threads = torch.get_num_threads() if system.f.is_cpu else 1
    most = system.backend.block_unknowns
    if system.f.is_cuda:
        room = devices.free_bytes(system.device) // (2 * vectors * system.f.element_size())
        most = max(1, min(most, room))
    unknowns = samples * system.matrix.size
    threads = max(1, min(threads, unknowns // _WORTH_A_THREAD))
    count = math.ceil(samples / (threads * math.ceil(unknowns / most / threads)))
    if together > 1:
        count = together * max(1, _WORTH_A_THREAD // (together * system.matrix.size))
    return [slice(at, min(at + count, samples)) for at in range(0, samples, count)]


def split_evenly(samples: int, unknowns: int) -> list[slice]:
    """Split one leaf's samples into blocks that do not depend on the number of threads.

    The samples of a block share one read of the leaf's basis.
    """
    most = max(32, _FOR_A_LEAF // unknowns)
    count = 8 * math.ceil(samples / math.ceil(samples / most) / 8)
    return [slice(at, min(at + count, samples)) for at in range(0, samples, count)]


def halving(work: Callable[[slice], Result], rows: slice) -> list[Result]:
    """Return `[work(rows)]`, bisecting `rows` recursively while the GPU runs out of memory."""
    try:
        return [work(rows)]
    except torch.OutOfMemoryError:
        pass  # Its traceback holds the block's tensors, so nothing is tried again in here.
    if rows.stop - rows.start == 1:
        raise OutOfMemory('one system needs more memory than the GPU has free; use device="cpu"')
    middle = (rows.start + rows.stop) // 2
    return halving(work, slice(rows.start, middle)) + halving(work, slice(middle, rows.stop))


def run_all(work: Callable[[Piece], Result], blocks: Sequence[Piece], pooled: bool) -> list[Result]:
    """Run `work` on every block, on as many threads as torch uses, and return the results.

    The kernels, torch and SuperLU all release the GIL. A single block runs in the calling thread,
    where its torch operations may use every thread, unless `pooled` is set.
    """
    threads = torch.get_num_threads()
    if threads == 1 or (len(blocks) == 1 and not pooled):
        return [work(block) for block in blocks]
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_callers_mode(block: Piece) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work(block)

    quieten_openmp()
    futures = [_pool(threads, os.getpid()).submit(in_callers_mode, block) for block in blocks]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return a thread pool whose workers each run torch on one thread.

    `process` is part of the cache's key, since a forked process needs a new pool.
    """
    pool, everyone = ThreadPoolExecutor(threads, "distmono"), threading.Barrier(threads)

    def settle(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would otherwise come later and reset it.
        torch.set_num_threads(1)
        everyone.wait()

    list(pool.map(settle, range(threads)))
    torch.set_num_threads(threads)  # The workers' calls also changed the default for new threads.
    return pool
