"""The model that is saved, loaded and served: a predictor, accelerators and their problem."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import Tensor

from distmono import files, problems
from distmono.core import devices
from distmono.core.arrays import Array, as_numpy, as_tensor
from distmono.core.devices import Device
from distmono.core.errors import InputError
from distmono.core.plots import check_sample, draw, figure
from distmono.mixture import MoNO
from distmono.model import folder as model_folder
from distmono.model.exporting.checks import check_target
from distmono.model.migrations import migrated
from distmono.model.paths import ACCELERATORS, Forced, paths, verified_outputs
from distmono.model.predictors.bases import BasesPredictor
from distmono.model.predictors.mixture import MixturePredictor
from distmono.model.predictors.predictor import Predictor, Saved, Wanted
from distmono.model.predictors.registry import PREDICTORS, predictor_for
from distmono.model.verdict import TOLERANCES, Verdict, judge
from distmono.reduced.bases import ReducedBases
from distmono.solvers import System
from distmono.solvers.accelerator import Accelerator, Signature, Stored
from distmono.solvers.batch import Assistance
from distmono.solvers.newton.equations import Equations
from distmono.solvers.newton.system import Primer
from distmono.solvers.outputs import Verified
from distmono.solvers.placement import placed
from distmono.solvers.stepping.runs import Estimated, Runs
from distmono.trees import Prediction
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

InputArrays = Array | Mapping[str, Array]
"""Inputs with their samples first: one array, or several by name."""


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Model:
    """A trained predictor, accelerators or both, as returned by `load` and the `fit` functions.

    NumPy inputs give NumPy outputs, and tensors give tensors on the same device. `verdicts` has an
    entry for each type of device, such as "cpu", on which the model was timed. `device` is where it
    predicts, as for `solve`.
    """

    predictor: Predictor | None
    problem: Any
    accelerators: Sequence[Accelerator]
    verdicts: Mapping[str, Verdict]
    device: Device

    def __init__(
        self,
        predictor: Predictor | MoNO | None = None,
        problem: Any = None,
        accelerators: Sequence[Accelerator] = (),
        verdicts: Mapping[str, Verdict] | None = None,
        device: Device = "auto",
    ) -> None:
        """Join the parts. Without a predictor, a `Family`'s reduced bases predict."""
        vars(self).update(
            predictor=predictor_for(predictor, problem, accelerators),
            problem=problem,
            accelerators=accelerators,
            verdicts=verdicts or {},
            device=device,
        )

    def __repr__(self) -> str:
        parts = [str(self.predictor)] if self.predictor else []
        parts += [f"the accelerator {one.name}" for one in self.accelerators]
        return f"Model({' and '.join(parts)})"

    def predicting(self, field: bool = True) -> Predictor:
        """The predictor, for a caller that needs one, and perhaps its outputs without the field."""
        if self.predictor is None:
            raise InputError("this model has no mixture: it can solve, but not predict")
        self.predictor.output(field)
        return self.predictor

    @property
    def mono(self) -> MoNO | None:
        """The mixture of neural operators, if that is what predicts."""
        return self.predictor.mono if isinstance(self.predictor, MixturePredictor) else None

    def mixture(self) -> MoNO:
        """The mixture, for a caller that needs one."""
        if self.mono is None:
            raise InputError(f"this model has no mixture; it predicts by {self.predicting()}")
        return self.mono

    @property
    def reduced(self) -> ReducedBases | None:
        """A `Family`'s reduced bases, if they are what predicts."""
        return self.predictor.bases if isinstance(self.predictor, BasesPredictor) else None

    def predict(
        self, x: InputArrays, *, shape: Sequence[int] | None = None, field: bool = True
    ) -> Any:
        """The outputs for a batch of inputs, differentiable in a tensor `x`.

        They are in single precision, unless that would lose their variation. A model of several
        inputs takes a mapping. A `Family`'s model takes its parameters by name, or weights,
        and gives (samples, unknowns).
        `x` may lie on any grid of the training domain. Outputs follow it along the axes that
        they shared in training, unless `shape` gives their grid. If `field` is false, a
        `Family`'s model gives only its `outputs`, (samples, outputs).
        """
        wanted = Wanted(judged=False, shape=shape, field=field, device=self.device)
        return _like(x, self.predicting(field).answer(x, wanted).y)

    def answer(
        self,
        x: InputArrays,
        *,
        leaf: Array | None = None,
        shape: Sequence[int] | None = None,
        field: bool = True,
        steps: int | None = None,
    ) -> Prediction:
        """Predict as `predict` does, and also report each input's leaf and an error bound.

        The result unpacks to `y`, `leaf` and `unfamiliar`. Its `error` is a conformal bound on the
        relative L2 error, which holds for nine answers in ten. Given the `leaf` that `assign`
        returned, perhaps in another process, it skips the tree. With `steps`, `y` is what
        `roll_out` gives, and `error` has a bound for each step.
        """
        leaves = None if leaf is None else as_tensor(leaf, "leaf")
        wanted = Wanted(leaf=leaves, shape=shape, field=field, device=self.device, steps=steps)
        if steps is not None:
            self.predicting().check_steps(steps)
        answer = self.predicting(field).answer(x, wanted)
        return Prediction(*(_like(x, part) for part in answer.arrays().values()))

    def roll_out(self, x: InputArrays, steps: int) -> Any:
        """The states after each of `steps` steps from `x`, as (samples, steps, ...).

        The model must have been fitted to trajectories. An input that changes in time has an entry
        for each step, on its second axis. A sample that diverges is NaN from then on.
        """
        self.predicting().check_steps(steps)
        wanted = Wanted(judged=False, device=self.device, steps=steps)
        return _like(x, self.predicting().answer(x, wanted).y)

    def assign(self, x: InputArrays) -> tuple[Any, Any]:
        """Each input's leaf, and whether it is unfamiliar there. No expert is loaded."""
        leaf, unfamiliar = self.predicting().assign(x, self.device)
        return _like(x, leaf), _like(x, unfamiliar)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the tree and its leaves as one `.onnx` file, for inputs on the training grid."""
        check_target(os.fspath(file))
        self.predicting().export(os.fspath(file))

    def plot(self, x: InputArrays, y: Array | None = None, sample: int = 0) -> "Figure":
        """Plot the first channel of one input, of its prediction and, given `y`, of its error."""
        mono = self.mixture()
        named, first = mono.source.named(x), mono.source.parts[0]
        check_sample(sample, len(named[0]))
        x = {key: one[sample:][:1] for key, one in zip(mono.source.keys, named, strict=True)}
        answer = mono.answer(x, device=self.device)
        warning = " (unfamiliar)" if answer.unfamiliar else ""
        title = f"prediction, by leaf {int(answer.leaf)}{warning}"
        given, predicted = (
            mono.source.arrange(x)[0][0, 0],
            mono.target.arrange(answer.y)[0, 0].cpu(),
        )
        fields = [("input", first, given), (title, mono.target, predicted)]
        if y is not None:
            fields.append(
                ("error", mono.target, predicted - mono.target.arrange(y)[sample, 0].cpu())
            )
        picture, panels = figure(len(fields))
        for panel, (name, encoding, values) in zip(panels, fields, strict=True):
            draw(panel, values, encoding.space.grid.with_shape(values.shape), name, name == "error")
        return picture

    def every_accelerator(self) -> list[Accelerator]:
        """All accelerators: those that the predictor gives, and then the stored ones."""
        first = self.predictor.accelerators(self.problem) if self.predictor else []
        return [*first, *self.accelerators]

    def assist(self, system: System, rtol: float | None) -> Assistance | None:
        """The guess and method with which the model helps to solve `system`, or None.

        They are those of the path that was fastest at `rtol`. If `rtol` is None, they are those of
        the last, most learned, of the `paths` that suits `system`.
        """
        every, verdict = self.every_accelerator(), self.verdicts.get(system.device.type)
        chosen = paths(every)[::-1] if rtol is None else [verdict and verdict.path(system, rtol)]
        return next(filter(None, (Forced(every, p).assist(system) for p in chosen if p)), None)

    def outputs(self, system: System, rtol: float) -> Verified | None:
        """The outputs that the model verifies without the mesh, for `solve(field=False)`.

        No verdict is asked, since this costs less than any step on the mesh.
        """
        return verified_outputs(self.accelerators, system, rtol)

    def evolved(self, runs: Runs, rtol: float, field: bool) -> Estimated | None:
        """The model's answers for `evolve`, with their estimated errors, or None if it has none."""
        suited = (one for one in self.accelerators if one.suits(runs.system))
        return next(filter(None, (one.evolved(runs, rtol, field) for one in suited)), None)

    def primer(self, equations: Equations) -> Primer | None:
        """The solved systems and the router by which the model helps a nonlinear solve, or None."""
        return next(filter(None, (one.primer(equations) for one in self.accelerators)), None)

    def judged(
        self,
        validation: System,
        tolerances: Sequence[float] = TOLERANCES,
        runner: Runner | None = None,
    ) -> "Model":
        """Time the accelerators on `validation`; return a copy with a verdict for that device.

        Accelerators that lose are kept, since they may win on another device. The tolerances of
        a CPU's verdict are timed side by side, as tasks of the `runner`.
        """
        validation = placed(validation, self.device)
        if runner is None or not validation.f.is_cpu:
            runner = LocalRunner()
        verdict = judge(self.every_accelerator(), validation, tolerances, runner)
        return replace(self, verdicts={**self.verdicts, validation.f.device.type: verdict})

    def info(self) -> dict[str, Any]:
        """A summary of the model, as JSON values."""
        empty = {"leaves": 0, "active_parameters": 0, "total_parameters": 0}
        accelerators = {one.name: one.info() for one in self.accelerators}
        verdicts = {device: verdict.info() for device, verdict in self.verdicts.items()}
        predictor = self.predictor.info() if self.predictor else {}
        return (
            empty
            | predictor
            | {
                "problem": self.problem and problems.describe(self.problem),
                "accelerators": accelerators,
                "verdicts": verdicts,
            }
        )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Publish a model folder, which appears whole or not at all."""
        predictor = self.predictor
        records = {
            "problem": self.problem and problems.describe(self.problem),
            "predictor": predictor and {"name": predictor.name} | predictor.describe(),
            "accelerators": [
                {"name": one.name, "signature": one.signature.describe()} | one.describe()
                for one in self.accelerators
            ],
            "verdicts": {device: verdict.describe() for device, verdict in self.verdicts.items()},
        }
        own = ((f"{a.name}/{name}", data) for a in self.accelerators for name, data in a.contents())
        contents = chain(
            predictor.contents() if predictor else (), problems.contents(self.problem), own
        )
        model_folder.write(os.fspath(folder), records, contents, overwrite)


def load(
    folder: str | os.PathLike[str], *, memory_mb: float | None = None, device: Device = "auto"
) -> Model:
    """Open a model folder, locally or at a URI.

    Leaves are read when first asked for. With `memory_mb`, the least recently used are dropped
    to keep a tree's leaves within that many MiB, though one always stays. `device` is where it
    predicts.
    """
    if devices.checked(device) != "auto":
        devices.resolve(device)
    if memory_mb is not None and not 0 < memory_mb < float("inf"):
        raise InputError(f"memory_mb must be positive and finite, not {memory_mb}")
    folder = files.absolute(os.fspath(folder))
    manifest = model_folder.read_manifest(folder)
    read = partial(model_folder.read_checked, folder, manifest["sha256"])
    try:
        memory = None if memory_mb is None else int(memory_mb * 2**20)
        return replace(_restored(*migrated(manifest, read), memory), device=device)
    except InputError:
        raise
    except KeyError as error:
        raise model_folder.damaged(folder, f"it lacks {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError) as e:
        raise model_folder.damaged(folder, str(e)) from e


def _restored(
    manifest: Mapping[str, Any], read: Callable[[str], bytes], memory: int | None
) -> Model:
    accelerators = []
    for record in manifest["accelerators"]:
        signature, name = Signature.restore(record["signature"]), record["name"]
        stored = Stored(signature, record, partial(_read_inside, read, name), memory)
        accelerators.append(ACCELERATORS[name].restore(stored))
    problem = manifest["problem"] and problems.restore(manifest["problem"], read)
    predictor = None
    if record := manifest["predictor"]:
        saved = Saved(record, read, memory, problem, accelerators)
        predictor = PREDICTORS[record["name"]].restore(saved)
    verdicts = {device: Verdict.restore(one) for device, one in manifest["verdicts"].items()}
    return Model(predictor, problem, accelerators, verdicts)


def _read_inside(read: Callable[[str], bytes], folder: str, name: str) -> bytes:
    return read(f"{folder}/{name}")


def _like(given: Any, result: Tensor) -> Any:
    arrays = given.values() if isinstance(given, Mapping) else [given]
    homes = sorted((one.device for one in arrays if isinstance(one, Tensor)), key=str)
    return result.to(homes[-1]) if homes else as_numpy(result)
