"""The `cluster` context manager, which runs the work of a user's own program on Ray."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from distmono import files, runtime
from distmono.work import remote
from distmono.work.progress import Progress, progress


@contextmanager
def cluster(
    address: str | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    *,
    storage: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Inside the block, fits, sampling and large solves run on Ray, and show their progress.

    It uses a Ray that the program has started, and leaves it running. Otherwise it joins the
    cluster at `address`, or starts a private Ray on this machine that stops with the block.

    Args:
        address: A cluster's HOST:PORT, or "auto". A Ray job needs none.
        workers: The most workers at once. By default as many as the cluster has room for.
        gpus: Each worker's share of a GPU. By default 1, if the cluster has any.
        storage: A folder or URI that every node reaches. Fits on several machines need one.
    """
    with (
        ExitStack() as display,
        runtime.connect(address, progress=_shown(display), gpus=gpus, workers=workers) as runner,
        remote.using(remote.Cluster(runner, runner.room, partial(_folder, storage))),
    ):
        yield


def _shown(display: ExitStack) -> Progress:
    """Return a `Progress` whose bars close when their stage ends.

    This leaves the terminal to the user's program between stages.
    """
    stages: dict[str, Progress] = {}

    def show(label: str, done: int, total: int) -> None:
        if label not in stages:
            stages.clear()
            display.close()
            stages[label] = display.enter_context(progress())
        stages[label](label, done, total)
        if done == total:
            stages.clear()
            display.close()

    return show


@contextmanager
def _folder(storage: str | os.PathLike[str] | None) -> Iterator[str]:
    from distmono.runtime import resources  # Importing `cluster` must not import Ray.

    parent = tempfile.gettempdir() if storage is None else files.absolute(os.fspath(storage))
    resources.check_shared(parent, "give cluster(), as its storage,")
    folder = files.join(parent, f"distmono-{uuid.uuid4().hex}")
    if storage is None:
        os.mkdir(folder, 0o700)
    try:
        yield folder
    finally:
        files.remove(folder)
