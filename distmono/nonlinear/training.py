"""Train a nonlinear problem's model: solve snapshots, then fit the mixtures and the router."""

import warnings
from dataclasses import replace

from distmono import files
from distmono.core.errors import ConvergenceWarning, InputError
from distmono.mixture import MoNO
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.nonlinear import solving
from distmono.nonlinear.fit_router import RouterFit
from distmono.nonlinear.snapshots import Snapshots
from distmono.problems import sources
from distmono.problems.nonlinear import Nonlinear
from distmono.reduced.training import SEED_STREAM, CoarseSettings
from distmono.work.fingerprints import work_name
from distmono.work.runner import Runner

_SAMPLES, _FEWEST, _MOST = 256, 32, 4096
_MARGIN = 100  # The snapshots are this much more accurate than the solves that they will help.


def sample_count(settings: CoarseSettings) -> int:
    """How many snapshots the settings ask for. Raises `InputError` if they will not do."""
    if settings.dt is not None:
        raise InputError("a nonlinear problem has no model in time; leave out dt and duration")
    count = settings.samples or _SAMPLES
    if count < _FEWEST or count > _MOST:
        raise InputError(
            f"each sample of a nonlinear problem is a solve; ask for {_FEWEST} to {_MOST:,} of "
            f"them, not {count:,}"
        )
    return count


def train_nonlinear(
    problem: Nonlinear, settings: CoarseSettings, runner: Runner, work: str
) -> tuple[Snapshots, list[MoNO]]:
    """Train on systems drawn from the problem's ranges, with files kept in the folder `work`.

    Returns the accelerator, and the mixtures that predict `u` and then any outputs. Their experts
    stay in `work` until they are saved.
    """
    equations, count = problem.equations, sample_count(settings)
    runner.expect(solving.most_pieces(count))
    table = problem.inputs.draw(count, sources.own_seed((settings.seed, SEED_STREAM)))
    identity = problem.inputs, table, settings.rtol, solving.probe(equations, table)
    folder = files.join(files.absolute(work), work_name("snapshots", *identity))
    primer, u, failures = solving.solve_all(
        equations, table, settings.rtol / _MARGIN, runner, folder
    )
    if failures:
        message = f"{len(failures)} of {count} training systems have no solution, and are left out"
        warnings.warn(f"{message}. The first: {failures[0]}.", ConvergenceWarning, stacklevel=3)

    router_fit = RouterFit(files.join(folder, "router.json"), equations, primer)
    runner.train("Fitting the router", [router_fit.staged()])
    router, seconds = router_fit.outcome()
    router = replace(router, leaves=settings.leaves or router.leaves)
    facts = {"solved": len(u), "failed": len(failures), "seconds": seconds}

    inputs, answers = problem.inputs.named(primer.table), {"u": u}
    if problem.outputs is not None:
        answers["outputs"] = u @ problem.outputs.T
    mixtures = [
        train(inputs | {key: y}, _interpolants(problem, key, settings), runner, work)
        for key, y in answers.items()
    ]
    return Snapshots.of(problem, primer._replace(router=router), facts), mixtures


def _interpolants(problem: Nonlinear, key: str, settings: CoarseSettings) -> MixtureSettings:
    """The settings of a mixture from the parameters to the array `key`, which has no grid."""
    return MixtureSettings.of(
        x=list(problem.fields),
        y=key,
        parameters=[key],
        expert="interpolant",
        options={"output_rank": settings.rank},
        symmetries=[],
        seed=settings.seed,
    )
