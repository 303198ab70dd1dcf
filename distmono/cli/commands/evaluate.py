import math
from typing import Annotated, Any

import typer

from distmono.cli import display, excerpt, options


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")],
    data: Annotated[str, typer.Argument(help="A file of inputs and outputs, on any grid.")],
    x: Annotated[
        list[str] | None, typer.Option(help="The input's name in DATA; repeat it for several.")
    ] = None,
    y: Annotated[str | None, typer.Option(help="The output's name in DATA.")] = None,
    no_field: options.NoField = False,
    memory_mb: options.MemoryMb = None,
    samples: excerpt.Samples = None,
    stride: excerpt.Stride = 1,
    time: excerpt.Time = None,
    shape: excerpt.Shape = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Measure relative L2 errors, overall, by leaf, by channel and along trajectories.

    \b
    Example:
      distmono evaluate model pairs.npz --samples -100: --json
    """
    from distmono.model.model import load
    from distmono.pipelines.prediction import evaluate

    source = excerpt.of(data, samples, stride, time, shape)
    loaded = load(model, memory_mb=memory_mb)
    result = evaluate(loaded, source, x, y, display.note, field=not no_field)
    if json:
        display.as_json(_with_nulls(result))
        return
    display.say(f"Mean relative L2 error: {result['mean_error']:.4g}")
    if "coverage" in result:
        share, ratio = result.pop("coverage"), result.pop("bound_ratio")
        covered = f"Bounds cover {share:.1%} of the errors"
        if ratio is None:
            display.say(f"{covered}, but none of them is finite.")
        else:
            display.say(f"{covered}; the median is {ratio:.2g} times its error.")
    display.say("")
    by_leaf, by_channel, by_step = (result.pop(f"by_{k}", []) for k in ("leaf", "channel", "step"))
    _table([{"leaf": "all"} | result, *by_leaf])
    if by_channel:
        display.say("")
        _table(by_channel)
    if by_step:
        display.say("\nRoll-outs from the start of each trajectory:")
        powers_of_two = [row for row in by_step[:-1] if row["step"].bit_count() == 1]
        _table([*powers_of_two, by_step[-1]])


def _table(rows: list[dict[str, Any]]) -> None:
    display.table([{name.replace("_", " "): cell for name, cell in row.items()} for row in rows])


def _with_nulls(value: Any) -> Any:
    """Replace each infinite number, which JSON cannot hold, by None."""
    if isinstance(value, dict):
        return {name: _with_nulls(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_with_nulls(entry) for entry in value]
    return None if value == math.inf else value
