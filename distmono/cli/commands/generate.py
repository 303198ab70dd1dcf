from contextlib import nullcontext
from typing import Annotated, Any

import typer

from distmono.cli import display, grids, options
from distmono.core.errors import InputError


def command(
    problem: Annotated[
        str,
        typer.Argument(
            help="darcy, darcy-benchmark, poisson, screened-poisson, helmholtz, transport, "
            "burgers or corrosion; or a job's YAML file or a model folder, for its problem."
        ),
    ],
    samples: Annotated[int, typer.Option(min=1, help="How many.")],
    out: Annotated[str, typer.Option(help="A .parquet, .h5, .npz, .mat or .csv file.")],
    grid: Annotated[str | None, typer.Option(help="Points along each axis, as in 65x65.")] = None,
    seed: options.Seed = 0,
    boundary: grids.Boundary = None,
    extent: grids.Extent = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", help="An option of the problem, as in viscosity=0.02 or values=1,19."
        ),
    ] = None,
    no_field: options.NoField = False,
    device: options.Device = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a data set of random inputs and their checked solutions.

    \b
    Examples:
      distmono generate darcy --grid 65x65 --samples 1000 --out darcy.parquet
      distmono generate plate.yaml --samples 1000 --no-field --out outputs.csv
    """
    from distmono import files
    from distmono.pipelines import generation
    from distmono.work.local_runner import LocalRunner

    source = _stored(problem)
    if source is None:
        source = _created(problem, grid, boundary, extent, settings)
    elif grid or boundary or extent or settings:
        raise InputError(f"{problem} describes its problem; leave out the options that do")
    files.check_writable_format(out)
    options.check_output(out, overwrite)
    is_local = address is None and generation.is_quick(source, samples, seed)
    with nullcontext(LocalRunner()) if is_local else options.connect(address) as runner:
        generation.generate(source, samples, seed, out, runner, field=not no_field)
    display.say(f"Wrote {samples} samples of {problem} to {files.storage.shown(out)}")


def _stored(path: str) -> Any:
    """The problem of a job's file or of a model folder, or None if `path` is a problem's name."""
    from distmono import files, problems
    from distmono.model.folder import MANIFEST

    if path.lower().endswith((".yaml", ".yml")):
        from distmono.job.config import read_config

        section = read_config(path).problem
        found = section and section.build()
    elif path not in problems.PROBLEMS.built_in and files.exists(files.join(path, MANIFEST)):
        from distmono.model.model import load

        found = load(path).problem
    else:
        return None
    if found is None:
        raise InputError(f"{files.storage.shown(path)} records no problem")
    return found


def _created(
    name: str,
    grid: str | None,
    boundary: str | None,
    extent: str | None,
    settings: list[str] | None,
) -> Any:
    from distmono import problems

    chosen = {k: v.split(",") if "," in v else v for k, v in options.assignments(settings).items()}
    shape = grids.shape(grid) if grid else None
    sides, lengths = grids.boundary(boundary or ""), grids.extent(extent or "1")
    return problems.create(name, problems.grid_for(name, shape, sides, lengths), chosen)
