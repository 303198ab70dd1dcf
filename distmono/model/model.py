"""What is saved, loaded and served: a mixture, a hybrid solver or both, and their problem."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import Tensor

from distmono import files
from distmono.core.arrays import Array, as_numpy, as_tensor
from distmono.core.errors import InputError
from distmono.core.plots import check_sample, draw, figure
from distmono.mixture import MoNO, Prediction
from distmono.model import folder as model_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from distmono.learned.neural.hybrid import Hybrid
    from distmono.learned.reduced.coarse import CoarseSpaces
    from distmono.learned.verdict import Verdict
    from distmono.solvers.solver import Assistance
    from distmono.solvers.system import System


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `load` or `fit`. NumPy in, NumPy out; tensors in, tensors out, on their device."""

    mono: MoNO | None = None
    hybrid: "Hybrid | None" = None
    problem: Any = None
    coarse: "CoarseSpaces | None" = None
    verdict: "Verdict | None" = None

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
        check_sample(sample, len(x))
        mono, x = self.mixture(), as_tensor(x, "x")[[sample]]
        answer = mono.answer(x)
        warning = " (unfamiliar)" if answer.unfamiliar else ""
        title = f"prediction, by leaf {int(answer.leaf)}{warning}"
        given, predicted = mono.source.arrange(x)[0, 0], mono.target.arrange(answer.y)[0, 0]
        fields = [("input", mono.source, given), (title, mono.target, predicted)]
        if y is not None:
            fields.append(("error", mono.target, predicted - mono.target.arrange(y)[sample, 0]))
        picture, panels = figure(len(fields))
        for panel, (name, encoding, values) in zip(panels, fields, strict=True):
            draw(panel, values, encoding.space.grid.with_shape(values.shape), name, name == "error")
        return picture

    def assist(self, system: "System", rtol: float | None) -> "Assistance | None":
        """The path that won at `rtol`; with None, the most learned one that suits `system`."""
        from distmono.learned.paths import follow

        if rtol is None:
            offers = (follow(self, path, system) for path in ("routed", "hybrid", "mixture"))
            return next(filter(None, offers), None)
        path = None if self.verdict is None else self.verdict.path(system, rtol)
        return None if path is None else follow(self, path, system)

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
        named = {"mixture": self.mono, "hybrid": self.hybrid, "coarse": self.coarse}
        parts = {key: part for key, part in named.items() if part is not None}
        records = {"problem": self._problem_record()}
        records |= {key: part.describe() for key, part in parts.items()}
        if self.verdict is not None:
            records["verdict"] = self.verdict.describe()
        contents = chain.from_iterable(part.contents() for part in parts.values())
        model_folder.write(os.fspath(folder), records, contents, overwrite)


def load(folder: str | os.PathLike[str], *, memory_mb: float | None = None) -> Model:
    """Open a model folder, locally or at a URI.

    Experts are read when first asked for. With `memory_mb`, the least recently used are dropped
    to keep their weights within that many MiB, though one always stays.
    """
    if memory_mb is not None and not 0 < memory_mb < float("inf"):
        raise InputError(f"memory_mb must be positive and finite, not {memory_mb}")
    folder = files.absolute(os.fspath(folder))
    manifest = model_folder.read_manifest(folder)
    read = partial(model_folder.read_checked, folder, manifest["sha256"])
    try:
        return _restored(manifest, read, None if memory_mb is None else int(memory_mb * 2**20))
    except InputError:
        raise
    except KeyError as error:
        raise model_folder.damaged(folder, f"it lacks {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError) as e:
        raise model_folder.damaged(folder, str(e)) from e


def _restored(
    manifest: Mapping[str, Any], read: Callable[[str], bytes], memory: int | None
) -> Model:
    """Each part's code is imported only if it is there, so that predicting loads no solver."""
    mono = hybrid = problem = coarse = verdict = None
    if manifest.get("mixture"):
        mono = MoNO.restore(manifest["mixture"], read, memory)
    if manifest.get("hybrid"):
        from distmono.learned.neural.hybrid import Hybrid

        hybrid = Hybrid.restore(manifest["hybrid"], read)
    if manifest.get("coarse"):
        from distmono.learned.reduced.coarse import CoarseSpaces

        coarse = CoarseSpaces.restore(manifest["coarse"], read)
    if manifest.get("verdict"):
        from distmono.learned.verdict import Verdict

        verdict = Verdict.restore(manifest["verdict"])
    if manifest.get("problem"):
        from distmono import problems

        problem = problems.restore(manifest["problem"])
    return Model(mono, hybrid, problem, coarse, verdict)


def _like(given: Any, result: Tensor) -> Any:
    return result if isinstance(given, Tensor) else as_numpy(result)
