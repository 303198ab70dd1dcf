"""A batch of linear systems, and its conversions to and from the caller's arrays."""

import copy
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.core import devices, memory
from distmono.core.arrays import Array, as_double, as_numpy, needs_gradient
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.memory import copied, empty
from distmono.linalg import Matrix, Rows, take
from distmono.linalg.outputs import Outputs
from distmono.linalg.tracked import as_matrix, tensors_in

_RECORD_BYTES = 400  # for a sample's status, method, residual and steps, while they are gathered


class System:
    """A batch of `A u = f`.

    Args:
        matrix: A square sparse matrix or dense array, or a list of sparse matrices with one for
            each right-hand side. The entries of a torch sparse tensor get gradients.
        f: Right-hand sides of shape (n,) or (n, k), as in SciPy. `u` comes back in that shape.

    Attributes:
        matrix: The matrices. `backend` holds the kernels for their device.
        f: The right-hand sides over the unknowns, in double precision, samples first.
        problem: The problem whose `system` method made this, if one did. `grid` is its grid and
            `fields` are its coefficients and forcing there, each (samples or 1, *grid.shape).
        outputs: The linear outputs of a solution, if the problem has any.
        loads: If `f` is a weighted sum of fixed terms, those terms, (loads, unknowns). `shares`
            are their weights, (samples or 1, loads), and None once `f` has other values.
        capacity: The problem's own mass matrix for `evolve`, if it has one.
        is_uniform: Whether it lies on a grid and has one coefficient everywhere.
        has_varying_anisotropy: Whether the axes' coefficients differ by a factor that itself varies
            widely, so that no one way of coarsening a grid suits all of it.
        known_values: The parts of the solutions that were given, and so may carry gradients.
        placed: Whether its device was chosen, so that "auto" leaves it there.
    """

    matrix: Matrix
    f: Tensor
    problem: Any = None
    grid: Grid | None = None
    outputs: Outputs | None = None
    loads: Tensor | None = None
    shares: Tensor | None = None
    capacity: Any = None
    fields: Mapping[str, Tensor] = {}
    is_uniform = has_varying_anisotropy = False
    known_values: tuple[Tensor, ...] = ()
    placed = _matrix_is_tensor = False
    _numbers: Tensor | None = None
    _home: torch.device | None = None

    def __init__(self, matrix: Any, f: Array) -> None:
        given = tensors_in(matrix)
        self._matrix_is_tensor = bool(given)
        if isinstance(matrix, Matrix):
            self.backend, self.matrix = backends.for_device(matrix.device), matrix
        else:
            places = [one.device for one in (f, *given) if isinstance(one, Tensor)]
            device = next((one for one in places if one != devices.CPU), devices.CPU)
            self.backend = backends.for_device(device)
            self.matrix = as_matrix(matrix, device, self.backend)
        self._set_forcing(f)

    def __len__(self) -> int:
        return len(self.f)

    def __repr__(self) -> str:
        return f"System({len(self)} samples, {self.matrix.size} unknowns each)"

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @property
    def dtype(self) -> torch.dtype:
        return self.f.dtype

    @property
    def output_dtype(self) -> torch.dtype:
        is_complex = self.outputs is not None and self.outputs.matrix.dtype.kind == "c"
        return torch.complex128 if is_complex else self.dtype

    @property
    def unknowns(self) -> int:
        """The number of unknowns in each sample."""
        return self.matrix.size

    @property
    def is_worth_a_gpu(self) -> bool:
        """Whether "auto" takes the batch to a GPU."""
        large = len(self) * self.unknowns >= devices.WORTH_A_GPU
        matrix = vars(self).get("matrix")
        return large and not self._tensors and (matrix is None or matrix.suits_gpus)

    @property
    def returns_tensors(self) -> bool:
        return self._tensors

    @property
    def needs_gradient(self) -> bool:
        return needs_gradient(self.f, *self.matrix.parts, *self.known_values)

    def to(self, device: torch.device, home: torch.device | None = None) -> Self:
        """Return the batch on `device`.

        Its results go back to the caller on `home`, by default the device that it first came from.
        """
        if device == self.device and home is None and (self.placed or not devices.has_gpus()):
            return self
        other = copy.copy(self)
        other.placed, other._home = True, home or self._home or self.device
        if device != self.device:
            other.backend = backends.for_device(device)
            other._move(device)
        return other

    def _move(self, device: torch.device) -> None:
        self.matrix, self.f = self.matrix.to(device, self.backend), devices.moved(self.f, device)
        self.fields = {name: devices.moved(one, device) for name, one in self.fields.items()}
        self._numbers = None if self._numbers is None else self._numbers.to(device)

    @property
    def numbers(self) -> Tensor:
        """Each sample's index in the batch that it was selected from, (samples,)."""
        return (
            torch.arange(len(self), device=self.device) if self._numbers is None else self._numbers
        )

    def select(self, rows: Rows) -> Self:
        """Some of the samples."""
        part = copy.copy(self)
        part._numbers = self.numbers[rows]
        part.matrix = self.matrix.select(rows)
        shared = self.f.stride(0) == 0 and not self.f.requires_grad
        part.f = (
            self.f[:1].expand(len(part._numbers), *self.f.shape[1:]) if shared else self.f[rows]
        )
        part.fields = {name: take(field, rows) for name, field in self.fields.items()}
        return part

    def renumbered(self) -> Self:
        """Return a copy that is a batch of its own, whose `numbers` start from zero."""
        other = copy.copy(self)
        other._numbers = None
        return other

    def with_data(self, f: Array | None, boundary: Any = None, fixed: Array | None = None) -> Self:
        """Return a copy with new `f`, `boundary` or `fixed` values, and the same matrices.

        Each is given in the same form as when the system was made.
        """
        if boundary is not None or fixed is not None:
            raise InputError("a matrix has no boundary or fixed values; put them into f")
        other = copy.copy(self)
        if f is not None:
            other._numbers = None
            other._set_forcing(f)
        return other

    def with_unknowns(self, f: Tensor, matrix: Matrix | None = None) -> Self:
        """A copy with `f`, (samples, *matrix.shape), and perhaps `matrix` replaced."""
        other = copy.copy(self)
        other.f, other.matrix = f, matrix or self.matrix
        return other

    def returning(self, tensors: bool, single: bool) -> Self:
        """Return a copy whose results are tensors if `tensors`, and otherwise NumPy arrays.

        If `single`, they have no axis of samples.
        """
        other = copy.copy(self)
        other._tensors, other._single = tensors, single
        return other

    def residual(self, u: Tensor) -> Tensor:
        return self.f - self.matrix.apply(u)

    def unknowns_of(self, u: Array, name: str) -> Tensor:
        """Take an array shaped like the caller's `u` to (samples or 1, *matrix.shape)."""
        columns = as_double(u, name).to(self.matrix.device)
        if columns.ndim not in (1, 2) or len(columns) != self.matrix.size:
            n = self.matrix.size
            raise InputError(
                f"{name} has shape {tuple(columns.shape)}, but the matrix needs ({n},) or ({n}, k)"
            )
        return columns.reshape(len(columns), -1).T

    def centred(self, u: Tensor) -> Tensor:
        """Return `u` with zero mean on each floating piece.

        That picks one of a singular system's many solutions.
        """
        return self.matrix.project(u)

    def blank(self) -> tuple[Tensor, Tensor]:
        """Allocate an array for the solutions, and return it with a view of its unknowns.

        Any boundary values are already in it.
        """
        whole = empty(self.f.shape, self.f)
        return whole, whole

    def completed(self, whole: Tensor) -> Tensor:
        """Return the solutions `whole`, a filled `blank`, with the values of fixed cells put in."""
        return whole

    def unknowns_in(self, whole: Tensor) -> Tensor:
        """Extract the unknowns, (samples, *matrix.shape), from solutions shaped like a `blank`."""
        return whole

    def on_grid(self, u: Tensor) -> Tensor:
        return u

    def check_room(self, copies: int, what: str = "the solutions") -> None:
        """Raise `OutOfMemory` unless the host has room for `copies` arrays of all the solutions.

        Nothing is checked if results stay on a GPU, which refuses at once.
        """
        if (self._home or self.device).type == "cpu":
            points = self.unknowns if self.grid is None else math.prod(self.grid.shape)
            size = len(self) * (copies * points * self._value_bytes + _RECORD_BYTES)
            memory.require(size, f"{what} of {len(self):,} systems of {points:,} values")

    @property
    def _value_bytes(self) -> int:
        return self.dtype.itemsize

    def check_steady(self) -> None:
        """Raise `InputError` if the steady problem is ill-posed, so that only `evolve` applies."""

    def fluxes(self, whole: Tensor, steady: Tensor | None) -> dict[str, Tensor]:
        """Return the outflow of the solutions `whole` through each side, (samples,) by name.

        `steady` marks the samples that have converged, and is None if `u` changes with time.
        """
        raise InputError("fluxes need a problem on a grid")

    def weighted(self, density: Any, name: str) -> Tensor:
        """Convert a density to a diagonal (lumped) mass matrix, (samples or 1, *matrix.shape).

        The density is a number, or an array shaped like `u`.
        """
        values = as_double(density, name).to(self.matrix.device)
        return self.unknowns_of(values if values.ndim else values.expand(self.matrix.size), name)

    def broadcast(self, given: Mapping[str, Any], *batches: Tensor) -> Self:
        """Return a copy whose sample count, dtype and form of results allow for further inputs.

        `given` holds those inputs by name, as the caller gave them. `batches` are the same inputs
        in the same order, each converted to (samples or 1, *matrix.shape).
        """
        other = copy.copy(self)
        count = sample_count(dict(zip(given, batches, strict=True)) | {"f": self.f})
        dtype = reduce(torch.promote_types, [batch.dtype for batch in batches], self.f.dtype)
        other.f, other._numbers = self.f.to(dtype).expand(count, *self.f.shape[1:]), None
        other._tensors |= any(isinstance(value, Tensor) for value in given.values())
        axes = len(self.matrix.shape)
        other._single &= all(np.ndim(value) <= axes for value in given.values())
        return other

    def present(self, whole: Tensor) -> Array:
        """Convert solutions from samples first to the caller's shape and kind of array."""
        if self._single and whole.ndim == 2:
            return self.like_input(whole)[0]
        return self.like_input((whole[0] if self._single else whole).movedim(-1, 0))

    def like_input(self, values: Tensor) -> Array:
        """Convert `values` to the caller's kind of array: NumPy's, or a tensor on its device."""
        return values.to(self._home or values.device) if self._tensors else as_numpy(values)

    def _set_forcing(self, f: Array) -> None:
        self._tensors = isinstance(f, Tensor) or self._matrix_is_tensor
        if self._is_one_plain_load(f):
            self.f, self._single = torch.from_numpy(np.array(f, ndmin=2)), True
            return
        if isinstance(f, np.ndarray) or (isinstance(f, Tensor) and f.is_cpu):
            # A view of a file, or a broadcast one, may be far larger than the memory that it takes.
            memory.require(8 * math.prod(f.shape), "a copy of the right-hand sides")
        self.f = self._for_every_matrix(copied(self.unknowns_of(f, "f")))
        self._single = len(self) == 1 and np.ndim(f) == 1

    def _is_one_plain_load(self, f: Array) -> bool:
        """Whether `f` needs no conversion, whose steps would take longer than a small solve."""
        matrix = self.matrix
        if type(f) is not np.ndarray or f.ndim != 1 or f.shape != matrix.shape:
            return False
        is_alike = f.dtype == (complex if matrix.dtype.is_complex else float)
        is_alone = matrix.samples == 1 and matrix.device == devices.CPU
        return is_alike and is_alone and bool(np.isfinite(f).all())

    def _for_every_matrix(self, f: Tensor) -> Tensor:
        samples = self.matrix.samples
        if samples > 1 and len(f) not in (1, samples):
            raise InputError(f"f has {len(f)} samples, but there are {samples} matrices")
        f = f.to(torch.promote_types(f.dtype, self.matrix.dtype))
        return f.expand(max(len(f), samples), *f.shape[1:])


def sample_count(fields: Mapping[str, Tensor]) -> int:
    """Return the batch size of `fields`, each of which has that many samples or a shared one."""
    counts = {name: len(field) for name, field in fields.items() if len(field) > 1}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the numbers of samples differ: {found}")
    return max(counts.values(), default=1)
