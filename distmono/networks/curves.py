"""Training curves, for TensorBoard."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from distmono import files

_record: ContextVar[Callable[[int, dict[str, float]], None] | None] = ContextVar(
    "record", default=None
)


def note(step: int, **losses: float) -> None:
    """Add a point to the curves that are being recorded, if any are."""
    if record := _record.get():
        record(step, losses)


@contextmanager
def recorded(folder: str) -> Iterator[None]:
    """Record what the block notes: live in a local folder, and when it ends at a URI."""
    from tensorboardX import SummaryWriter

    start = last = 0

    def record(step: int, losses: dict[str, float]) -> None:
        nonlocal start, last
        start += last if step <= last else 0  # One network may be fitted in several rounds.
        last = step
        for name, loss in losses.items():
            writer.add_scalar(f"loss/{name}", loss, start + step)
        writer.flush()

    with ExitStack() as stack:
        local = (
            folder if files.is_local(folder) else stack.enter_context(tempfile.TemporaryDirectory())
        )
        with SummaryWriter(local, flush_secs=5) as writer:
            stack.callback(_record.reset, _record.set(record))
            yield
        if local != folder:
            files.copy(local, folder)
