"""pyMOR's reduced basis, as the trained peer: one POD basis, at the rank that serves it best."""

import warnings
from typing import Any

import numpy as np

from distmono.bench.payoff.case import RTOL, cpu_time
from distmono.bench.payoff.subject import Subject
from distmono.core.errors import ConvergenceWarning
from distmono.job.verdict import VALIDATION_SEED
from distmono.problems import Family

_SNAPSHOTS = 128, 512  # the fewest and the most; between them, three for each vector of ours
_RANKS = 16, 24, 32, 48, 64, 96, 128, 192, 256, 384
_SAMPLES = 128


def time_pymor(subject: Subject) -> tuple[float, str]:
    """Train pyMOR's reduced model, and return its seconds for a sample's outputs, and a note.

    It gets the least rank at which the most validation samples meet the tolerance. It is charged
    neither for checking that nor for the samples that miss. Its snapshots come from our solver.
    """
    from pymor.algorithms.pod import pod
    from pymor.core.logger import set_log_levels
    from pymor.reductors.basic import StationaryRBReductor

    set_log_levels({"pymor": "ERROR"})
    family, validation = subject.family, subject.weights(_SAMPLES, VALIDATION_SEED)
    full = _model(family, np.iscomplexobj(validation))
    count = int(np.clip(3 * sum(facts.rank for facts in subject.bases.facts), *_SNAPSHOTS))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # from round-off
        u = np.asarray(subject.solve(subject.weights(count, 0), subject.model, True, RTOL / 1e3).u)
    snapshots = full.solution_space.from_numpy(u / np.linalg.norm(u, axis=0))
    modes, _ = pod(snapshots, modes=max(_RANKS), rtol=1e-13, method="qr_svd")
    reductor = StationaryRBReductor(full, modes, check_orthonormality=False)

    def parameters(weights: np.ndarray) -> list[Any]:
        return [full.parameters.parse(row.view(float)) for row in np.ascontiguousarray(weights)]

    def share_met(rank: int, weights: np.ndarray) -> float:
        reduced = reductor.reduce(rank)
        fields = [reductor.reconstruct(reduced.solve(mu)).to_numpy() for mu in parameters(weights)]
        u = np.hstack(fields)
        images = sum(w * (a @ u) for w, a in zip(weights.T, family.matrices, strict=True))
        residuals = np.linalg.norm(family.f[:, None] - images, axis=0)
        return float(np.mean(residuals <= RTOL * np.linalg.norm(family.f)))

    shares: dict[int, float] = {}
    for rank in sorted({min(rank, len(modes)) for rank in _RANKS}):
        shares[rank] = share_met(rank, validation)
        if shares[rank] == 1:
            break
    rank, unseen = max(shares, key=shares.__getitem__), subject.weights(_SAMPLES)
    reduced, parsed = reductor.reduce(rank), parameters(unseen)
    seconds = cpu_time(lambda: [reduced.output(mu) for mu in parsed], 0.5).seconds / _SAMPLES
    return seconds, (
        f"pyMOR takes {1e6 * seconds:.0f} us at rank {rank}, from {count} snapshots; "
        f"{share_met(rank, unseen):.0%} of its answers meet the tolerance"
    )


def _model(family: Family, is_complex: bool) -> Any:
    """Build the full-order model. pyMOR's parameters are real, so a complex weight takes two."""
    from pymor.models.basic import StationaryModel
    from pymor.operators.constructions import LincombOperator
    from pymor.operators.numpy import NumpyMatrixOperator
    from pymor.parameters.functionals import (
        GenericParameterFunctional,
        ProjectionParameterFunctional,
    )

    def weight(term: int) -> Any:
        if not is_complex:
            return ProjectionParameterFunctional("w", family.count, term)
        return GenericParameterFunctional(
            lambda mu: complex(*mu["w"][2 * term : 2 * term + 2]), {"w": 2 * family.count}
        )

    terms = [NumpyMatrixOperator(matrix) for matrix in family.matrices]
    return StationaryModel(
        LincombOperator(terms, [weight(term) for term in range(family.count)]),
        NumpyMatrixOperator(family.f[:, None]),
        output_functional=NumpyMatrixOperator(family.outputs),
    )
