"""A user's affinely parametrised family of systems: fixed sparse matrices with varying weights."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono import backends
from distmono.core.arrays import Array, as_numpy
from distmono.core.devices import CPU
from distmono.core.errors import InputError
from distmono.files import tensors
from distmono.linalg import Sparse, Terms
from distmono.linalg.decomposition import entry_scales, interpolating_terms
from distmono.linalg.outputs import Outputs
from distmono.problems.family_files import (
    checked_array,
    checked_matrix,
    checked_outputs,
    checked_terms,
)
from distmono.problems.family_system import FamilySystem
from distmono.problems.parameters import Parameters
from distmono.problems.weighting import AsGiven, ByFormulas, Weighting
from distmono.solvers import System, solve
from distmono.solvers.stepping.capacity import mass_matrix
from distmono.work.fingerprints import fingerprint

MOST_TERMS = 1024

_CSR = ("data", "indices", "indptr")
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
        outputs: k linear outputs of a solution, as an array or a sparse matrix, (k, n).
        parameters: In place of `ranges`, named parameters with their ranges, as in
            `{"E": (1, 10), "omega": (5, 15)}`.
        formulas: With `parameters`, each weight in terms of them, as in `["E", 1, "-omega**2"]`.
            Without it, the parameters are the weights.
        capacity: For `evolve`, the matrix M of `M du/dt + A u = f`, or its diagonal.
    """

    matrices: Any
    f: Any
    ranges: Any = field(default=None, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    points: Any = field(default=None, kw_only=True)
    outputs: Any = field(default=None, kw_only=True)
    parameters: Any = field(default=None, kw_only=True)
    formulas: Any = field(default=None, kw_only=True)
    capacity: Any = field(default=None, kw_only=True)

    name: ClassVar[str] = "family"

    def __post_init__(self) -> None:
        given = self.matrices
        given = [given] if isinstance(given, str) or scipy.sparse.issparse(given) else given
        if not isinstance(given, Sequence | np.ndarray) or not 0 < len(given) <= MOST_TERMS:
            raise InputError(f"a family needs a list of 1 to {MOST_TERMS} matrices")
        if isinstance(self.capacity, str | os.PathLike):  # Abaqus's files must be read together.
            (*self.matrices, self.capacity), f = checked_terms([*given, self.capacity], self.f)
        else:
            self.matrices, f = checked_terms(list(given), self.f)
        if len(shapes := {one.shape for one in self.matrices}) > 1:
            raise InputError(f"the matrices of a family must have one size, not {sorted(shapes)}")
        self.terms = Terms(self.matrices)
        n = self.terms.size
        if f.shape == (1, n) and n > 1:
            f = f.ravel()
        if f.ndim not in (1, 2) or len(f) != n or f.size > n * MOST_TERMS:
            raise InputError(f"f has shape {f.shape}, but the matrices need ({n},) or ({n}, k)")
        self.f, self.loads = f, torch.from_numpy(f.reshape(n, -1).T.copy())
        terms, own = len(self.terms), f.shape[1] if f.ndim > 1 else 0
        # Files hold a plain vector as one column, so such a column may go without a weight.
        self._as_given = AsGiven((terms, terms + 1) if own == 1 else (terms + own,), terms)
        self.weighting: Weighting = self._checked_weighting()
        if self.points is not None:
            self.points = checked_array(self.points, "points")
            if self.points.shape != (n, 2):
                raise InputError(f"points has shape {self.points.shape}, but must be ({n}, 2)")
        if self.outputs is not None:
            self.outputs = checked_outputs(self.outputs, n)
        if self.capacity is not None:
            self.capacity = mass_matrix(self.capacity, n)
        self.observer = None if self.outputs is None else Outputs(self.outputs)

    def __repr__(self) -> str:
        return f"Family({self.count} weights, {self.terms.size} unknowns)"

    @property
    def count(self) -> int:
        """How many weights a sample has."""
        return self._as_given.counts[0]

    @property
    def fields(self) -> tuple[str, ...]:
        return self.weighting.names

    @property
    def pair(self) -> tuple[str | list[str], str]:
        """The arrays of `sample` that a job's mixture takes for its inputs and its output."""
        return ("weights" if self.parameters is None else list(self.fields)), "u"

    @cached_property
    def digest(self) -> str:
        """Identifies the terms, the loads and the outputs, which is all that a model projects."""
        outputs = None if self.outputs is None else [getattr(self.outputs, k) for k in _CSR]
        return fingerprint(self.terms.digest, self.loads, outputs)

    @cached_property
    def digest_in_time(self) -> str:
        """Identifies the capacity too."""
        mass = None if self.capacity is None else [getattr(self.capacity, k) for k in _CSR]
        return fingerprint(self.digest, mass)

    def _checked_weighting(self) -> Weighting:
        given = [k for k in ("ranges", "weights", "parameters") if getattr(self, k) is not None]
        if len(given) > 1:
            raise InputError(f"give either {given[0]} or {given[1]}, not both")
        if self.parameters is not None:
            return self._checked_formulas()
        if self.formulas is not None:
            raise InputError("formulas need parameters, with the range of each")
        if self.weights is not None:
            self.weights = as_numpy(self.checked(checked_array(self.weights, "weights")))
            counts = (self.weights.shape[1],)
            self._as_given = replace(self._as_given, counts=counts, typical=self.weights)
        if self.ranges is not None:
            self.ranges = ranges = checked_array(self.ranges, "ranges")
            shapes = [(count, 2) for count in self._as_given.counts]
            if ranges.shape not in shapes or ranges.dtype.kind == "c":
                raise InputError(
                    f"ranges has shape {ranges.shape}, but must hold a real lowest and highest "
                    f"value for each of the {self.count} weights"
                )
            if (backwards := np.flatnonzero(ranges[:, 0] > ranges[:, 1])).size:
                raise InputError(f"the range of weight {backwards[0]} ends before it starts")
            self._as_given = replace(self._as_given, counts=(len(ranges),), ranges=ranges)
        return self._as_given

    def _checked_formulas(self) -> ByFormulas:
        parameters = Parameters(self.parameters)
        if taken := sorted({"weights", "parameters"} & set(parameters.names)):
            raise InputError(f"a parameter cannot be called {taken[0]}")
        found = ByFormulas(parameters, parameters.names if self.formulas is None else self.formulas)
        if len(found) not in self._as_given.counts:
            loads = self.count - len(self.terms)
            raise InputError(
                f"the family needs {self.count} formulas, not {len(found)}: one for each of its "
                f"{len(self.terms)} matrices" + (f" and {loads} terms of f" if loads else "")
            )
        self._as_given = replace(self._as_given, counts=(len(found),))
        self.parameters, self.formulas = parameters.options(), list(found.texts)
        return found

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
        return self._as_given.table(weights)

    def weights_for(self, given: Any) -> Tensor:
        """The weights for a model's inputs: parameters by name, or else an array or `weights`.

        An array holds parameters if it has a column for each, and weights otherwise.
        """
        weighting = self.weighting
        if isinstance(given, Mapping) and set(given) == {"weights"}:
            weighting = self._as_given
        elif self.parameters is not None and not _has_names(given):
            names, columns = weighting.names, np.shape(given)[-1:]
            if columns == (self.count,) and self.formulas != list(names):
                if len(names) == self.count:
                    raise InputError(
                        f"{self.count} columns could be weights or parameters; give a mapping "
                        f"with {', '.join(names)}, or with weights"
                    )
                weighting = self._as_given if len(names) > 1 or np.ndim(given) > 1 else weighting
        return weighting.weights(weighting.table(given))

    def load_weights(self, weights: Tensor) -> Tensor:
        """Return the weights of the right-hand side's terms, `loads`, as (samples or 1, k)."""
        own = weights[:, len(self.terms) :]
        return own if own.shape[1] else weights.new_ones(1, 1)

    def system(self, weights: Any = None, *, parameters: Any = None, **named: Any) -> System:
        """Return the systems for `weights`, (samples, terms), or for `parameters` by name.

        Their solution `u` is (n, samples). One sample may come without its axis of samples, and
        then so does `u`. The parameters may also be keywords, as `draw` gives them.
        """
        if (weights is not None) + (parameters is not None) + bool(named) != 1:
            raise InputError("give a family's system either its weights or its parameters")
        given = named or (weights if parameters is None else parameters)
        weighting: Weighting = self._as_given
        if weights is None or _has_names(weights):
            if self.parameters is None:
                raise InputError("this family has no named parameters; give it weights")
            weighting = self.weighting
        rows = weighting.weights(weighting.table(given))
        arrays = given.values() if isinstance(given, Mapping) else [given]
        tensors = any(isinstance(one, Tensor) for one in arrays)
        return FamilySystem(self, rows).returning(tensors, weighting.is_single(given))

    def draw(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw each of the named parameters, (count,), or else `weights`, (count, terms)."""
        return self.weighting.named(self.weighting.draw(count, seed))

    def sample(self, count: int, seed: int) -> dict[str, Tensor]:
        """Draw inputs, and add their solutions `u`, (count, n), and any `outputs`."""
        drawn = self.draw(count, seed)
        if taken := sorted({"u", "outputs"} & set(drawn)):
            raise InputError(f"a sample's answer is called {taken[0]}, so rename that parameter")
        solution = solve(self.system(**drawn), rtol=_SAMPLE_RTOL)
        outputs = {} if solution.outputs is None else {"outputs": torch.as_tensor(solution.outputs)}
        return drawn | {"u": torch.as_tensor(solution.u).T} | outputs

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
        own = replace(self._as_given, ranges=None, typical=weights)
        vars(other).update(vars(self), ranges=None, weights=weights, weighting=own, _as_given=own)
        return other

    def encoded(self) -> bytes:
        arrays = {name: getattr(self, name) for name in ("f", "ranges", "weights", "points")}
        if self.parameters is not None:
            text = json.dumps({"parameters": self.parameters, "formulas": self.formulas})
            arrays["named"] = np.frombuffer(text.encode(), np.uint8).copy()
        others = {"outputs": self.outputs, "capacity": self.capacity}
        for name, matrix in [*enumerate(self.matrices), *others.items()]:
            if matrix is not None:
                arrays |= {f"{name}.{k}": getattr(matrix, k) for k in _CSR}
        return tensors.encoded({k: torch.from_numpy(x) for k, x in arrays.items() if x is not None})

    @classmethod
    def decoded(cls, content: bytes) -> "Family":
        arrays = {name: x.numpy() for name, x in tensors.decoded(content).items()}

        def sparse(name: object) -> scipy.sparse.csr_array:
            data, indices, indptr = (arrays.pop(f"{name}.{k}") for k in _CSR)
            shape = len(indptr) - 1, len(arrays["f"])
            matrix = scipy.sparse.csr_array((data, indices, indptr), shape)
            matrix.check_format(full_check=True)
            return matrix

        matrices = list[Any]()
        while f"{len(matrices)}.data" in arrays:
            matrices.append(sparse(len(matrices)))
        others = {
            name: sparse(name) for name in ("outputs", "capacity") if f"{name}.data" in arrays
        }
        named = json.loads(arrays.pop("named").tobytes()) if "named" in arrays else {}
        return Family(matrices, **arrays, **others, **named)


def _has_names(given: Any) -> bool:
    """Whether this is a mapping, a DataFrame or a structured array."""
    return (
        hasattr(given, "keys") or getattr(getattr(given, "dtype", None), "names", None) is not None
    )
