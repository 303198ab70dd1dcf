"""A mixture as one ONNX file: its encodings, symmetries, tree, experts and error bounds."""

import io
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from distmono import files
from distmono.backends.torch.mixture import Perceptron
from distmono.core.errors import InputError
from distmono.mixture import Encoding, MoNO
from distmono.model.exporting import checks

_OPSET = 17
_MOST_CHECKED = 256
_TOLERANCE = 1e-3


def export(mono: MoNO, file: str) -> None:
    """Write a mixture to an ONNX `file`, after checking that onnxruntime reproduces its answers."""
    checks.check_size(mono.info()["total_bytes"], "the experts")
    examples, content = _examples(mono), io.BytesIO()
    outputs = ["y", "leaf", "unfamiliar"]
    if mono.bound is not None:
        outputs.append("error")
    inputs = ["x"]
    if len(examples) > 1:
        inputs = [f"x_{key}" if key in outputs else key for key in mono.source.keys]
    graph = _Graph(mono).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        some = tuple(example[:2] for example in examples)
        graph(*some)  # Whatever is cached is made now, and so is a constant of the trace.
        try:
            torch.onnx.export(
                graph,
                some,
                content,  # type: ignore[arg-type]
                input_names=inputs,
                output_names=outputs,
                dynamic_axes={name: {0: "samples"} for name in inputs + outputs},
                opset_version=_OPSET,
                dynamo=False,
            )
        except RuntimeError as error:
            raise _unfit(mono, str(error)) from error
        _check(mono, content.getvalue(), dict(zip(inputs, examples, strict=True)))
    files.write_bytes(file, content.getvalue())


class _Graph(nn.Module):
    """`MoNO.answer` on the training grid, with no branch that depends on the data.

    A complex array has a last axis of two, for its real and imaginary parts.
    """

    def __init__(self, mono: MoNO) -> None:
        super().__init__()
        self.mono = mono
        self.experts: list[Any] = [
            mono.experts.get(n, torch.device("cpu")) for n in range(len(mono.leaves))
        ]
        self.networks = nn.ModuleList(one for one in self.experts if isinstance(one, nn.Module))
        stackable = isinstance(self.experts[0], Perceptron) and len(self.experts) > 1
        self.stack = Perceptron.stacked(self.experts) if stackable else None

    def forward(self, *x: Tensor) -> tuple[Tensor, ...]:
        source, target = self.mono.source, self.mono.target
        encoded = [_encoded(*pair) for pair in zip(source.parts, x, strict=True)]
        y, *rest = self.mono.answer_encoded(encoded, self._ask)
        y, count = target.physical(y, target.grid.shape), target.channels
        parts = [
            target.callers(y[:, start : start + count])
            for start in range(0, target.space.channels, count)
        ]
        y = torch.stack(parts, -1) if target.complex else parts[0]
        return (y, *(output for output in rest if output is not None))

    def _ask(self, x: Tensor, leaf: Tensor) -> Tensor:
        shape = self.mono.target.space.shape
        if self.stack:
            values = x.flatten(1)[:, None]
            for layer, (bias, matrix) in enumerate(self.stack):
                values = bias.index_select(0, leaf) + values @ matrix.index_select(0, leaf)
                values = silu(values) if 0 < layer < len(self.stack) - 2 else values
            return values.reshape(-1, *shape)
        if len(self.experts) == 1:
            return self.experts[0](x)
        groups = [(leaf == number).nonzero()[:, 0] for number in range(len(self.experts))]
        # An expert may fail on an empty batch, so each also gets the first input, whose answer is
        # then dropped.
        padded = (torch.cat([torch.zeros(1, dtype=torch.long), rows]) for rows in groups)
        answers = [
            one(x.index_select(0, rows))[1:] for one, rows in zip(self.experts, padded, strict=True)
        ]
        return torch.cat(answers).index_select(0, torch.cat(groups).argsort())


def _encoded(part: Encoding, values: Tensor) -> Tensor:
    if not part.complex:
        fields = part.channels_first(values)
    else:
        real, imaginary = (part.channels_first(values[..., n])[:, : part.channels] for n in (0, 1))
        fields = torch.cat([real, imaginary], dim=1)
    fields = part.close(part.standardise(fields))
    return fields if part.mask is None else torch.where(part.mask, fields, 0)


def _examples(mono: MoNO) -> list[Tensor]:
    """Test inputs near the centres of the leaves: a tensor for each input of the graph."""
    generator, probe = torch.Generator().manual_seed(0), mono.probe
    stride, rank = math.ceil(len(mono.leaves) / _MOST_CHECKED), len(probe.basis)
    rows = mono.envelopes.rows[::stride].repeat(3, 1)
    centres, radii = rows[:, :rank], rows[:, rank:-1]
    along = centres + radii * torch.randn(len(rows), rank, generator=generator) / 8
    joined = (probe.mean + along @ probe.basis / probe.root).view(-1, *mono.source.space.shape)
    examples = []
    for part in mono.source.parts:
        noise = torch.randn(len(rows), *part.space.shape, generator=generator)
        fields = joined + noise / 100 if len(mono.source.parts) == 1 else noise
        values = part.decode(fields, part.grid.shape)
        examples.append((torch.view_as_real(values) if part.complex else values).contiguous())
    return examples


def _check(mono: MoNO, content: bytes, examples: dict[str, Tensor]) -> None:
    """Raise an error unless onnxruntime reproduces the mixture's answers on `examples`.

    A trace may have frozen an expert's batch size or one of its branches.
    """
    try:
        answers = checks.answers_of(content, {name: x.numpy() for name, x in examples.items()})
    except RuntimeError as error:
        raise _unfit(mono, str(error)) from error
    y, leaf = answers["y"], answers["leaf"]
    parts = zip(mono.source.parts, examples.values(), strict=True)
    wanted = mono.answer({p.key: torch.view_as_complex(x) if p.complex else x for p, x in parts})
    found = torch.from_numpy(y)
    if mono.target.complex:
        found = torch.view_as_complex(found)
    if found.shape == wanted.y.shape:
        ours, theirs = (
            mono.target.encode(mono.target.arrange(v)).flatten(1) for v in (wanted.y, found)
        )
        close = (ours - theirs).norm(dim=1) <= _TOLERANCE * ours.norm(dim=1).mean()
        # Round-off may send an input on a border to the other leaf.
        if (close.numpy() & (leaf == wanted.leaf.numpy())).mean() > 0.98:
            return
    raise _unfit(mono, "onnxruntime's answers differ from the model's")


def _unfit(mono: MoNO, reason: str) -> InputError:
    kind = mono.experts.blueprint.kind
    return InputError(f"these {kind} experts cannot be exported: {reason.splitlines()[0][:300]}")
