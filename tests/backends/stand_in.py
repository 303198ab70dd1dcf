"""Counts what a program asks of its GPUs and, on a machine with none, stands in for two.

A stand-in's tensors lie in the host's memory with a mark, and obey CUDA's rules: mixing devices,
`.numpy()` and the host's generators are errors. A CUDA graph is recorded and replayed operation by
operation. It knows nothing of timing or of races between kernels, and does not check inside torch's
own backward.
"""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from distmono.backends import NumbaBackend, TritonBackend
from distmono.core import devices

READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
WAITS = READS | {"nonzero", "unique", "equal", "bincount", "masked_select", "__format__"}
WAITS |= {f"linalg_{name}" for name in ("cholesky", "solve", "inv", "eigh", "svd", "lstsq", "pinv")}
UNCHECKED = {"_parse_to", "_has_compatible_shallow_copy_type", "__get__", "__set__", "device"}
UNCHECKED |= {"expand_as", "view_as", "untyped_storage", "dim", "__len__", "numel", "stride"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear"}
CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
unwatched = torch._C.DisableTorchFunction


def tensors(nested):
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, tuple | list):
        return [tensor for one in nested if type(one) is not int for tensor in tensors(one)]
    return []


def storage(tensor):
    if tensor.layout == torch.sparse_coo:  # `values` refuses one that is not coalesced.
        return tensor._values().untyped_storage()
    return (tensor if tensor.layout == torch.strided else tensor.values()).untyped_storage()


def marked(result, place):
    for tensor in tensors(result):
        storage(tensor).place = place
    return result


def place_named(value):
    """The number of the GPU that an argument names; None for the host."""
    device = torch.device(value)
    return None if device.type != "cuda" else device.index or 0


def caller():
    frame = sys._getframe()
    while frame and "/distmono/" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame and frame.f_code.co_name in ("moved", "as_numpy", "_uploaded"):
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename.rpartition('/distmono/')[2]}:{frame.f_lineno}"


