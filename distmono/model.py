"""What is saved, loaded and served: a mixture, a hybrid solver or both, and their problem."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import Tensor

from distmono import files
from distmono.arrays import Array, as_numpy, as_tensor
from distmono.errors import InputError
from distmono.files.storage import shown
from distmono.mono import MoNO, Prediction
from distmono.plots import draw, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from distmono.learned import Hybrid
    from distmono.learned.coarse import CoarseSpaces
    from distmono.learned.verdict import Verdict
    from distmono.solvers.solver import Assistance
    from distmono.solvers.system import System

_FORMAT = "distmono model"
_VERSION = 1
_MANIFEST = "manifest.json"
_HYBRID = "hybrid"
# Plain names only, so that a manifest cannot lead out of its folder.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `load` or `fit`. NumPy in, NumPy out; tensors in, tensors out, on their device."""

    mono: MoNO | None = None
    hybrid: "Hybrid | None" = None
    problem: Any = None
    coarse: "CoarseSpaces | None" = None
    verdict: "Verdict | None" = None
    digest: str | None = field(default=None, init=False)
    """Identifies the folder's content, in a model that was loaded from one."""

    def __repr__(self) -> str:
        parts = [f"a mixture of {len(self.mono.leaves)} leaves"] if self.mono else []
        parts += ["a hybrid solver"] * bool(self.hybrid) + ["coarse spaces"] * bool(self.coarse)
        return f"Model({' and '.join(parts)})"

    def mixture(self) -> MoNO:
        if self.mono is None:
            raise InputError("this model has no mixture: it can solve, but not predict")
        return self.mono

    def predict(self, x: Array, *, shape: Sequence[int] | None = None) -> Any:
        """The float32 outputs for a batch of inputs, differentiable in a tensor `x`.

        `x` may lie on any grid of the training domain. Outputs follow it along the axes that
        they shared in training, unless `shape` gives their grid.
        """
        return _like(x, self.mixture().answer(x, None, shape, judged=False).y)

    def answer(
        self, x: Array, *, leaf: Array | None = None, shape: Sequence[int] | None = None
    ) -> Prediction:
        """`predict`'s `y`, with each input's `leaf` and whether it is `unfamiliar` there.

        Given the `leaf` that `assign` returned, perhaps in another process, it skips the tree.
        """
        leaves = None if leaf is None else as_tensor(leaf, "leaf")
        return Prediction(*(_like(x, part) for part in self.mixture().answer(x, leaves, shape)))

    def assign(self, x: Array) -> tuple[Any, Any]:
        """Each input's leaf, and whether it is unfamiliar there. No expert is loaded."""
        leaf, unfamiliar = self.mixture().assign(x)
        return _like(x, leaf), _like(x, unfamiliar)

    def plot(self, x: Array, y: Array | None = None, sample: int = 0) -> "Figure":
        """One of the inputs `x`, its prediction, and its error if given `y`; first channels."""
        mono, x = self.mixture(), as_tensor(x, "x")[[sample]]
        answer = mono.answer(x)
        title = f"prediction, by leaf {int(answer.leaf)}" + " (unfamiliar)" * bool(
            answer.unfamiliar
        )
        given, predicted = mono.source.arrange(x)[0, 0], mono.target.arrange(answer.y)[0, 0]
        fields = [("input", mono.source, given), (title, mono.target, predicted)]
        if y is not None:
            fields.append(("error", mono.target, predicted - mono.target.arrange(y)[sample, 0]))
        picture, panels = figure(len(fields))
        for panel, (name, layout, values) in zip(panels, fields, strict=True):
            draw(panel, values, layout.space.grid.with_shape(values.shape), name, name == "error")
        return picture

    def assist(self, system: "System", rtol: float | None) -> "Assistance | None":
        """The path that won at `rtol`; with None, the most learned one that suits `system`."""
        if rtol is None:
            offers = (self.follow(path, system) for path in ("routed", "hybrid", "mixture"))
            return next(filter(None, offers), None)
        path = None if self.verdict is None else self.verdict.path(system, rtol)
        return None if path is None else self.follow(path, system)

    def follow(self, path: str, system: "System") -> "Assistance | None":
        """What one of `learned.verdict.PATHS` adds to a solve, if the model has it for `system`."""
        from distmono.solvers import Method
        from distmono.solvers.solver import Assistance
        from distmono.solvers.updates import Guarded

        if path in ("coarse", "routed"):
            if self.coarse is None or (start := self.coarse.guess(system)) is None:
                return None
            if path == "coarse":
                return Assistance(start, "coarse")
            correctors = self.coarse.correctors(system)
            routed = Method(correctors, self.coarse.router, max_steps=40, name="routed")
            return Assistance(start, "coarse", routed)
        method = self.hybrid.method(system) if self.hybrid and path == "hybrid" else None
        if path == "hybrid" and method is None:
            return None
        if (guess := self.guess(system)) is None:
            return None if method is None else Assistance(method=method)
        start = system.unknowns_of(guess.nan_to_num(0, 0, 0), "the guess").to(system.f)
        # A line search scales the guess to this `f`, and to nothing if it is rubbish.
        start = Guarded(system.matrix).step(system.f, start.expand_as(system.f))[0]
        return Assistance(start, "mixture", method)

    def guess(self, system: "System") -> Tensor | None:
        """A first guess, (samples or 1, *grid.shape), if the mixture learned `system`'s problem."""
        ours, theirs = self.problem, system.problem
        if self.mono is None or ours is None or theirs is None or ours.name != theirs.name:
            return None
        grid, source, target = theirs.grid, self.mono.source.space, self.mono.target.space
        x = system.fields.get(theirs.pair[0])
        same_domain = (ours.grid.boundary, ours.grid.extent) == (grid.boundary, grid.extent)
        scalar = all(s.channels == 1 and s.grid.ndim == grid.ndim for s in (source, target))
        if x is None or x.is_complex() or not same_domain or not scalar:
            return None
        # The training data's points may have been placed otherwise than a solver's.
        y = self.mono.answer(grid.resample(x.detach(), source.grid), judged=False).y
        return target.grid.resample(y.reshape(-1, *target.grid.shape).double(), grid)

    def info(self) -> dict[str, Any]:
        """What it is, as JSON values."""
        empty = {"leaves": 0, "active_parameters": 0, "total_parameters": 0}
        return (self.mono.info() if self.mono else empty) | {
            "problem": self._problem_record(),
            "hybrid": None if self.hybrid is None else self.hybrid.info(),
            "coarse": None if self.coarse is None else self.coarse.describe(),
            "verdict": None if self.verdict is None else self.verdict.describe(),
        }

    def _problem_record(self) -> dict[str, Any] | None:
        if self.problem is None:
            return None
        from distmono import problems

        return problems.describe(self.problem)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Publish a model folder, which appears whole or not at all."""
        folder = os.fspath(folder)
        check_replaceable(folder, overwrite)
        with files.publish(folder) as staging:
            manifest: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
            manifest["problem"] = self._problem_record()
            for key, part in (("mixture", self.mono), ("coarse", self.coarse)):
                if part is not None:
                    manifest[key] = part.describe()
                    for name, content in part.contents():
                        files.write_bytes(files.join(staging, name), content)
            if self.verdict is not None:
                manifest["verdict"] = self.verdict.describe()
            if self.hybrid is not None:
                manifest["hybrid"] = self.hybrid.save(files.join(staging, _HYBRID))
            manifest["sha256"] = dict(_checksums(Path(staging)))
            files.write_json(files.join(staging, _MANIFEST), manifest)


def check_replaceable(folder: str, overwrite: bool) -> None:
    """Only a model is ever replaced, and only on request."""
    if not files.exists(folder):
        return
    if not files.is_folder(folder):
        raise InputError(f"{shown(folder)} is a file, but a model is a folder")
    names = set(files.listdir(folder))
    if others := names - {_MANIFEST, _HYBRID, "tree.safetensors", "leaves", "coarse"}:
        raise InputError(f"{shown(folder)} holds {min(others)}, which is no part of a model")
    if _MANIFEST in names and not overwrite:
        raise InputError(f"{shown(folder)} exists; choose another folder, or ask to overwrite it")


def load(folder: str | os.PathLike[str], *, memory_mb: float | None = None) -> Model:
    """Open a model folder, locally or at a URI.

    Experts are read when first asked for. With `memory_mb`, the least recently used are dropped
    to keep their weights within that many MiB, though one always stays.
    """
    if memory_mb is not None and not 0 < memory_mb < float("inf"):
        raise InputError(f"memory_mb must be positive and finite, not {memory_mb}")
    folder = files.absolute(os.fspath(folder))
    manifest = _read_manifest(folder)
    mono = hybrid = problem = coarse = verdict = None
    try:
        read = partial(_read_checked, folder, dict(manifest["sha256"]))
        if stray := [name for name in manifest["sha256"] if not _NAME.fullmatch(name)]:
            raise ValueError(f"{stray[0]!r} is not a file of the folder")
        if manifest.get("mixture"):
            memory = None if memory_mb is None else int(memory_mb * 2**20)
            mono = MoNO.restore(manifest["mixture"], read, memory)
        if manifest.get("hybrid"):
            from distmono.learned import Hybrid

            for name in manifest["sha256"]:
                if name.startswith(f"{_HYBRID}/"):
                    read(name)
            hybrid = Hybrid.load(files.join(folder, _HYBRID), manifest["hybrid"])
        if manifest.get("coarse"):
            from distmono.learned.coarse import CoarseSpaces

            coarse = CoarseSpaces.restore(manifest["coarse"], read)
        if manifest.get("verdict"):
            from distmono.learned.verdict import Verdict

            verdict = Verdict.restore(manifest["verdict"])
        if manifest.get("problem"):
            from distmono import problems

            problem = problems.restore(manifest["problem"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError) as e:
        reason = f"it lacks {e}" if isinstance(e, KeyError) else str(e)
        raise InputError(f"the model {shown(folder)} is damaged: {reason}") from e
    model = Model(mono, hybrid, problem, coarse, verdict)
    vars(model)["digest"] = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    return model


def _read_manifest(folder: str) -> dict[str, Any]:
    path = files.join(folder, _MANIFEST)
    if not files.exists(path):
        inner = files.join(folder, "model")
        hint = f"; try {shown(inner)}" * files.exists(files.join(inner, _MANIFEST))
        fault = f"it has no {_MANIFEST}" if files.exists(folder) else "it does not exist"
        raise InputError(f"{shown(folder)} is not a model: {fault}{hint}")
    manifest = files.read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise InputError(f"{shown(path)} is not the manifest of a distmono model")
    if manifest.get("version") != _VERSION:
        raise InputError(
            f"{shown(path)} has version {manifest.get('version')}, but this distmono reads "
            f"version {_VERSION}; upgrade distmono"
        )
    return manifest


def _read_checked(folder: str, checksums: Mapping[str, str], name: str) -> bytes:
    path = files.join(folder, *name.split("/"))
    content = files.read_bytes(path)
    if hashlib.sha256(content).hexdigest() != checksums.get(name):
        raise InputError(
            f"{shown(path)} does not match its checksum: it is damaged, "
            "or the model was replaced after it was loaded"
        )
    return content


def _checksums(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            yield path.relative_to(folder).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()


def _like(given: Any, result: Tensor) -> Any:
    return result if isinstance(given, Tensor) else as_numpy(result)
