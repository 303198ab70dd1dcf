import re
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from distmono.cli import display, excerpt, grids, options
from distmono.core.errors import InputError

if TYPE_CHECKING:
    from distmono.core.grid import Grid
    from distmono.files import Excerpt
    from distmono.pipelines.field_file import FieldFile
    from distmono.pipelines.question import Question
    from distmono.solvers import Solution
    from distmono.work.runner import Runner

Source = Annotated[
    str, typer.Argument(metavar="INPUT", help="Fields, a family's parameters, or a sparse matrix.")
]
Out = Annotated[str, typer.Option(help="A .npz, .h5, .parquet, .mat or .csv file.")]
Problem = Annotated[
    str | None,
    typer.Option(help="For fields: darcy, poisson, screened-poisson, helmholtz or transport."),
]
Rhs = Annotated[str | None, typer.Option(help="For a matrix: right-hand sides, (n,) or (n, k).")]
Placement = Annotated[
    str | None,
    typer.Option(
        help="Where points lie: ends, near-end (no far boundary) or centres. "
        "Default: by the file's coordinates, or else ends."
    ),
]
Coefficient = Annotated[
    str | None,
    typer.Option(
        help="The key of a, c or k in INPUT, or its constant value. For an a by axis: kx,ky,kz."
    ),
]
Forcing = Annotated[
    str | None, typer.Option("--f", help="The key of f in INPUT, or its constant value.")
]
OtherFields = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=KEY",
        help="The key or the constant value of any other field, such as boundary_x0=1, "
        "fixed=wells, v_x=2 or u0=start. Repeat it.",
    ),
]
Values = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="FALSE TRUE", help="Darcy: the two values that a mask stands for."),
]
Mean = Annotated[
    str | None, typer.Option(help="Darcy: arithmetic (the default) or harmonic faces.")
]
Model = Annotated[str | None, typer.Option(help="A model folder, used where it saves time.")]
Method = Annotated[
    str,
    typer.Option(
        help="auto; multigrid, transform, direct, factors, mean, aggregation, amg or ilu "
        "alone; or learned, to insist on the model."
    ),
]
Rtol = Annotated[float, typer.Option(help="The relative residual to reach.")]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="For each system.")]
Flux = Annotated[bool, typer.Option("--flux", help="Also write flux_x0 and so on, and flux_fixed.")]
Error = Annotated[
    bool, typer.Option("--error", help="Also write the estimated relative error of what is kept.")
]
Effective = Annotated[
    bool, typer.Option("--effective", help="Darcy: write the effective tensor in place of u.")
]
Times = Annotated[
    str | None,
    typer.Option(
        metavar="T1,T2,...", help="Evolve from u0, zero by default, and write u at these times."
    ),
]
Dt = Annotated[float | None, typer.Option(help="With --times: the longest time step.")]


class _OnGrid(NamedTuple):
    """The options that describe a grid and the fields on it."""

    boundary: str | None
    extent: str | None
    placement: str | None
    coefficient: str | None
    f: str | None
    field: list[str] | None
    values: tuple[float, float] | None
    mean: str | None


