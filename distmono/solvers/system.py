"""A batch of linear systems, and its conversions to and from the caller's arrays."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distmono import backends
from distmono.core.arrays import Array, as_double, as_numpy, per_sample
from distmono.core.errors import InputError
from distmono.core.grid import Grid
from distmono.core.memory import empty
from distmono.linalg import Matrix, Rows, Sparse, Stencil, take
from distmono.linalg.stencil import weighted


class System:
    """A batch of `A u = f`.

    Args:
        matrix: A square SciPy sparse matrix or dense array, or a list of sparse matrices with one
            for each right-hand side.
        f: Right-hand sides of shape (n,) or (n, k), as in SciPy. `u` comes back in that shape.

    Attributes:
        matrix: The matrices. `backend` holds the kernels for their device.
        f: The right-hand sides over the unknowns, in double precision, samples first.
        problem: The problem whose `system` method made this, if one did. `grid` is its grid and
            `fields` are its coefficients and forcing there, each (samples or 1, *grid.shape).
    """

    matrix: Matrix
    f: Tensor
    problem: Any = None
    grid: Grid | None = None
    fields: Mapping[str, Tensor] = {}
    _numbers: Tensor | None = None

    def __init__(self, matrix: Any, f: Array) -> None:
        device = f.device if isinstance(f, Tensor) else torch.device("cpu")
        own = isinstance(matrix, Matrix)
        self.backend = backends.for_device(matrix.device if own else device)
        self.matrix = matrix if own else Sparse.of(matrix, device, self.backend)
        self._set_forcing(f)

    def __len__(self) -> int:
        return len(self.f)

    def __repr__(self) -> str:
        return f"System({len(self)} samples, {self.matrix.size} unknowns each)"

    @property
    def numbers(self) -> Tensor:
        """Each sample's place in the batch that it was selected from."""
        return (
            torch.arange(len(self), device=self.f.device)
            if self._numbers is None
            else self._numbers
        )

    def select(self, rows: Rows) -> Self:
        """Some of the samples."""
        part = copy.copy(self)
        part._numbers = self.numbers[rows]
        part.matrix, part.f = self.matrix.select(rows), self.f[rows]
        part.fields = {name: take(field, rows) for name, field in self.fields.items()}
        return part

    def with_forcing(self, f: Array) -> Self:
        """The same matrices with other right-hand sides, given as the first ones were."""
        other = copy.copy(self)
        other._numbers = None
        other._set_forcing(f)
        return other

    def with_unknowns(self, f: Tensor, matrix: Matrix | None = None) -> Self:
        """A copy with `f`, (samples, *matrix.shape), and perhaps `matrix` replaced."""
        other = copy.copy(self)
        other.f, other.matrix = f, matrix or self.matrix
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
        """Of the solutions of a singular system, the one whose mean is zero."""
        return self.matrix.project(u)

    def blank(self) -> tuple[Tensor, Tensor]:
        """An array for the solutions, with boundary values filled in, and a view of its unknowns."""
        whole = self.f.new_empty(self.f.shape)
        return whole, whole

    def present(self, whole: Tensor) -> Array:
        """Take a filled `blank` to the shape and the kind of array that the caller gave."""
        return self.like_input(whole[0] if self._single else whole.T)

    def like_input(self, values: Tensor) -> Array:
        return values if self._tensors else as_numpy(values)

    def _set_forcing(self, f: Array) -> None:
        self.f = self._for_every_matrix(self.unknowns_of(f, "f"))
        self._tensors = isinstance(f, Tensor)
        self._single = len(self) == 1 and np.ndim(f) == 1

    def _for_every_matrix(self, f: Tensor) -> Tensor:
        samples = self.matrix.samples
        if samples > 1 and len(f) not in (1, samples):
            raise InputError(f"f has {len(f)} samples, but there are {samples} matrices")
        # A copy, since callers refill their arrays for the next batch.
        dtype = torch.promote_types(f.dtype, self.matrix.dtype)
        f = empty(f.shape, f.new_empty(0, dtype=dtype)).copy_(f)
        return f.expand(max(len(f), samples), *f.shape[1:])


