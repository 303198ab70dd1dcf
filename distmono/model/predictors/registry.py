"""The predictors that a model folder may name."""

from collections.abc import Sequence
from typing import Any

from distmono.core.registry import Registry
from distmono.mixture import MoNO
from distmono.model.predictors.bases import BasesPredictor
from distmono.model.predictors.mixture import MixturePredictor
from distmono.model.predictors.nonlinear import NonlinearPredictor
from distmono.model.predictors.predictor import Predictor
from distmono.solvers.accelerator import Accelerator

PREDICTORS = Registry[type[Predictor]](
    "predictor",
    "distmono.predictors",
    {kind.name: kind for kind in (MixturePredictor, BasesPredictor, NonlinearPredictor)},
)


def predictor_for(
    given: Predictor | MoNO | None, problem: Any, accelerators: Sequence[Accelerator]
) -> Predictor | None:
    """A model's predictor: the one given, or else the bases among its accelerators.

    The bases are looked up afresh, so that a copy with other accelerators predicts by those.
    """
    if isinstance(given, MoNO):
        return MixturePredictor(given)
    if given is None or isinstance(given, BasesPredictor):
        return BasesPredictor.among(problem, accelerators)
    return given
