from typing import Annotated

import typer

from distmono.cli import display, grids, options


def command(
    problem: Annotated[
        str,
        typer.Argument(
            help="darcy, darcy-benchmark, poisson, screened-poisson, helmholtz, transport, "
            "burgers or corrosion."
        ),
    ],
    samples: Annotated[int, typer.Option(min=1, help="How many.")],
    out: Annotated[str, typer.Option(help="A .parquet, .h5, .npz or .mat file.")],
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
    device: options.Device = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a data set of random inputs and their checked solutions.

    \b
    Example:
      distmono generate darcy --grid 65x65 --samples 1000 --out darcy.parquet
    """
    from distmono import files, problems
    from distmono.pipelines import generation
    from distmono.work.local_runner import LocalRunner

    chosen = {k: v.split(",") if "," in v else v for k, v in options.assignments(settings).items()}
    shape = grids.shape(grid) if grid else None
    sides, lengths = grids.boundary(boundary or ""), grids.extent(extent or "1")
    source = problems.create(problem, problems.grid_for(problem, shape, sides, lengths), chosen)
    files.check_writable_format(out)
    options.check_output(out, overwrite)
    if address is None and len(generation.seeded_counts(source, samples, seed)) == 1:
        # One task ends sooner than Ray could start.
        generation.generate(source, samples, seed, out, LocalRunner())
    else:
        with options.connect(address) as runner:
            generation.generate(source, samples, seed, out, runner)
    display.say(f"Wrote {samples} samples of {problem} to {files.storage.shown(out)}")