class GridSystem(System):
    """A problem's systems on its grid. `Problem.system` makes them.

    Args:
        load: What boundary data adds to the right-hand sides.
        frame: Dirichlet values on the whole grid.
        tensors: Whether the caller gave tensors.
        single: Whether the caller gave no axis of samples, other than perhaps on `f`.
    """

    matrix: Stencil
    grid: Grid

    def __init__(
        self,
        problem: Any,
        matrix: Stencil,
        fields: Mapping[str, Tensor],
        f: Array,
        load: Tensor | None,
        frame: Tensor | None,
        tensors: bool,
        single: bool,
    ) -> None:
        self.problem, self.grid, self.matrix, self.fields = problem, problem.grid, matrix, fields
        self.backend, self._load, self._frame = backends.for_device(matrix.device), load, frame
        self._other_tensors, self._others_single = tensors, single
        self._set_forcing(f)

    def select(self, rows: Rows) -> Self:
        part = super().select(rows)
        part._load, part._frame = (
            None if data is None else take(data, rows) for data in (self._load, self._frame)
        )
        return part

    def unknowns_of(self, u: Array, name: str) -> Tensor:
        return as_field(u, name, self.grid.shape, self.matrix.device)[:, *self.grid.unknowns]

    def on_grid(self, u: Tensor) -> Tensor:
        """Put unknowns on the whole grid, with zeros on the Dirichlet sides."""
        if u.shape[1:] == self.grid.shape:
            return u
        whole = u.new_zeros(len(u), *self.grid.shape)
        whole[:, *self.grid.unknowns] = u
        return whole

    def centred(self, u: Tensor) -> Tensor:
        if self.matrix.has_constant_nullspace is None:
            return u
        weights = self.grid.weights().to(u.device)
        mean = (u * weights).flatten(1).sum(1) / weights.sum()
        return u - per_sample(self.matrix.has_constant_nullspace * mean, u)

    def blank(self) -> tuple[Tensor, Tensor]:
        whole = empty((len(self), *self.grid.shape), self.f)
        for axis, kept in enumerate(self.grid.unknowns):
            for known in (slice(kept.start), slice(kept.stop, None)):
                side = (*[slice(None)] * (axis + 1), known)
                whole[side] = 0 if self._frame is None else self._frame[side]
        return whole, whole[:, *self.grid.unknowns]

    def present(self, whole: Tensor) -> Array:
        return self.like_input(whole[0] if self._single else whole)

    def _set_forcing(self, f: Array) -> None:
        field = as_field(f, "f", self.grid.shape, self.matrix.device)
        self.fields = {**self.fields, "f": field}
        inner = weighted(self.grid, field[:, *self.grid.unknowns])
        if self._load is not None:
            sample_count({"f": inner, "the boundary data": self._load})
            inner = inner + self._load
        self.f = self._for_every_matrix(inner)
        self._tensors = self._other_tensors or isinstance(f, Tensor)
        self._single = self._others_single and not has_samples(f, self.grid.shape)


def as_field(value: Any, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Take a number, one field of `shape`, or a batch of either to (samples or 1, *shape)."""
    field = as_double(value, name).to(device)
    if field.ndim == 0 or field.shape == shape:
        return field.expand(1, *shape)
    if field.shape[1:] in (shape, (1,) * len(shape)):
        return field.expand(len(field), *shape)
    sizes = "".join(f", {n}" for n in shape)
    raise InputError(
        f"{name} has shape {tuple(field.shape)}, but must be a number, {shape} or (samples{sizes})"
    )


def has_samples(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether a value that `as_field` accepts comes with an axis of samples."""
    return np.ndim(value) > len(shape)


def sample_count(fields: Mapping[str, Tensor]) -> int:
    """The size of a batch whose fields each have that many samples, or one to share."""
    counts = {name: len(field) for name, field in fields.items() if len(field) > 1}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the numbers of samples differ: {found}")
    return max(counts.values(), default=1)
