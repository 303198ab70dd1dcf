import os
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from distmono.backends import BACKENDS

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.

_STAND_IN = runpy.run_path(str(Path(__file__).with_name("stand_in.py")))


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton's kernels run: on a GPU, or else on the CPU in its interpreter."""
    triton = pytest.importorskip("triton", "3.6")
    if not triton.knobs.runtime.interpret:
        yield torch.device("cuda", 0)
        return
    from triton.runtime import interpreter

    # The interpreter patches its language again at every call of a function within a kernel,
    # which changes nothing after the first and takes most of the time.
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_patching_once(executor, *arguments, **options):
        scope = cache(lambda: patch_language(executor.fn))
        inner = cache(lambda: patch_language(triton.language.sum.fn))
        with pytest.MonkeyPatch.context() as patch, torch._C.DisableTorchFunction():
            patch.setattr(
                interpreter, "_patch_lang", lambda fn: scope() if fn is executor.fn else inner()
            )
            return launch(executor, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.GridExecutor, "__call__", launch_patching_once)
        # It also works out whether each integer overflows, and drops the answer unless debugging.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    """The GPUs, or a stand-in for two, with counts of what is asked of them."""
    with _STAND_IN["Gpu"]().watching() as gpu:
        monkeypatch.setitem(BACKENDS, "cuda", _STAND_IN["quick_backend"](gpu))
        yield gpu
