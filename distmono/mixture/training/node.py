"""Fitting the experts of nodes, alone or as a stack, and recording the evidence for each."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from distmono import files
from distmono.core.errors import InputError
from distmono.core.threads import threads
from distmono.mixture import Encoding, Leaf, Symmetries
from distmono.mixture.experts import new_expert
from distmono.mixture.symmetry import Frame
from distmono.mixture.training.roles import BORROWED, CALIBRATION, VALIDATION
from distmono.mixture.training.shards import Shard
from distmono.networks import (
    Blueprint,
    CoefficientNetwork,
    Interpolant,
    RelativeLoss,
    Schedule,
    load_weights,
    optimise,
    weights,
)
from distmono.networks.losses import label_sizes, relative_errors
from distmono.networks.stacking import Member, optimise_stack
from distmono.trees import Envelopes, bounds
from distmono.work import progress, team
from distmono.work.fingerprints import fingerprint
from distmono.work.runner import Stacking, StagedFit
from distmono.work.timing import CPU, Stopwatch

_STACK_WEIGHTS = 1 << 19  # More would not stay in a core's cache, and would save no time.
_GPU_STACK_WEIGHTS = 1 << 25
# Values in a batch. On a busy machine, threads make a smaller convolution over ten times slower.
_WORTH_THREADS = 1 << 15


@dataclass(frozen=True)
class Evidence:
    """What one node's fit measured on held-out samples, for pruning and the conformal bounds.

    `errors`, (validation samples,), are relative L2 errors in the loss's norm. `validation` and
    `calibration` have errors in the caller's units. `seconds` is the process's CPU time, which a
    stack's members share in proportion to their steps.
    """

    leaf: Leaf
    errors: Tensor
    envelope: Tensor
    validation: bounds.Errors
    calibration: bounds.Errors
    seconds: float


class Fitted(NamedTuple):
    """A node's expert, and its row of `Envelopes`.

    `honest` is false if the node had no training samples, and was fitted to its held-out ones.
    """

    expert: nn.Module
    envelope: Tensor
    honest: bool


@dataclass(frozen=True)
class NodeFit:
    """The task of fitting the expert of one node of the tree.

    It holds no samples, so it is small enough to send to a worker, which reads its own shard.
    `start` is the file of an expert to fit further, and `familiar` is its row of `Envelopes`.
    `rolls_out` marks a time stepper's fit.
    """

    folder: str
    node: int
    shard: Shard
    blueprint: Blueprint
    schedule: Schedule
    slopes: float
    target: Encoding
    symmetries: Symmetries
    start: str | None = None
    familiar: Sequence[float] = ()
    rolls_out: bool = False

    @property
    def expert_file(self) -> str:
        return files.join(self.folder, "experts", f"{self.node}.safetensors")

    @property
    def evidence_file(self) -> str:
        return files.join(self.folder, "evidence", f"{self.node}.safetensors")

    def evidence(self) -> Evidence:
        record = files.read_tensors(self.evidence_file)

        def of_role(role: int) -> bounds.Errors:
            rows = record["role"] == role
            return bounds.Errors(
                record["own"][rows], record["features"][rows], record["group"][rows]
            )

        errors, validation = record["errors"][record["role"] == VALIDATION], of_role(VALIDATION)
        mean = float(validation.errors.mean())
        parameters, size = record["sizes"].tolist()
        return Evidence(
            leaf=Leaf(self.shard.count, mean if math.isfinite(mean) else None, parameters, size),
            errors=errors,
            envelope=record["envelope"],
            validation=validation,
            calibration=of_role(CALIBRATION),
            seconds=float(record["seconds"]),
        )

    def loss(self) -> RelativeLoss:
        slopes = self.slopes if self.target.plain is None else 0.0
        return RelativeLoss(self.target.space, self.target.mask, slopes)


def stage_fits(fits: Sequence[NodeFit]) -> list[StagedFit]:
    """Wrap fits of one blueprint as a runner's tasks. Coefficient networks may be stacked."""
    expert, most = new_expert(fits[0].blueprint), []
    if isinstance(expert, CoefficientNetwork) and not fits[0].symmetries.augments:
        # A stack holds its members' samples twice, as coefficients, in the memory of one shard.
        room = fits[0].shard.most * (expert.source.size + expert.target.size)
        columns = len(expert.encoder) + 2 * len(expert.decoder)
        usual = 2 * columns * sum(fit.shard.size for fit in fits) // len(fits)
        size = sum(part.numel() for part in expert.parameters())
        limits = _STACK_WEIGHTS, _GPU_STACK_WEIGHTS
        most = [max(1, min(limit // size, room // usual)) for limit in limits]
    # A dense network's step is spent on its weights, which a share of the batch does not shrink.
    dense = fits[0].blueprint.kind in ("coefficient", "deeponet", "finite-rank", "interpolant")
    points = math.prod(fits[0].blueprint.source.points.shape)
    return [
        StagedFit(
            fit.evidence_file,
            partial(fit_nodes, [fit]),
            fit.schedule.steps,
            Stacking(fit_nodes, fit, *most) if most else None,
            None
            if dense or fit.schedule.seconds
            else (min(fit.schedule.batch_size, fit.shard.count), points),
        )
        for fit in fits
    ]


def fit_nodes(fits: Sequence[NodeFit], device: torch.device) -> None:
    """Fit the nodes' experts, and write each one's files as soon as it is done."""
    watch, steps, shares = Stopwatch(CPU), [fit.schedule.steps for fit in fits], [0.0] * len(fits)
    waiting = set(range(len(fits)))
    for number, result in fitted(fits, device):
        if not team.current().leads:
            continue
        fit = fits[number]
        record = measured(fit, fit.shard, result, device)
        # With few samples each one counts, so once an interpolant is measured it takes in those
        # that were held out, unless they have yet to confirm symmetries or to measure roll-outs.
        if isinstance(result.expert, Interpolant) and not (fit.symmetries.names() or fit.rolls_out):
            data = fit.shard.load()
            result.expert.cpu().pass_through(data["x"], data["y"])
        state = weights(result.expert)
        content = safetensors.torch.save(state)
        if not result.honest:  # Errors on the samples that it was fitted to are no evidence.
            record["errors"][:] = record["own"][:] = torch.nan
        # The time since the last one ended is shared among those that were still being fitted.
        spent, work = watch.elapsed - sum(shares), sum(steps[other] for other in waiting)
        for other in waiting:
            shares[other] += spent * steps[other] / work
        waiting.remove(number)
        record["sizes"] = torch.tensor([sum(part.numel() for part in state.values()), len(content)])
        record |= {"envelope": result.envelope, "seconds": torch.tensor(shares[number])}
        files.write_bytes(fit.expert_file, content)
        files.write_tensors(fit.evidence_file, record)


def fitted(fits: Sequence[NodeFit], device: torch.device) -> Iterator[tuple[int, Fitted]]:
    """Fit the nodes' experts, and yield each one's index in `fits` and its result as it ends."""
    experts = [new_expert(fit.blueprint, fit.schedule.seed) for fit in fits]
    saved = _checkpoint(fits)
    if isinstance(experts[0], Interpolant):
        for number, (fit, expert) in enumerate(zip(fits, experts, strict=True)):
            result = _adapted(fit, expert)[2]
            progress.advance(fit.schedule.steps)
            yield number, result
    elif isinstance(experts[0], CoefficientNetwork) and not fits[0].symmetries.augments:
        if seconds := sum(fit.schedule.seconds for fit in fits):  # A stack's members pool theirs.
            fits = [
                replace(fit, schedule=replace(fits[0].schedule, seconds=seconds)) for fit in fits
            ]
        members, results = zip(*_members(fits, experts, device), strict=True)
        for number, best in optimise_stack(members, device, saved):
            _check(best)
            yield number, results[number]
    else:
        for number, (fit, expert) in enumerate(zip(fits, experts, strict=True)):
            training, validation, result = _adapted(fit, expert)
            loss = partial(_augmented_loss, fit.loss(), fit.symmetries)
            checkpoint = saved if len(fits) == 1 else None
            small = fit.schedule.batch_size * fit.blueprint.source.size < _WORTH_THREADS
            with threads(1 if small else torch.get_num_threads()):
                best = optimise(
                    expert, loss, training, validation, fit.schedule, device, checkpoint
                )
            del training, validation
            _check(best)
            yield number, result
    if team.current().leads:
        files.remove(saved)


def _adapted(fit: NodeFit, expert: Any) -> tuple[list[Tensor], list[Tensor], Fitted]:
    """Load a node's shard and adapt the expert to it.

    Returns the training pairs, the validation pairs, and the result, whose expert is then fitted in
    place.
    """
    data = fit.shard.load()
    role, whole = data.pop("role"), (data.pop("x"), data.pop("y"))
    # The samples are sorted by role: training ones up to `cut`, and validation ones up to `end`.
    cut, end = int((role < VALIDATION).sum()), int((role < CALIBRATION).sum())
    training = [fields[:cut] for fields in whole] if cut > 0 else list(whole)
    validation = [fields[cut:end] for fields in whole] if 0 < cut < end else training
    own = (role != BORROWED) & (role != CALIBRATION)
    envelope = Envelopes.around(data["readings"][own] if own.any() else data["readings"])
    if fit.start:
        envelope = Envelopes.joined(torch.tensor(fit.familiar), envelope)
        load_weights(expert, files.read_tensors(fit.start))
        if isinstance(expert, Interpolant):
            expert.pass_through(*training)
    elif fit.symmetries.augments:
        elements = torch.arange(len(training[0])) % fit.symmetries.order
        expert.adapt(*fit.symmetries.augmented(training[0], training[1], elements))
    else:
        expert.adapt(*training)
    return training, validation, Fitted(expert, envelope, honest=cut > 0)


def _members(
    fits: Sequence[NodeFit], experts: Sequence[Any], device: torch.device
) -> list[tuple[Member, Fitted]]:
    """Load and adapt each fit, and return it as a stack's `Member` with its result.

    A GPU is idle meanwhile, so its host loads as many shards at once as memory allows.
    """

    def member(fit: NodeFit, expert: CoefficientNetwork) -> tuple[Member, Fitted]:
        training, validation, result = _adapted(fit, expert)
        return Member.of(expert, fit.loss(), training, validation, fit.schedule), result

    count = min(torch.get_num_threads(), *(fit.shard.most // fit.shard.size for fit in fits))
    if device.type == "cpu" or count == 1:
        return list(map(member, fits, experts))
    with threads(1), ThreadPoolExecutor(count) as pool:
        return list(pool.map(member, fits, experts))


def _checkpoint(fits: Sequence[NodeFit]) -> str:
    """The path of the checkpoint file of these fits.

    Trials of several kinds of expert share a folder, so the name hashes what they differ in.
    """
    name = fingerprint([(fit.node, fit.blueprint.describe(), fit.schedule) for fit in fits])
    return files.join(fits[0].folder, "checkpoints", f"{name}.safetensors")


def _augmented_loss(
    loss: RelativeLoss, symmetries: Symmetries, expert: nn.Module, x: Tensor, y: Tensor
) -> Tensor:
    if symmetries.augments and expert.training:
        elements = torch.randint(symmetries.order, (len(x),), device=x.device)
        x, y = symmetries.augmented(x, y, elements)
    return loss(expert, x, y)


def _check(loss: float) -> None:
    if loss == math.inf:
        raise InputError("an expert's loss is not finite; rescale the data's largest samples")


@torch.no_grad()
def measured(fit: NodeFit, shard: Shard, result: Fitted, device: torch.device) -> dict[str, Tensor]:
    """Evaluate an expert on the held-out samples of `shard`.

    The result has a row for each: its `role` and `group`, its relative error in the loss's norm
    (`errors`) and in the caller's units (`own`), and the `features` of its bound, (samples, 4).
    """
    empty, root = torch.zeros(0), fit.loss().root
    columns = [(empty.long(), empty.long(), empty, empty, torch.zeros(0, 4))]
    envelopes, expert = Envelopes(result.envelope[None]), result.expert.to(device)
    for part in held_out(shard):
        y, guess = part["y"], fit.symmetries.ask(expert, part["x"].to(device)).cpu()
        frame = Frame(None, part.get("element"), part.get("offsets"))
        found, true = (fit.target.in_proportion(fit.symmetries.undo(v, frame)) for v in (guess, y))
        own = (found - true).norm(dim=1) / label_sizes(true.norm(dim=1))
        reach = envelopes.reach(part["readings"], torch.zeros(len(y), dtype=torch.long))
        features = bounds.features(reach, found.norm(dim=1))
        errors = relative_errors(guess, y, root)
        columns.append((part["role"], part["group"], errors, own.float(), features))
    joined = map(torch.cat, zip(*columns, strict=True))
    return dict(zip(("role", "group", "errors", "own", "features"), joined, strict=True))


def held_out(shard: Shard, size: int = 256) -> Iterator[dict[str, Tensor]]:
    """A shard's held-out samples in its order, `size` at a time however small its parts are."""
    waiting: dict[str, Tensor] = {}
    for part in shard.parts():
        rows = (part["role"] >= VALIDATION).nonzero()[:, 0]
        if not len(rows):
            continue
        new = {name: values[rows] for name, values in part.items()}
        waiting = {k: torch.cat([waiting[k], v]) for k, v in new.items()} if waiting else new
        while len(waiting["role"]) >= size:
            yield {name: values[:size] for name, values in waiting.items()}
            waiting = {name: values[size:] for name, values in waiting.items()}
    if waiting and len(waiting["role"]):
        yield waiting
