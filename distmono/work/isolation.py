"""A user's function, run in a process of its own, so that a crash or a hang costs one call.

That process imports this module, which therefore loads nothing heavier than NumPy.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from distmono.core.errors import InputError

Sample = dict[str, np.ndarray]


class Isolated:
    """Calls the function named `module:function`, whose module is installed or lies in `folder`.

    The process ends, with any program that it has started, when this is closed or collected, or
    when the caller dies.
    """

    def __init__(self, name: str, folder: str) -> None:
        self._name, self._folder = name, folder
        self._end: Any = None

    def start(self) -> None:
        """Start the process, if it is not running, or raise `InputError` if the import fails."""
        if self._end is not None:
            return
        self._pipe, far = Pipe()
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(far.fileno()), self._name],
                stdin=subprocess.PIPE,
                pass_fds=[far.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join([self._folder, *sys.path])},
                start_new_session=True,
            )
        self._end = weakref.finalize(self, _kill, self._process, self._pipe)
        if fault := self._reply(None):
            self.close()
            raise InputError(
                f"cannot import the simulator {self._name}: {fault}. Its module must lie in "
                f"{self._folder}, or be installed, on every node"
            )

    def sample(
        self, seed: Sequence[int], options: Mapping[str, Any], timeout: float | None
    ) -> Sample | str:
        """Return the arrays of `function(default_rng(seed), **options)`, or why it failed."""
        self.start()
        return self._reply(timeout, (seed, options))

    def _reply(self, timeout: float | None, question: Any = None) -> Any:
        try:
            if question:
                self._pipe.send(question)
            if self._pipe.poll(timeout):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.close()
            code = self._process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"status {code}"
            return f"its process ended ({cause})"
        self.close()
        return f"it took more than {timeout:g} s"

    def close(self) -> None:
        if self._end is not None:
            self._end()
            self._end = None


def _kill(process: subprocess.Popen[bytes], pipe: Connection) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    pipe.close()


def _answer(pipe: Connection, name: str) -> None:
    # The standard input closes when the caller dies. The function gets an empty one instead.
    threading.Thread(target=_end_with_the_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(pipe.fileno(), False)
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        return
    pipe.send(None if callable(function) else "it is not a function")
    with suppress(EOFError):
        while True:
            pipe.send(_called(function, *pipe.recv()))


def _end_with_the_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _called(
    function: Callable[..., Any], seed: Sequence[int], options: Mapping[str, Any]
) -> Sample | str:
    try:
        result = function(np.random.default_rng(seed), **options)
        if not isinstance(result, Mapping) or not result:
            return f'it returned a {type(result).__name__}, not arrays by name, as in {{"x": x}}'
        arrays = {
            str(key): np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
            for key, value in result.items()
        }
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(last.filename)}, line {last.lineno}"
        return f"{type(error).__name__}: {error} ({place})"
    for key, array in arrays.items():
        if array.dtype.kind not in "biufc":
            return f"{key} holds {array.dtype.name} values, not numbers"
        if not np.isfinite(array).all():
            return f"{key} holds NaN or infinity"
    return arrays


if __name__ == "__main__":
    _answer(Connection(int(sys.argv[1])), sys.argv[2])
