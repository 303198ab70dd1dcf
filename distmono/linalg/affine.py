"""Affine families of matrices: weighted sums of a few fixed terms, applied without assembly."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distmono.core import devices
from distmono.core.arrays import as_numpy, needs_gradient
from distmono.linalg.balance import UNEVEN, Balance, balanced, mixes_units
from distmono.linalg.matrix import (
    ALL,
    ROUND_OFF,
    Compressed,
    Matrix,
    Products,
    Rows,
    take,
)
from distmono.linalg.nullspace import ANCHORED, Nullspace
from distmono.linalg.sparse import Sparse

_CPU = torch.device("cpu")
_NULLSPACES_KEPT = 64


class Segments(NamedTuple):
    """The terms' rows, interleaved, so that one pass over a vector multiplies it by their sum.

    A segment is one row of one part, and a part is the real or the imaginary part of a term. Row i
    has the segments `firsts[i]` to `firsts[i + 1]`, and segment s the entries `starts[s]` to
    `starts[s + 1]`. `sums` adds up each segment's values, and `magnitudes` their absolute values.
    """

    firsts: np.ndarray
    parts: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    sums: np.ndarray
    magnitudes: np.ndarray


class AffineProducts(Products, Protocol):
    """The kernels of a backend that `Affine` uses. `backends.torch.affine` describes each."""

    def affine_product(self, terms: "Terms", weights: Tensor, u: Tensor, /) -> Tensor: ...
    def affine_measure(
        self, terms: "Terms", weights: Tensor, f: Tensor, u: Tensor | None, /
    ) -> Tensor | None: ...


class Terms:
    """The fixed terms of an affine family: square matrices of one size, in canonical CSR form.

    Attributes:
        cache: What other modules derive from the terms or upload to a device, so that they do so
            only once.
    """

    def __init__(self, matrices: Sequence[scipy.sparse.csr_array]) -> None:
        self.matrices, self.size = list(matrices), matrices[0].shape[0]
        self.is_complex = any(matrix.dtype.kind == "c" for matrix in matrices)
        self.cache: dict[Any, Any] = {}
        self._facts: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.matrices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Terms, (self.matrices,)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for matrix in self.matrices:
            for array in (matrix.indptr, matrix.indices, matrix.data):
                digest.update(array.tobytes())
        return digest.hexdigest()

    @cached_property
    def segments(self) -> Segments:
        parts = [matrix.real for matrix in self.matrices]
        if self.is_complex:
            parts += [matrix.imag for matrix in self.matrices]
        order = np.arange(len(parts) * self.size).reshape(len(parts), -1).T.ravel()
        rows = scipy.sparse.vstack(parts, "csr")[order]
        rows.eliminate_zeros()
        kept = np.flatnonzero(np.diff(rows.indptr))
        rows, firsts = rows[kept], np.searchsorted(kept, len(parts) * np.arange(self.size + 1))
        sums, magnitudes = rows.sum(1), abs(rows).sum(1)
        indices = firsts, kept % len(parts), rows.indptr, rows.indices
        numbers = rows.data, np.where(abs(sums) > ROUND_OFF * magnitudes, sums, 0), magnitudes
        return Segments._make([*(index.astype(np.uint32) for index in indices), *numbers])

    def of_parts(self, weights: Tensor) -> Tensor:
        """Expand the terms' weights, (samples, terms), to those of their parts, (samples, parts).

        Complex terms have twice as many parts: all the real ones, then all the imaginary ones.
        """
        return torch.cat([weights, 1j * weights], 1) if self.is_complex else weights

    @cached_property
    def pattern(self) -> tuple[np.ndarray, np.ndarray, scipy.sparse.csr_array]:
        """The union pattern of the terms: CSR row starts, columns, and values (entries, terms)."""
        each = [matrix.tocoo() for matrix in self.matrices]
        keys = np.concatenate([one.row.astype(np.int64) * self.size + one.col for one in each])
        union, places = np.unique(keys, return_inverse=True)
        terms = np.repeat(np.arange(len(each)), [one.nnz for one in each])
        values = np.concatenate([one.data for one in each])
        starts = np.searchsorted(union, self.size * np.arange(self.size + 1))
        table = scipy.sparse.csr_array((values, (places, terms)), (len(union), len(each)))
        return starts.astype(np.int32), (union % self.size).astype(np.int32), table

    @cached_property
    def row_sizes(self) -> np.ndarray:
        """The sums of the absolute values in the parts' rows, (parts, unknowns)."""
        firsts, parts, *_, magnitudes = self.segments
        sizes = np.zeros((2 * len(self) if self.is_complex else len(self), self.size))
        sizes[parts, np.repeat(np.arange(self.size), np.diff(firsts))] = magnitudes
        return sizes

    @cached_property
    def adjoint(self) -> "Terms":
        return Terms([matrix.conj().T.tocsr() for matrix in self.matrices])

    @cached_property
    def absolute(self) -> "Terms":
        return Terms([abs(matrix) for matrix in self.matrices])

    @cached_property
    def have_strong_diagonals(self) -> bool:
        """Whether no term has a row in which the diagonal entry is tiny or missing."""
        return all((UNEVEN * abs(one.diagonal()) >= abs(one).sum(1)).all() for one in self.matrices)

    def sum(self, weights: np.ndarray) -> scipy.sparse.csr_array:
        starts, columns, table = self.pattern
        return scipy.sparse.csr_array((table @ weights, columns, starts), (self.size,) * 2)

    def fact(self, name: str, products: Products) -> Any:
        """Return the `Sparse` property `name` of a generic weighted sum of the terms."""
        if name not in self._facts:
            generic = Sparse([self.sum(self._generic_weights)], _CPU, products)
            self._facts[name] = getattr(generic, name)
        return self._facts[name]

    @cached_property
    def _generic_weights(self) -> np.ndarray:
        """Random weights, scaled so that no term is lost beside another and none cancels."""
        sizes = np.array([abs(matrix.data).max(initial=0) or 1 for matrix in self.matrices])
        return np.random.default_rng(0).uniform(1, 2, len(self)) / sizes

    def floating(self, present: np.ndarray, products: Products) -> Tensor | None:
        """Return the `Nullspace` labels of a generic sum of the terms marked `present`, if any."""
        known, key = self._facts.setdefault("floating", {}), present.tobytes()
        if key in known:
            return known[key]
        found = Sparse([self.sum(self._generic_weights * present)], _CPU, products).nullspace
        labels = None if found is None else found.labels
        if len(known) < _NULLSPACES_KEPT:
            known[key] = labels
        return labels

    def are_semidefinite(self, products: Products) -> bool:
        """Whether every term is positive semidefinite, tested with a tiny diagonal shift."""

        def is_so(term: scipy.sparse.csr_array) -> bool:
            sizes = abs(term).sum(1)
            raised = term + scipy.sparse.diags_array(np.where(sizes > 0, 1e-11 * sizes, 1))
            return Sparse.of(raised, _CPU, products).definite

        if "semidefinite" not in self._facts:
            self._facts["semidefinite"] = all(map(is_so, self.matrices))
        return self._facts["semidefinite"]


