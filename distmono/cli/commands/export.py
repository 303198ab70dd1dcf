from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")],
    out: Annotated[str, typer.Option(help="The .onnx file to write.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Write the tree and its experts as one ONNX file, checked with onnxruntime.

    \b
    Example:
      distmono export model --out model.onnx
    """
    from distmono.model.model import load

    options.check_output(out, overwrite)
    load(model).export(out)
    display.say(f"Wrote {out}; onnxruntime gives the model's answers from it.")
