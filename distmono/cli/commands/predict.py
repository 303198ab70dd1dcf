from contextlib import nullcontext
from typing import Annotated

import typer

from distmono.cli import display, excerpt, grids, options


def command(
    model: Annotated[str, typer.Argument(help="A model folder.")],
    data: Annotated[str, typer.Argument(metavar="INPUT", help="A file of inputs, samples first.")],
    out: Annotated[
        str, typer.Option(help="The file for y or outputs, leaf, unfamiliar and error.")
    ],
    x: Annotated[
        list[str] | None, typer.Option(help="The input's name in INPUT; repeat it for several.")
    ] = None,
    grid: Annotated[
        str | None, typer.Option(help="The output's points, as 64x64. Default: like the input's.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Roll a time stepper out for this many steps.")
    ] = None,
    no_field: options.NoField = False,
    memory_mb: options.MemoryMb = None,
    samples: excerpt.Samples = None,
    stride: excerpt.Stride = 1,
    time: excerpt.Time = None,
    shape: excerpt.Shape = None,
    device: options.Device = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict outputs, approximately and at once. With --address, blocks run as Ray tasks.

    \b
    Examples:
      distmono predict model inputs.npz --out predictions.h5
      distmono predict stepper starts.h5 --steps 40 --out roll-outs.h5
      distmono predict model parameters.csv --no-field --out outputs.csv
    """
    from distmono.pipelines import prediction
    from distmono.work.local_runner import LocalRunner

    options.check_output(out, overwrite)
    source = excerpt.of(data, samples, stride, time, shape)
    points = grids.shape(grid) if grid else None
    if time is not None and steps is None:
        display.note("--time picks the inputs; the outputs are for the time of the training data.")
    with options.connect(address) if address else nullcontext(LocalRunner()) as runner:
        total, unfamiliar = prediction.predict(
            model, source, out, runner, display.note, x, points, memory_mb, not no_field, steps
        )
    display.say(f"Wrote {total:,} predictions to {out}; {unfamiliar:,} inputs are unfamiliar.")
