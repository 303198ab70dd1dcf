"""Patience with an object store that asks its clients to slow down.

pyarrow's client repeats a refused request for only six seconds, at a fixed pace. Its other
strategies cannot be set on a client made from a URI, and would also wait for a mistyped address.
"""

import io
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
# pyarrow raises every failure as a plain OSError, whose text alone tells the cause.
_THROTTLED = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE)"
    r"|HTTP status (429|50[0234])"
    r"|Status\((UNAVAILABLE|RESOURCE_EXHAUSTED)"
)


def is_throttled(error: BaseException) -> bool:
    return isinstance(error, OSError) and _THROTTLED.search(str(error)) is not None


def patiently(request: Callable[..., Result], *arguments: Any) -> Result:
    """Make a request that may be repeated, with growing pauses for as long as it is throttled."""
    for pause in _PAUSES:
        try:
            return request(*arguments)
        except OSError as error:
            if not is_throttled(error):
                raise
        # At random, so that workers that were refused together do not return together.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
    return request(*arguments)


class PatientReader(io.RawIOBase):
    """Wraps a pyarrow file, so that each of its reads is made `patiently`."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return patiently(self._file.readinto, memoryview(buffer).cast("B"))

    def readall(self) -> bytes:
        return patiently(self._file.read)

    def close(self) -> None:
        self._file.close()
        super().close()