class Affine(Matrix):
    """A batch of matrices `sum_i weights[sample, i] * terms[i]`; `weights` is (samples, terms)."""

    def __init__(self, terms: Terms, weights: Tensor, products: AffineProducts) -> None:
        self.terms, self.products = terms, products
        self.weights = weights.to(torch.complex128) if terms.is_complex else weights
        self.shape, self.samples = (terms.size,), len(weights)
        self.dtype, self.device = self.weights.dtype, weights.device

    @property
    def symmetric(self) -> bool:
        return self.terms.fact("symmetric", self.products)

    @cached_property
    def sign(self) -> int:
        positive = not self.dtype.is_complex and bool((self.weights >= 0).all())
        return int(positive and self.symmetric and self.terms.are_semidefinite(self.products))

    @property
    def stored_entries(self) -> int:
        return len(self.terms.pattern[1])

    @property
    def suits_gpus(self) -> bool:
        return self.size <= devices.MOST_TO_INVERT

    @property
    def shares_pattern(self) -> bool:
        return True

    @cached_property
    def nullspace(self) -> Nullspace | None:
        """For each sample, the null space of a generic sum of the terms that it gives a weight."""
        present = as_numpy(self.weights != 0)
        if present.all():
            found = self.terms.fact("nullspace", self.products)
            return None if found is None else Nullspace(found.labels.to(self.device))
        kinds, kind_of = np.unique(present, axis=0, return_inverse=True)
        each = [self.terms.floating(kind, self.products) for kind in kinds]
        if all(labels is None for labels in each):
            return None
        anchored = torch.full((1, self.size), ANCHORED)
        table = torch.cat([anchored if labels is None else labels for labels in each])
        return Nullspace(table[kind_of.ravel()].to(self.device))

    def floats_more(self) -> np.ndarray | None:
        """Mark any samples whose zero weights leave more floating than a generic sum does."""
        weights = self.weights
        # A GPU sends one flag, and not all its weights. On the host NumPy is the quicker.
        if ((as_numpy(weights) if weights.is_cpu else weights) != 0).all():
            return None
        present = as_numpy(weights) != 0
        rows, marked = np.flatnonzero(~present.all(1)), np.zeros(self.samples, bool)
        kinds, kind_of = np.unique(present[rows], axis=0, return_inverse=True)
        generic = self.terms.floating(np.ones(len(self.terms), bool), self.products)
        for number, kind in enumerate(kinds):
            own = self.terms.floating(kind, self.products)
            if own is not None and (generic is None or not torch.equal(own, generic)):
                marked[rows[kind_of.ravel() == number]] = True
        return marked

    @property
    def width(self) -> float:
        return self.terms.fact("width", self.products)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self.weights,)

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        return type(self)(self.terms, parts[0], self.products)

    def apply(self, u: Tensor, rows: Rows = ALL) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, self.dtype))
        return self.products.affine_product(self.terms, take(self.weights, rows), u)

    def residual_sums(self, f: Tensor, u: Tensor | None) -> Tensor | None:
        if needs_gradient(self.weights, f, u):
            return None
        return self.products.affine_measure(self.terms, self.weights, f, u)

    @cached_property
    def magnitudes(self) -> Tensor:
        sizes, held = self.terms.row_sizes, self.terms.cache
        if (key := ("row sizes", self.device)) not in held:
            held[key] = torch.from_numpy(sizes).to(self.device)
        weights = self.terms.of_parts(self.weights.detach()).abs()
        # Term by term, since a product of matrices would round a sample by its place in the batch.
        total = weights[:, :1] * held[key][0]
        for part in range(1, len(sizes)):
            total.addcmul_(weights[:, part, None], held[key][part])
        return total

    @cached_property
    def balance(self) -> Balance | None:
        if self.terms.have_strong_diagonals:
            return None
        absolute = Affine(self.terms.absolute, self.weights.detach().abs(), self.products)
        products = absolute.apply, absolute.adjoint().apply
        mixed = mixes_units(absolute.diagonal(), self.magnitudes, *products)
        return balanced(mixed, self.magnitudes, *products)

    def _find_diagonal(self) -> Tensor:
        if (key := ("diagonals", self.device)) not in self.terms.cache:
            diagonals = np.stack([matrix.diagonal() for matrix in self.terms.matrices])
            self.terms.cache[key] = torch.from_numpy(diagonals).to(self.device)
        return self.weights.detach() @ self.terms.cache[key].to(self.dtype)

    def select(self, rows: Rows) -> Self:
        return self if self.samples == 1 else self.with_parts([self.weights[rows]])

    def to(self, device: torch.device, products: Any) -> Self:
        return type(self)(self.terms, self.weights.to(device), products)

    def adjoint(self) -> Self:
        terms = self.terms if self.symmetric and not self.terms.is_complex else self.terms.adjoint
        return type(self)(terms, self.weights.conj().resolve_conj(), self.products)

    def plus_diagonal(self, diagonal: Tensor) -> Matrix:
        if len(diagonal) > 1 or diagonal.requires_grad:
            each = [self.to_scipy(sample) for sample in range(self.samples)]
            return Sparse(each, self.device, self.products).plus_diagonal(diagonal)
        added = scipy.sparse.diags_array(as_numpy(diagonal[0]), format="csr")
        weights = torch.nn.functional.pad(self.weights, (0, 1), value=1)
        return type(self)(Terms([*self.terms.matrices, added]), weights, self.products)

    def to_scipy(self, sample: int = 0) -> scipy.sparse.csr_array:
        return self.terms.sum(as_numpy(self.weights[sample % self.samples]))

    def compressed(self) -> Compressed:
        starts, columns, table = self.terms.pattern
        values = np.stack([table @ weights for weights in as_numpy(self.weights)])
        return Compressed(starts, columns, torch.from_numpy(values).to(self.device))
