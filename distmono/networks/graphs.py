"""A training step as one CUDA graph, which spares it a launch for each of its small operations."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # steps, in which cuBLAS and autograd make what a capture may not


class Graphed:
    """Runs `step(*inputs)` on a GPU: eagerly for a few calls, then by replaying a CUDA graph.

    `step` must keep all its state in tensors that it changes in place, and read none on the host.
    The inputs keep their shapes. A result is overwritten by the next call.
    """

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self._step, self._device, self._calls = step, device, 0
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(self._device):
            if self._calls <= _WARM_UP:
                return self._on_the_side(*inputs)
            if self._calls == _WARM_UP + 1:
                self._capture(*inputs)
            for kept, new in zip(self._inputs, inputs, strict=True):
                kept.copy_(new)
            self._graph.replay()
            return self._result

    def _on_the_side(self, *inputs: Tensor) -> Tensor:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            result = self._step(*inputs)
        main.wait_stream(self._stream)
        return result

    def _capture(self, *inputs: Tensor) -> None:
        self._inputs, self._graph = [one.clone() for one in inputs], torch.cuda.CUDAGraph()
        # Other threads of the process, such as a server's, may go on using the GPU meanwhile.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._result = self._step(*self._inputs)
