"""What every export checks: its packages, the file's name and size, and the graph's answers."""

from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np
import torch

from distmono import files
from distmono.core.errors import InputError

_MOST_BYTES = 1 << 31  # Protocol buffers hold no more.


def check_target(file: str) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("exporting needs: pip install 'distmono[onnx]'")
    if not files.storage.name_of(file).lower().endswith(".onnx"):
        raise InputError(f"cannot export to {files.storage.shown(file)}; end its name in .onnx")


def check_size(size: int, what: str) -> None:
    if size >= _MOST_BYTES:
        raise InputError(f"{what} take over 2 GiB, which one ONNX file cannot hold")


def answers_of(content: bytes, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a graph in onnxruntime. Any failure there is raised as a `RuntimeError`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except Exception as error:  # Its errors have no common class.
        raise RuntimeError(str(error)) from error
