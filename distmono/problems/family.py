"""A user's affinely parametrised family of systems: fixed sparse matrices with varying weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono import backends
from distmono.core import memory
from distmono.core.arrays import Array, as_double, as_numpy
from distmono.core.devices import CPU, resident
from distmono.core.errors import InputError
from distmono.files import tensors
from distmono.linalg import Affine, Sparse, Terms
from distmono.linalg.decomposition import entry_scales, interpolating_terms
from distmono.problems.family_files import checked_array, checked_matrix
from distmono.solvers import System, solve

MOST_TERMS = 1024

_FEWEST = 20
_SAMPLE_RTOL = 1e-10
_EXACT = 1e-11  # the most, relative to a matrix, that terms found from samples may miss of it


@dataclass(eq=False, repr=False)
class Family:
    """The systems `(w[0] matrices[0] + w[1] matrices[1] + ...) u = f`, real or complex.

    Each array may also be given as the name of a file; "plate.mat:K1" picks one matrix of several.

    Args:
        matrices: Square SciPy matrices of one size, such as one for each material.
        f: The right-hand side, (n,). With (n, k) it has k terms of its own, whose weights come
            after those of the matrices. The weight of a lone column may be left out.
        ranges: For training, the lowest and the highest value of each weight. A range that lies on
            one side of zero is sampled evenly in its logarithm.
        weights: In place of `ranges`, typical weights, (samples, terms). They may be complex, and
            may depend on each other as a frequency and its square do.
        points: For pictures, the place of each unknown in the plane, (n, 2).
    """

    matrices: Any
    f: Any
    ranges: Any = field(default=None, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    points: Any = field(default=None, kw_only=True)

    name: ClassVar[str] = "family"
    fields: ClassVar[tuple[str, ...]] = ("weights",)
    pair: ClassVar[tuple[str, str]] = ("weights", "u")

    def __post_init__(self) -> None:
        given = self.matrices
        given = [given] if isinstance(given, str) or scipy.sparse.issparse(given) else given
        if not isinstance(given, Sequence | np.ndarray) or not 0 < len(given) <= MOST_TERMS:
            raise InputError(f"a family needs a list of 1 to {MOST_TERMS} matrices")
        self.matrices = [checked_matrix(one, number) for number, one in enumerate(given)]
        if len(shapes := {one.shape for one in self.matrices}) > 1:
            raise InputError(f"the matrices of a family must have one size, not {sorted(shapes)}")
        self.terms = Terms(self.matrices)
        n, f = self.terms.size, checked_array(self.f, "f")
        if f.shape == (1, n) and n > 1:
            f = f.ravel()
        if f.ndim not in (1, 2) or len(f) != n or f.size > n * MOST_TERMS:
            raise InputError(f"f has shape {f.shape}, but the matrices need ({n},) or ({n}, k)")
        self.f, self.loads = f, torch.from_numpy(f.reshape(n, -1).T.copy())
        terms, own = len(self.terms), f.shape[1] if f.ndim > 1 else 0
        # Files hold a plain vector as one column, so such a column may go without a weight.
        self._counts = (terms, terms + 1) if own == 1 else (terms + own,)
        self._check_typical()
        if self.points is not None:
            self.points = checked_array(self.points, "points")
            if self.points.shape != (n, 2):
                raise InputError(f"points has shape {self.points.shape}, but must be ({n}, 2)")

    def __repr__(self) -> str:
        return f"Family({self.count} weights, {self.terms.size} unknowns)"

    @property
    def count(self) -> int:
        """How many weights a sample has."""
        return self._counts[0]

    def _check_typical(self) -> None:
        if self.ranges is not None and self.weights is not None:
            raise InputError("give either ranges or typical weights, not both")
        if self.weights is not None:
            self.weights = as_numpy(self.checked(checked_array(self.weights, "weights")))
            self._counts = (self.weights.shape[1],)
        if self.ranges is not None:
            self.ranges = ranges = checked_array(self.ranges, "ranges")
            if ranges.shape not in [(n, 2) for n in self._counts] or ranges.dtype.kind == "c":
                raise InputError(
                    f"ranges has shape {ranges.shape}, but must hold a real lowest and highest "
                    f"value for each of the {self.count} weights"
                )
            if (backwards := np.flatnonzero(ranges[:, 0] > ranges[:, 1])).size:
                raise InputError(f"the range of weight {backwards[0]} ends before it starts")
            self._counts = (len(ranges),)

    @classmethod
    def from_samples(cls, matrices: Sequence[Any], f: Any) -> Self:
        """Build a family by finding an affine decomposition of matrices with one sparsity pattern.

        The weights of the given matrices become the family's typical weights.
        """
        batch = Sparse.of(list(matrices), CPU, backends.for_device(CPU))
        starts, columns, values = batch.compressed()
        scales = torch.from_numpy(entry_scales(starts, as_numpy(values)))
        found, pivots = interpolating_terms(scales * values, MOST_TERMS, _EXACT / 10)
        found = found / scales * scales[pivots, None]
        if len(found) == len(values) > 1:
            raise InputError(
                f"the {len(values)} matrices are not sums of fewer terms; give more of them, or "
                "solve them as System(matrices, f)"
            )
        shape = batch.shape * 2
        terms = [scipy.sparse.csr_array((one, columns, starts), shape) for one in as_numpy(found)]
        return cls(terms, f, weights=cls(terms, f).weights_of(batch.matrices))

    def weights_of(self, matrices: Sequence[Any]) -> np.ndarray:
        """The weights that give these matrices, (samples, terms), by least squares."""
        starts, columns, table = self.terms.pattern
        places = np.repeat(np.arange(self.terms.size), np.diff(starts)), columns
        each = [checked_matrix(given, number) for number, given in enumerate(matrices)]
        stranger = "matrix {} is not a weighted sum of the family's terms"
        for number, matrix in enumerate(each):
            if matrix.shape != self.matrices[0].shape:
                raise InputError(stranger.format(number))
        if not each:
            raise InputError("there are no matrices to find the weights of")
        entries = np.array([matrix[places] for matrix in each])
        scales = entry_scales(starts, entries)
        scaled = scales[:, None] * table.toarray()
        sizes = np.linalg.norm(scaled, axis=0).clip(1e-300)
        weights = (scales * entries) @ np.linalg.pinv(scaled / sizes).T / sizes
        for number, (matrix, own) in enumerate(zip(each, entries, strict=True)):
            missed = abs(scales * own - scaled @ weights[number]).max()
            off_pattern = matrix.count_nonzero() > np.count_nonzero(own)
            if off_pattern or missed > _EXACT * abs(scales * own).max():
                raise InputError(stranger.format(number))
        return weights

    def checked(self, weights: Array) -> Tensor:
        """Validate a caller's weights, and return a copy in double precision, (samples, terms)."""
        given = as_double(weights, "weights")
        rows = (
            given.reshape(-1, 1) if self.count == 1 and given.ndim < 2 else torch.atleast_2d(given)
        )
        if rows.ndim > 2 or rows.shape[1] not in self._counts:
            own = self.count - len(self.terms)
            also = f", and then one for each of the {own} terms of f" if own else ""
            raise InputError(
                f"weights has shape {tuple(given.shape)}, but must be (samples, {self.count}): one "
                f"for each matrix{also}"
            )
        return rows.clone()

    def load_weights(self, weights: Tensor) -> Tensor:
        """Return the weights of the right-hand side's terms, `loads`, as (samples or 1, k)."""
        own = weights[:, len(self.terms) :]
        return own if own.shape[1] else weights.new_ones(1, 1)

    def system(self, weights: Array) -> System:
        """Return the systems for `weights`, (samples, terms). Their solution `u` is (n, samples).

        One row of weights may come without its axis of samples, and then so does `u`.
        """
        rows = self.checked(weights)
        kind = torch.promote_types(rows.dtype, self.loads.dtype)
        shares, loads = self.load_weights(rows).to(kind), resident(self.loads, rows.device).to(kind)
        memory.require(len(shares) * loads[0].nbytes, "the right-hand sides")
        # Term by term, since a product of matrices would round a sample by its place in the batch.
        f = shares[:, :1] * loads[0]
        for term in range(1, len(loads)):
            f.addcmul_(shares[:, term, None], loads[term])
        own = rows[:, : len(self.terms)]
        matrix = Affine(self.terms, own, backends.for_device(rows.device))
        system = System(matrix, f.T)
        system.problem = self
        single = np.ndim(weights) < 2 and len(rows) == 1
        return system.returning(isinstance(weights, Tensor), single)

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw `weights`, (count, terms), from `ranges` or from the typical weights.

        Typical weights are drawn without replacement, and repeat only when all have been used.
        """
        rng = np.random.default_rng(seed)
        if self.weights is not None:
            rows = np.resize(rng.permutation(len(self.weights)), count)
            return {"weights": torch.from_numpy(self.weights[rows])}
        if self.ranges is None:
            raise InputError("to draw its weights, a family needs ranges or typical weights")
        (low, high), share = self.ranges.T, rng.random((count, self.count))
        one_signed = np.sign(low) * np.sign(high) > 0
        growth = np.divide(high, low, out=np.ones(self.count), where=one_signed)
        drawn = np.where(one_signed, low * growth**share, low + (high - low) * share)
        return {"weights": torch.from_numpy(drawn)}

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        drawn = self.draw(count, seed)
        return drawn | {"u": torch.as_tensor(solve(self.system(**drawn), rtol=_SAMPLE_RTOL).u).T}

    def parts(self) -> tuple[Self, Self, Self]:
        """Split into training, validation and test families, whose typical weights are disjoint."""
        if self.weights is None:
            return self, self, self
        rows = np.random.default_rng(0).permutation(np.unique(self.weights, axis=0))
        if len(rows) < _FEWEST:
            raise InputError(f"training needs {_FEWEST} different typical weights, not {len(rows)}")
        held = min(1024, len(rows) // 10)
        validation, test, training = map(self.with_weights, np.split(rows, [held, 2 * held]))
        return training, validation, test

    def with_weights(self, weights: np.ndarray) -> Self:
        """Return a copy with other typical weights, sharing the terms and their cached data."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), ranges=None, weights=weights)
        return other

    def encoded(self) -> bytes:
        arrays = {name: getattr(self, name) for name in ("f", "ranges", "weights", "points")}
        for number, matrix in enumerate(self.matrices):
            arrays |= {f"{number}.{k}": getattr(matrix, k) for k in ("data", "indices", "indptr")}
        return tensors.encoded({k: torch.from_numpy(x) for k, x in arrays.items() if x is not None})

    @classmethod
    def decoded(cls, content: bytes) -> "Family":
        arrays = {name: x.numpy() for name, x in tensors.decoded(content).items()}
        shape, matrices = (len(arrays["f"]),) * 2, list[Any]()
        while f"{len(matrices)}.data" in arrays:
            own = (arrays.pop(f"{len(matrices)}.{k}") for k in ("data", "indices", "indptr"))
            matrices.append(scipy.sparse.csr_array(tuple(own), shape))
            matrices[-1].check_format(full_check=True)
        return Family(matrices, **arrays)
