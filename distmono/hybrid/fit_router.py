"""Fitting a router by imitating the oracle: the router paper's appendix D."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distmono.core.arrays import norm, ratio
from distmono.core.devices import resident
from distmono.hybrid.examples import ROUND_OFF, Examples
from distmono.hybrid.router import LearnedRouter, Memory, Scorer, Watcher
from distmono.hybrid.settings import RouterSettings
from distmono.networks import Schedule, optimise
from distmono.networks.routing_loss import normalised, surrogate_loss
from distmono.solvers import Corrector
from distmono.solvers.routers import costs, error


class RollOut(NamedTuple):
    """The record of an iteration run for training. Each part is (samples, steps, ...).

    Attributes:
        costs: The squared error that each corrector would have left.
        before: The squared error before the step.
        choices: The correctors that were used.
    """

    features: Tensor
    costs: Tensor
    before: Tensor
    choices: Tensor


class Environment:
    """Examples with their correctors prepared, for repeated roll-outs."""

    def __init__(self, examples: Examples, correctors: Sequence[Corrector]) -> None:
        self.examples = examples
        self._ensemble = [one.prepare(examples.system) for one in correctors]

    @torch.no_grad()
    def roll_out(self, scorer: Scorer, steps: int, teacher: float) -> RollOut:
        """Run `steps` steps and record the features and the cost of every corrector at each.

        Each step of each sample follows the oracle with probability `teacher`, and else `scorer`.
        """
        system, solution = self.examples.system, self.examples.solution
        state = self.examples.start(self._ensemble)
        watcher = Watcher(resident(scorer, solution.device), system)
        records = []
        for _ in range(steps):
            own, errors = watcher(state), error(state, solution)
            outcomes = costs(state, errors)
            forced = torch.rand(len(own), device=own.device) < teacher
            choice = torch.where(forced, outcomes.argmin(1), own)
            records.append((watcher.seen, outcomes, norm(errors).square(), choice))
            state.step(choice)
        return RollOut(*(torch.stack(part, dim=1) for part in zip(*records, strict=True)))


def fit_router(
    correctors: Sequence[Corrector],
    training: Examples,
    validation: Examples,
    settings: RouterSettings,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> tuple[LearnedRouter, float]:
    """Fit a router to choose among `correctors`. Also returns its validation loss."""
    gridded = training.system.grid is not None
    scorer = Scorer.seeded(seed, len(correctors), gridded, settings.width, settings.depth)
    steps_an_epoch = settings.passes * max(1, len(training) // settings.batch_size)
    schedule = Schedule(
        settings.epochs * steps_an_epoch,
        settings.batch_size,
        settings.learning_rate,
        settings.weight_decay,
        checks=settings.epochs,
        seed=seed,
    )
    curriculum = _Curriculum(
        Environment(training, correctors),
        Environment(validation, correctors),
        settings,
        steps_an_epoch,
    )
    # The batches are numbers of samples; validation is a single roll-out of all of its own.
    rows = [torch.arange(len(training))]
    score = optimise(scorer, curriculum, rows, [torch.zeros(1)], schedule, device)
    return LearnedRouter(scorer.cpu().requires_grad_(False)), score


def windowed_scores(scorer: Scorer, features: Tensor, window: int) -> Tensor:
    """The scores, (samples, steps, correctors), with truncated back-propagation through time.

    The LSTM's state passes from one `window` of steps to the next, but its gradient does not.
    """
    memory: Memory = None
    scores = []
    for part in features.split(window, dim=1):
        score, memory = scorer(part, memory and (memory[0].detach(), memory[1].detach()))
        scores.append(score)
    return torch.cat(scores, dim=1)


class _Curriculum:
    """The loss for `optimise`. It counts its calls, and rolls out afresh when an epoch begins."""

    def __init__(
        self,
        training: Environment,
        validation: Environment,
        settings: RouterSettings,
        steps_an_epoch: int,
    ) -> None:
        self._training, self._validation, self._settings = training, validation, settings
        self._steps_an_epoch, self._steps = steps_an_epoch, 0

    def __call__(self, scorer: Scorer, rows: Tensor) -> Tensor:
        if not scorer.training:
            return self._validate(scorer, rows.device)
        done, within = divmod(self._steps, self._steps_an_epoch)
        self._steps += 1
        if within == 0:
            teacher = self._settings.teacher(done + 1)
            roll_out = self._training.roll_out(scorer, self._settings.horizon, teacher)
            self._targets = [part.to(rows.device) for part in self._targets_of(roll_out)]
        features, targets = (part[rows] for part in self._targets)
        return _loss(scorer, features, targets, self._settings.window(done + 1))

    def _validate(self, scorer: Scorer, device: torch.device) -> Tensor:
        roll_out = self._validation.roll_out(scorer, self._settings.horizon, teacher=0)
        if self._settings.loss == "paper":
            features, targets = (part.to(device) for part in self._targets_of(roll_out))
            return _loss(scorer, features, targets, self._settings.horizon)
        after = roll_out.costs.gather(2, roll_out.choices[..., None])[..., 0]
        left = ratio(after, roll_out.before[:, :1]).sqrt().clamp_min(ROUND_OFF)
        # The area under the curve is settled early on, and the mean logarithm later.
        return left.sum(1).log() + left.log().mean(1)

    def _targets_of(self, roll_out: RollOut) -> tuple[Tensor, Tensor]:
        if self._settings.loss == "paper":
            # One common factor, so that the loss does not vanish beside Adam's epsilon.
            return roll_out.features, (roll_out.costs / roll_out.before[:, 0].mean()).float()
        informative = roll_out.before > ROUND_OFF**2 * roll_out.before[:, :1]
        # A step matters more the more there is to lose by it.
        stakes = 1 + ratio(roll_out.before, roll_out.costs.amin(2)).clamp_min(1).log()
        targets = (informative * stakes)[..., None] * normalised(roll_out.costs, roll_out.before)
        return roll_out.features, targets.nan_to_num(0, 0, 0).float()


def _loss(scorer: Scorer, features: Tensor, targets: Tensor, window: int) -> Tensor:
    return surrogate_loss(windowed_scores(scorer, features, window), targets).mean(1)
