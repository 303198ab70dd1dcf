import json as json_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distmono.cli import display, options

if TYPE_CHECKING:
    from distmono.model.model import Model

_MOST_LISTED = 8


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")], json: options.Json = False
) -> None:
    """Check a model's files, and describe its size and its data.

    \b
    Example:
      distmono info runs/darcy/model --json
    """
    from distmono.model import folder as model_folder
    from distmono.model.model import load

    model_folder.verify(model)
    if json:
        display.as_json(load(model).info())
    else:
        show(load(model))


def show(model: "Model") -> None:
    from distmono.problems.problem import grid_of, title

    info, lines = model.info(), {}
    if problem := info["problem"]:
        lines["problem"] = title(problem["name"], grid_of(model.problem))
    if model.predictor:
        lines |= model.predictor.summary()
    lines |= {name: _pairs(about) for name, about in info["accelerators"].items()}
    for device, verdict in info["verdicts"].items():
        paths = (f"{w['path'] or 'classical'} at {w['rtol']:.0e}" for w in verdict["winners"])
        lines[f"fastest on {device}"] = ", ".join(paths)
    for name, text in lines.items():
        display.say(f"{name:<20}{text}")
    if info.get("assumed"):
        display.say("\nAssumed from the data:\n" + "\n".join(f"  {s}" for s in info["assumed"]))


def _pairs(values: dict[str, Any]) -> str:
    """Names and values in one line, without those that are empty or too long to read there."""
    values = {k: v for k, v in values.items() if v is not None and not _is_long_list(v)}
    texts = (v if isinstance(v, str) else json_module.dumps(v) for v in values.values())
    return ", ".join(f"{name} {text}" for name, text in zip(values, texts, strict=True))


def _is_long_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > _MOST_LISTED
