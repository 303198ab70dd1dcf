"""The Triton backend for NVIDIA GPUs. Complex numbers and gradients use the torch reference."""

import os
import shutil
import sysconfig
from importlib import import_module, metadata
from typing import Any

from distmono.backends.torch import Backend

_OLDEST = (3, 6)


def why_unusable() -> str | None:
    """Return the reason why this machine cannot run Triton's kernels, or None if it can."""
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        return "Triton is not installed"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return f"Triton {version} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler, which it needs for its launchers"
    # Debian's own scheme names a folder under /usr/local, where Triton does not look.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme)["include"]
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return f"Triton finds no Python.h in {headers}; a package such as python3-dev has it"
    try:
        import_module("triton.backends.nvidia.driver").libcuda_dirs()
    except (AssertionError, OSError):  # It asserts that ldconfig or LD_LIBRARY_PATH has the file.
        return "Triton finds no libcuda.so.1; name the driver's folder in TRITON_LIBCUDA_PATH"
    return None


def _kernel(module: str, name: str) -> Any:
    """A kernel whose module, and with it Triton, is imported on first use."""
    return staticmethod(lambda *given: getattr(import_module(f"{__name__}.{module}"), name)(*given))


class TritonBackend(Backend):
    block_unknowns = 2**26
    cycle_launches = 4

    stencil_product = _kernel("products", "stencil_product")
    stencil_measure = _kernel("products", "stencil_measure")
    multigrid_cycle = _kernel("multigrid", "multigrid_cycle")
    multigrid_cg = _kernel("multigrid", "multigrid_cg")