class Gpu(TorchFunctionMode):
    """`waits` and `uploads` are counted, and `sent` and `fetched` bytes summed, by the line."""

    def __init__(self):
        self.real, self.free, self.rounds = torch.cuda.is_available(), 2**34, False
        self.capturing = self.initialised = False
        self.has_linalg, self._loading = True, threading.Lock()
        self.reset()

    def reset(self):
        self.waits, self.uploads, self.sent, self.fetched = (Counter() for _ in range(4))
        self.launches, self.replays, self.used = Counter(), 0, set()
        self.operations = 0  # torch's calls on a GPU's tensors, views included

    def place(self, tensor):
        with unwatched():
            return tensor.device.index if self.real else getattr(storage(tensor), "place", None)

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__" and not self.real:
            attribute = getattr(function.__self__, "__name__", "")
            asked = attribute in ("device", "is_cpu", "is_cuda")
            if asked and (at := self.place(arguments[0])) is not None:
                return torch.device("cuda", at) if attribute == "device" else "cuda" in attribute
        if name in UNCHECKED:
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda", "pin_memory", "copy_"):
            return getattr(self, "_copy" if name == "copy_" else "_move")(
                function, arguments, options
            )
        if options.get("device") is not None:
            return self._make(function, arguments, options)
        given = tensors([arguments, list(options.values())])
        places = [self.place(tensor) for tensor in given]
        if (place := next((at for at in places if at is not None), None)) is None:
            return function(*arguments, **options)
        self.operations += 1
        if name in WAITS:
            self._wait(given[0].nbytes if name in READS else 0)
        if name in ("__getitem__", "__setitem__"):
            given = self._index(*arguments)
        if self.real:
            return function(*arguments, **options)
        if name in ("numpy", "__array__"):
            if not options.get("force"):
                raise TypeError("can't convert a cuda tensor to numpy")
            return function(*arguments, **options).copy()
        if name in ("grad", "backward"):
            return self._differentiate(function, arguments, options)
        if any(
            self.place(one) != place and (one.ndim or self.place(one) is not None) for one in given
        ):
            raise RuntimeError(f"{name} got tensors on two devices")
        if options.get("generator") is not None:
            raise RuntimeError(f"{name} got the host's generator for a cuda tensor")
        if name.startswith("linalg_") and "norm" not in name and not self.has_linalg:
            self._load_linalg()
        if self.rounds and uses_tf32(name):
            arguments = [as_tf32(one) for one in arguments]
        return marked(function(*arguments, **options), place)

    def _load_linalg(self):
        """As in torch, the library loads at its first call, which only one thread may make."""
        if not self._loading.acquire(blocking=False):
            raise RuntimeError("lazy wrapper should be called at most once")
        time.sleep(0.5)
        self.has_linalg = True

    def _initialising(self, answer):
        def ask():
            self.initialised = True
            return answer

        return ask

    def _wait(self, fetched=0):
        assert not self.capturing, "the host cannot wait during a capture"
        self.waits[caller()] += 1
        self.fetched[caller()] += fetched

    def _cross(self, source, there, non_blocking=False):
        """Count a copy. One from memory that is not pinned makes the host wait."""
        here, size = self.place(source), source.nbytes if source.layout == torch.strided else 0
        if here == there:
            return
        if there is None:
            return self._wait(size)
        self.used.add(there)
        self.uploads[caller()] += 1
        self.sent[caller()] += size
        if self.capturing or not (non_blocking and getattr(source, "pinned", False)):
            self._wait()

    def _move(self, function, arguments, options):
        name, source, named = function.__name__, arguments[0], [*arguments[1:], *options.values()]
        if name == "pin_memory":
            pinned = function(source) if self.real else with_its_strides(source)
            pinned.pinned = True
            return pinned
        there = {"cpu": None, "cuda": 0, "to": self.place(source)}[name]
        for value in named:
            if isinstance(value, Tensor | str | torch.device):
                there = self.place(value) if isinstance(value, Tensor) else place_named(value)
        self._cross(source, there, options.get("non_blocking"))
        if self.real:
            return function(*arguments, **options)
        if name == "to":
            local = {key: on_host(value) for key, value in options.items()}
            moved = function(*map(on_host, arguments), **local)
        else:
            moved = source
        return marked(moved if there == self.place(source) else moved.clone(), there)

    def _copy(self, function, arguments, options):
        if isinstance(arguments[1], Tensor):
            self._cross(arguments[1], self.place(arguments[0]), options.get("non_blocking"))
        return function(*arguments, **options)

    def _make(self, function, arguments, options):
        there = place_named(options["device"])
        made = function(
            *arguments, **options | ({} if self.real else {"device": on_host(options["device"])})
        )
        if function.__name__ in ("tensor", "as_tensor"):
            source = (
                arguments[0] if isinstance(arguments[0], Tensor) else torch.as_tensor(arguments[0])
            )
            self._cross(source, there)
            made = made if self.place(source) == there else made.clone()
        return made if self.real else marked(made, there)

    def _index(self, target, index, *value):
        """Count what indexing costs, and return the tensors that must share a device."""
        indices, there = [one for one in tensors([index]) if one.ndim], self.place(target)
        for one in indices:
            if there is None and self.place(one) is not None:
                raise RuntimeError("indices should be on the host or on the tensor's device")
            self._cross(one, there)
            if one.dtype == torch.bool and not (value and not tensors(value)):
                self._wait()
        if value and not indices and isinstance(value[0], Tensor):
            self._cross(value[0], there)
            return []
        return [target, *tensors(value)]

    def _differentiate(self, function, arguments, options):
        result = function(*arguments, **options)
        if function.__name__ == "grad":
            for gradient, source in zip(result, tensors(arguments[1]), strict=True):
                marked(gradient, self.place(source))
        return result

    @contextmanager
    def watching(self):
        """Watch this thread and its pools' threads."""
        submit = ThreadPoolExecutor.submit

        def watched(function):
            def run(*arguments, **options):
                with self:
                    return function(*arguments, **options)

            return run

        graph = torch.cuda.CUDAGraph if self.real else Graph
        replay = graph.replay

        def counted(graph):
            self.replays += 1
            replay(graph)

        with (
            mock.patch.object(
                ThreadPoolExecutor, "submit", lambda pool, f, *a: submit(pool, watched(f), *a)
            ),
            mock.patch.object(graph, "replay", counted),
            mock.patch.object(devices, "free_bytes", side_effect=lambda device: self.free),
            nullcontext() if self.real else self._pretending(watched),
            self,
        ):
            yield self

    @contextmanager
    def _pretending(self, watched):
        fork, backward = torch.random.fork_rng, torch.autograd.function.BackwardCFunction.apply

        @contextmanager
        def capture(graph, **options):
            self.capturing = True
            with graph:
                yield
            self.capturing = False

        def own_backward(context, *gradients):
            """Gradients lose their marks in torch, so all are the GPU's once it has had work."""
            place = 0 if self.operations else None
            return watched(backward)(context, *marked([one.clone() for one in gradients], place))

        with (
            mock.patch.multiple(
                torch.cuda,
                is_available=self._initialising(True),
                device_count=lambda: 2,
                current_device=self._initialising(0),
                is_bf16_supported=lambda **_: False,
                synchronize=lambda *_: None,
                **dict.fromkeys(["Stream", "current_stream"], lambda *_: mock.Mock()),
                **dict.fromkeys(["stream", "device"], nullcontext),
                CUDAGraph=Graph,
                graph=capture,
            ),
            mock.patch.object(devices, "has_gpus", devices.has_gpus.__wrapped__),
            mock.patch("torch.random.fork_rng", side_effect=lambda *_, **__: fork(devices=[])),
            mock.patch.object(torch.autograd.function.BackwardCFunction, "apply", own_backward),
        ):
            yield