def command(
    source: Source,
    out: Out,
    problem: Problem = None,
    rhs: Rhs = None,
    boundary: grids.Boundary = None,
    extent: grids.Extent = None,
    placement: Placement = None,
    coefficient: Coefficient = None,
    f: Forcing = None,
    field: OtherFields = None,
    values: Values = None,
    mean: Mean = None,
    model: Model = None,
    method: Method = "auto",
    rtol: Rtol = 1e-8,
    max_steps: MaxSteps = None,
    no_field: options.NoField = False,
    flux: Flux = False,
    error: Error = False,
    effective: Effective = False,
    times: Times = None,
    dt: Dt = None,
    samples: excerpt.Samples = None,
    stride: excerpt.Stride = 1,
    time: excerpt.Time = None,
    shape: excerpt.Shape = None,
    device: options.Device = "auto",
    address: options.Address = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Solve a batch of systems to a verified tolerance.

    Writes u, a family's outputs, status, residual, steps and method. Exits with 3 if some system
    did not converge.

    \b
    Examples:
      distmono solve fields.npz --problem darcy --out u.npz
      distmono solve masks.pt --problem darcy --values 1 19 --f 50 --out u.h5
      distmono solve rock.h5 --problem darcy --coefficient kx,ky,kz --f 0 \\
        --boundary dirichlet,neumann,neumann --field boundary_x0=1 --flux --out u.h5
      distmono solve matrix.mtx --rhs b.npy --out u.npz
      distmono solve weights.csv --model runs/plate/model --out u.npz
      distmono solve parameters.csv --model runs/plate/model --no-field --out outputs.csv
    """
    if problem == "membrane" or (model and not problem and not rhs):
        problem = "family"
    if (problem is None) == (rhs is None):
        raise InputError("give either --problem, for a file of fields, or --rhs, for a matrix")
    cut = excerpt.of(source, samples, stride, time, shape)
    on_grid = _OnGrid(boundary, extent, placement, coefficient, f, field, values, mean)
    is_cut = cut != type(cut)(source)
    if rhs and (is_cut or any(on_grid) or flux or effective):
        raise InputError("a matrix has no grid or fields; leave out the options that describe them")

    from distmono import files
    from distmono.model.model import load
    from distmono.pipelines.file_solves import solve_matrix
    from distmono.pipelines.question import Question
    from distmono.work.local_runner import LocalRunner

    files.check_writable_format(out)
    options.check_output(out, overwrite)
    loaded = load(model) if model else None
    question = Question(
        rtol=rtol,
        method=method,
        max_steps=max_steps,
        model=loaded,
        field=not no_field,
        flux=flux,
        error=error,
        effective=effective,
        times=_times(times),
        dt=dt,
    )
    question.check_field(loaded.problem if loaded and problem == "family" else None)
    with ExitStack() as stack:

        def start_runner() -> "Runner":
            if address is None:
                return LocalRunner(stack.enter_context(display.progress()))
            return stack.enter_context(options.connect(address, storage=model))

        if problem is None:
            record = solve_matrix(source, str(rhs), question, out, start_runner())
        else:
            record = _solve_problem(problem, cut, on_grid, question, out, start_runner)
    _report(record, out)


def _solve_problem(
    name: str,
    source: "Excerpt",
    on_grid: _OnGrid,
    question: "Question",
    out: str,
    start_runner: Callable[[], "Runner"],
) -> "Solution":
    """Solve the problem `name` for the fields in a file. The runner starts once they are found."""
    from distmono import files, problems
    from distmono.pipelines.file_solves import solve_arrays, solve_family, solve_fields

    of_model: Any = getattr(question.model, "problem", None)
    if name == "family" and not isinstance(of_model, problems.Family):
        raise InputError("give --problem for a file of fields, or a family's --model for weights")
    kind = problems.find(name)
    if not hasattr(kind, "system"):
        raise InputError(f"{name} has no linear system to solve; use train and predict")
    if not problems.has_grid(kind):
        if any(on_grid):
            raise InputError(f"{name} has no grid; leave out the options that describe one")
        problem = of_model if type(of_model) is kind else problems.create(name, None, {})
        solve = solve_family if isinstance(problem, problems.Family) else solve_arrays
        return solve(source, problem, question, out, start_runner())
    source = replace(source, pairs=False)
    with files.open_arrays(replace(source, samples=None)) as data:
        fields = _fields(source, data, kind, on_grid, question)
        grid = _grid(fields, kind, on_grid)
        if grid.ndim == 1 and len(fields.samples) > 2 and source.shape is None:
            both = f"{len(fields.samples)}x{fields.stored.shape[0]}"
            display.note(f"If that is one 2D field, add --shape {both}.")
        given = {"values": on_grid.values, "mean": on_grid.mean}
        problem = problems.create(name, grid, {key: one for key, one in given.items() if one})
        return solve_fields(fields, problem, question, out, start_runner())


def _fields(
    source: "Excerpt", data: Any, kind: Any, on_grid: _OnGrid, question: "Question"
) -> "FieldFile":
    """Find in the open file the fields that the problem and the question need."""
    from distmono.pipelines.field_file import FieldFile
    from distmono.pipelines.question import DATA

    f = on_grid.f or ("0" if question.effective else None)
    sources = _sources(kind, data.shapes, on_grid.coefficient, f, on_grid.field or [])
    of_time = ("u0", "capacity") if question.times is None else ()
    unused = [name for name in of_time if name in sources]
    if unused:
        raise InputError(f"{' and '.join(unused)} would go unused without --times and --dt")
    optional = [] if question.effective else [name for name in DATA if name not in of_time]
    return FieldFile(source, data, kind, sources, optional)


def _grid(fields: "FieldFile", kind: Any, on_grid: _OnGrid) -> "Grid":
    """Build the grid from the options and the file, and say what was taken from where."""
    from distmono import files
    from distmono.files.coordinates import by

    stored = fields.stored
    sides = grids.boundary(on_grid.boundary or getattr(kind, "default_boundary", "dirichlet"))
    extent = grids.extent(on_grid.extent) if on_grid.extent else None
    with files.about(fields.path):
        placement = stored.placement(on_grid.placement)
        grid = stored.grid(sides, extent, placement)
    taken = ", ".join(f"{name} from {key}" for name, key in fields.keys.items())
    along = f" along {', '.join(stored.roles)}" if all(stored.roles) else ""
    display.note(f"{len(fields.samples)} systems on {by(stored.shape)} points{along}, with {taken}")
    display.note(f"{grid.ndim}D, extent {grid.extent}, placement {placement}")
    return grid


def _report(record: "Solution", out: str) -> None:
    from distmono.files.storage import shown
    from distmono.solvers.solution import complaint

    display.say(f"Wrote {shown(out)}: {record}")
    if not record.converged.all():
        display.note(complaint(record.status))
        raise typer.Exit(options.NOT_CONVERGED)


def _sources(
    kind: Any, stored: Container[str], coefficient: str | None, f: str | None, others: list[str]
) -> dict[str, str]:
    """Map the flat name of each field that the options give to its key in the file or its value."""
    from distmono.pipelines.question import DATA, PARTS

    sources = {"f": f} if f else {}
    if coefficient:
        sources |= _coefficients(kind, stored, coefficient)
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


def _coefficients(kind: Any, stored: Container[str], text: str) -> dict[str, str]:
    """Map the problem's coefficient, or its part along each axis, to a key or a value."""
    name, parts = kind.fields[0], [part.strip() for part in text.split(",")]
    if name == "f":
        raise InputError(f"{kind.name} has no coefficient")
    if name != "a" or len(parts) not in (2, 3) or text in stored:
        return {name: text}
    if re.fullmatch(r"\d+,\d+(e[+-]?\d+)?", text, re.IGNORECASE):
        raise InputError(f"--coefficient {text} could be one number or two; use decimal points")
    return {f"a_{axis}": part for axis, part in zip("xyz", parts, strict=False)}


def _times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"--times takes numbers and commas, such as 0.1,0.5, not {text!r}"
        ) from None
