import re
from collections.abc import Container
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from distmono.cli import display, excerpt, grids, options
from distmono.core.errors import InputError


def command(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="Fields, samples first; or a sparse matrix.")
    ],
    out: Annotated[str, typer.Option(help="A .npz, .h5, .parquet or .mat file.")],
    problem: Annotated[
        str | None,
        typer.Option(help="For fields: darcy, poisson, screened-poisson, helmholtz or transport."),
    ] = None,
    rhs: Annotated[
        str | None, typer.Option(help="For a matrix: right-hand sides, (n,) or (n, k).")
    ] = None,
    boundary: grids.Boundary = None,
    extent: grids.Extent = None,
    placement: Annotated[
        str | None,
        typer.Option(
            help="Where points lie: ends, near-end (no far boundary) or centres. "
            "Default: by the file's coordinates, or else ends."
        ),
    ] = None,
    coefficient: Annotated[
        str | None,
        typer.Option(
            help="The key of a, c or k in INPUT, or its constant value. For an a by axis: kx,ky,kz."
        ),
    ] = None,
    f: Annotated[
        str | None, typer.Option("--f", help="The key of f in INPUT, or its constant value.")
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=KEY",
            help="The key or the constant value of any other field, such as boundary_x0=1, "
            "fixed=wells, v_x=2 or u0=start. Repeat it.",
        ),
    ] = None,
    values: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="FALSE TRUE", help="Darcy: the two values that a mask stands for."),
    ] = None,
    mean: Annotated[
        str | None, typer.Option(help="Darcy: arithmetic (the default) or harmonic faces.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model folder, used where it saves time.")
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="auto; multigrid, transform, direct, factors, mean, aggregation, amg or ilu "
            "alone; or learned, to insist on the model."
        ),
    ] = "auto",
    rtol: Annotated[float, typer.Option(help="The relative residual to reach.")] = 1e-8,
    max_steps: Annotated[int | None, typer.Option(min=1, help="For each system.")] = None,
    flux: Annotated[
        bool, typer.Option("--flux", help="Also write flux_x0 and so on, and flux_fixed.")
    ] = False,
    error: Annotated[
        bool, typer.Option("--error", help="Also write an estimate of u's relative error.")
    ] = False,
    effective: Annotated[
        bool, typer.Option("--effective", help="Darcy: write the effective tensor in place of u.")
    ] = False,
    times: Annotated[
        str | None,
        typer.Option(
            metavar="T1,T2,...", help="Evolve from u0, zero by default, and write u at these times."
        ),
    ] = None,
    dt: Annotated[float | None, typer.Option(help="With --times: the longest time step.")] = None,
    samples: excerpt.Samples = None,
    stride: excerpt.Stride = 1,
    time: excerpt.Time = None,
    shape: excerpt.Shape = None,
    device: options.Device = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Solve a batch of systems to a verified tolerance.

    Writes u, status, residual, steps and method. Exits with 3 if some system did not converge.

    \b
    Examples:
      distmono solve fields.npz --problem darcy --out u.npz
      distmono solve masks.pt --problem darcy --values 1 19 --f 50 --out u.h5
      distmono solve rock.h5 --problem darcy --coefficient kx,ky,kz --f 0 \\
        --boundary dirichlet,neumann,neumann --field boundary_x0=1 --flux --out u.h5
      distmono solve matrix.mtx --rhs b.npy --out u.npz
      distmono solve weights.csv --model runs/plate/model --out u.npz
    """
    problem = "family" if problem == "membrane" or (model and not (problem or rhs)) else problem
    if (problem is None) == (rhs is None):
        raise InputError("give either --problem, for a file of fields, or --rhs, for a matrix")
    cut = excerpt.of(source, samples, stride, time, shape)
    if rhs and (
        cut != type(cut)(source)
        or any((boundary, extent, placement, coefficient, f, field, values, mean, flux, effective))
    ):
        raise InputError("a matrix has no grid or fields; leave out the options that describe them")

    from distmono import files, problems
    from distmono.core.runner import Runner
    from distmono.files.local_runner import LocalRunner
    from distmono.model.model import load
    from distmono.problems import file_solves
    from distmono.problems.field_file import FieldFile
    from distmono.problems.question import DATA, Question
    from distmono.solvers.solution import complaint

    files.check_writable_format(out)
    options.check_output(out, overwrite)
    loaded = load(model) if model else None
    settings = Question(rtol, method, max_steps, loaded, flux, error, effective, _times(times), dt)
    model_problem = getattr(loaded, "problem", None)
    with ExitStack() as stack:

        def runner() -> Runner:
            if address is None:
                return LocalRunner(stack.enter_context(display.progress()))
            return stack.enter_context(options.connect(address, storage=model))

        if rhs is not None:
            record = file_solves.solve_matrix(source, rhs, settings, out, runner())
        elif problem == "family" and not isinstance(model_problem, problems.Family):
            raise InputError(
                "give --problem for a file of fields, or a family's --model for weights"
            )
        elif not hasattr(kind := problems.find(problem or ""), "system"):
            raise InputError(f"{problem} has no linear system to solve; use train and predict")
        elif not problems.has_grid(kind):
            equation: Any = (
                model_problem
                if type(model_problem) is kind
                else problems.create(kind.name, None, {})
            )
            record = file_solves.solve_arrays(cut, equation, settings, out, runner())
        else:
            data = stack.enter_context(files.open_arrays(cut))
            sources = _sources(
                kind, data.shapes, coefficient, f or ("0" if effective else None), field or []
            )
            optional = () if effective else DATA if times else DATA[:3]
            if not times and (unused := {"u0", "capacity"} & set(sources)):
                raise InputError(f"{' and '.join(unused)} would go unused without --times and --dt")
            fields = FieldFile(cut, data, kind, sources, optional)
            sides = grids.boundary(boundary or getattr(kind, "default_boundary", "dirichlet"))
            grid = fields.grid(sides, grids.extent(extent) if extent else None, placement)
            given = {name: value for name, value in [("values", values), ("mean", mean)] if value}
            equation = problems.create(kind.name, grid, given)
            taken = ", ".join(f"{name} from {key}" for name, key in fields.keys.items())
            points = " x ".join(map(str, fields.shape))
            display.note(f"{fields.samples} systems on {points} points, with {taken}")
            display.note(f"{grid.ndim}D, extent {grid.extent}, placement {fields.placement}")
            if grid.ndim == 1 and fields.samples > 2 and shape is None:
                display.note(f"If that is one 2D field, add --shape {fields.samples}x{points}.")
            record = file_solves.solve_fields(fields, equation, settings, out, runner())
    display.say(f"Wrote {files.storage.shown(out)}: {record}")
    if not record.converged.all():
        display.note(complaint(record.status))
        raise typer.Exit(options.NOT_CONVERGED)


def _sources(
    kind: Any, stored: Container[str], coefficient: str | None, f: str | None, others: list[str]
) -> dict[str, str]:
    """Map the flat name of each field that the options give to its key in the file or its value."""
    from distmono.problems.question import DATA, PARTS

    first, sources = kind.fields[0], {"f": f} if f else {}
    if coefficient and first == "f":
        raise InputError(f"{kind.name} has no coefficient")
    if (
        coefficient
        and first == "a"
        and 1 <= coefficient.count(",") <= 2
        and coefficient not in stored
    ):
        if re.fullmatch(r"\d+,\d+(e[+-]?\d+)?", coefficient, re.IGNORECASE):
            raise InputError(
                f"--coefficient {coefficient} could be one number or two; use decimal points"
            )
        keys = [key.strip() for key in coefficient.split(",")]
        sources |= {f"a_{axis}": key for axis, key in zip("xyz", keys, strict=False)}
    elif coefficient:
        sources[first] = coefficient
    known = [*kind.fields, *DATA]
    known += [flat for flat, (name, _) in PARTS.items() if name in known]
    for entry in others:
        name, _, text = (part.strip() for part in entry.partition("="))
        if name.lower() not in known or not text:
            raise InputError(
                f"--field {entry!r} must be NAME=KEY or NAME=NUMBER; the names are"
                f" {', '.join(known)}"
            )
        sources[name.lower()] = text
    return sources


def _times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"--times takes numbers and commas, such as 0.1,0.5, not {text!r}"
        ) from None
