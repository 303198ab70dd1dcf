"""pyMOR's reduced basis, as the trained peer: one POD basis, at the rank that serves it best."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distmono.core.arrays import as_numpy
from distmono.problems import Family
from distmono.solvers import solve
from distmono.work.timing import CPU, Stopwatch

_SNAPSHOTS, _RANKS = 512, (25, 50, 100, 200, 400)
_VALIDATION, _TEST = 32, 128


def time_pymor(
    parts: tuple[Family, Family, Family], rtol: float, fallback: float
) -> dict[str, Any]:
    """Train pyMOR's reduced basis, and return its milliseconds per system, `ms`, and a `note`.

    An answer that misses `rtol` is charged `fallback` milliseconds more. The snapshots come from
    our own solver, which is faster than the one that pyMOR would use.
    """
    from pymor.algorithms.pod import pod
    from pymor.core.logger import set_log_levels
    from pymor.reductors.basic import StationaryRBReductor

    set_log_levels({"pymor": "ERROR"})
    family, full = parts[0], _model(parts[0])
    with Stopwatch(CPU) as training:
        system = family.system(**family.draw(_SNAPSHOTS, 0))
        u = np.asarray(solve(system, rtol=1e-3 * rtol).u)
        snapshots = full.solution_space.from_numpy(u / np.linalg.norm(u, axis=0))
        modes, _ = pod(snapshots, modes=max(_RANKS), rtol=1e-13, method="qr_svd")
    answers = {}
    for rank in sorted({min(rank, len(modes)) for rank in _RANKS}):
        reductor = StationaryRBReductor(full, modes[:rank], check_orthonormality=False)
        answers[rank] = _answering(reductor, reductor.reduce())

    def timed(rank: int, part: Family, count: int) -> tuple[float, float]:
        weights, met, watch = as_numpy(part.draw(count, 1)["weights"]), 0, Stopwatch()
        for w in weights:
            with watch:
                found = answers[rank](w)
                image = sum(v * (a @ found) for v, a in zip(w, family.matrices, strict=True))
                met += np.linalg.norm(family.f - image) <= rtol * np.linalg.norm(family.f)
        return 1e3 * watch.seconds / count + fallback * (1 - met / count), met / count

    rank = min(answers, key=lambda rank: timed(rank, parts[1], _VALIDATION)[0])
    milliseconds, share = timed(rank, parts[2], _TEST)
    note = f"rank {rank}; {share:.0%} meet rtol; {math.ceil(training.seconds)} s of training"
    return {"ms": milliseconds, "note": note}


def _model(family: Family) -> Any:
    """Build the full-order pyMOR model. Its parameters are real, so each weight takes two."""
    from pymor.models.basic import StationaryModel
    from pymor.operators.constructions import LincombOperator
    from pymor.operators.numpy import NumpyMatrixOperator
    from pymor.parameters.functionals import GenericParameterFunctional

    def weight(term: int) -> Any:
        def value(mu: Any) -> Any:
            real, imaginary = mu["w"][2 * term : 2 * term + 2]
            return complex(real, imaginary) if imaginary else real

        return GenericParameterFunctional(value, {"w": 2 * family.count})

    terms = [NumpyMatrixOperator(matrix) for matrix in family.matrices]
    operator = LincombOperator(terms, [weight(term) for term in range(family.count)])
    return StationaryModel(operator, NumpyMatrixOperator(family.f[:, None]))


def _answering(reductor: Any, reduced: Any) -> Callable[[np.ndarray], np.ndarray]:
    def answer(weights: np.ndarray) -> np.ndarray:
        mu = {"w": weights.astype(complex).view(float)}
        return reductor.reconstruct(reduced.solve(mu)).to_numpy().ravel()

    return answer