def on_host(value):
    named = isinstance(value, str | torch.device) and torch.device(value).type == "cuda"
    return "cpu" if named else value


def with_its_strides(source):
    """A copy made as ATen's `_pin_memory` makes it, which raises if elements overlap."""
    return torch.empty_strided(source.shape, source.stride(), dtype=source.dtype).copy_(source)


def uses_tf32(name):
    if name in CONVOLUTIONS:
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


def as_tf32(value):
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    return value + (
        (value.detach().view(torch.int32) & -(1 << 13)).view(torch.float32) - value.detach()
    )


class Graph(TorchDispatchMode):
    """As in CUDA, a replay repeats operations on the same memory, and runs none of their Python.

    Here the capture runs them too, so that the first replay has nothing left to do.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.ahead = [], True

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if not function.is_view and function is not torch.ops.aten._unsafe_view.default:
            self.operations.append((function, arguments, options or {}, tensors([result])))
        return result

    def replay(self):
        with unwatched(), torch.no_grad():
            for function, arguments, options, kept in [] if self.ahead else self.operations:
                for old, new in zip(kept, tensors([function(*arguments, **options)]), strict=True):
                    old.copy_(new)
        self.ahead = False


def quick_backend(gpu):
    """Triton's backend, with numba's kernels in place of its own where no GPU would run them."""

    def launched(name, kernel):
        def launch(*arguments):
            gpu.launches[name] += 1
            if gpu.real:
                return kernel(*arguments)
            places = {
                gpu.place(one) for one in tensors([arguments, getattr(arguments[0], "parts", ())])
            }
            assert len(places) == 1, f"{name} got tensors on two devices"
            with unwatched():
                return marked(kernel(*arguments), *places)

        return launch

    backend = TritonBackend()
    fused = (backend if gpu.real else NumbaBackend).multigrid_cg
    backend.multigrid_cg = lambda like: launched("multigrid", fused(like))
    measure = (backend if gpu.real else NumbaBackend).stencil_measure
    backend.stencil_measure = launched("measure", measure)
    if not gpu.real:
        for name in ("stencil_product", "multigrid_cycle"):
            setattr(backend, name, getattr(TritonBackend.__base__, name))
    return backend
