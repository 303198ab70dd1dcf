import shlex
import shutil
import sys
from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    config: Annotated[
        str,
        typer.Argument(
            help="A YAML file, or an example: family, darcy, helmholtz, burgers, corrosion."
        ),
    ],
    out: Annotated[str, typer.Option(help="The folder for the model and the report.")],
    address: options.Address = None,
    gpus: options.Gpus = None,
    workers: options.Workers = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Generate data, train on Ray, benchmark, and write a report.

    If it is stopped, the same command carries on.

    \b
    Example:
      distmono run jobs/darcy.yaml --out runs/darcy
    """
    from distmono import files, job
    from distmono.files.storage import shown

    settings = job.read_config(config)
    job.claim(settings, out, overwrite)
    with options.connect(address, files.absolute(out), gpus, workers) as runner:
        summary = job.run(settings, out, runner)
    model = shown(files.join(out, "model"))
    display.say("\n".join(["", *summary, ""]))
    display.say(f"Model:  {model}\nReport: {shown(files.join(out, 'report.html'))}")
    if settings.mixture and files.exists(data := files.join(out, "data.parquet")):
        arguments = [
            "predict",
            model,
            shown(data),
            "--out",
            shown(files.join(out, "predictions.npz")),
        ]
    else:
        arguments = ["info", model]
    display.say(f"Next:   {_program()} {shlex.join(arguments)}")


def _program() -> str:
    """The command as this user can type it: `make demo` leaves its environment off the PATH."""
    if shutil.which("distmono"):
        return "distmono"
    as_module = sys.argv[0].endswith("__main__.py")
    return shlex.join([sys.executable, "-m", "distmono"] if as_module else sys.argv[:1])
