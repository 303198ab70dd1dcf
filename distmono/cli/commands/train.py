import shlex
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any

import typer

from distmono.cli import display, excerpt, options
from distmono.core.errors import InputError


def command(
    data: Annotated[str, typer.Argument(help="A file of inputs and outputs, samples first.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
    leaves: Annotated[
        int | None, typer.Option(min=1, help="Most leaves; splits must help. Default: 16.")
    ] = None,
    expert: Annotated[
        str | None,
        typer.Option(
            help="coefficient, cycle, interpolant, finite-rank, fno, deeponet or neuraloperator. "
            "Default: by trials."
        ),
    ] = None,
    x: Annotated[
        list[str] | None, typer.Option(help="The input's name in DATA; repeat it for several.")
    ] = None,
    y: Annotated[str | None, typer.Option(help="The output's name in DATA.")] = None,
    trajectories: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", help="Fit a time stepper to this array, (samples, times, ...)."
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Fit the best model that this much time allows.")
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Fit this model's experts further to DATA.")
    ] = None,
    parameters: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="An array with no grid: parameters, or a mesh's values."),
    ] = None,
    groups: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="An array of labels, such as each step's trajectory. Samples with one label are "
            "held out together. Default: the runs that the data shows.",
        ),
    ] = None,
    symmetry: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="shift, mirror or swap. Default: those of --problem."),
    ] = None,
    placement: Annotated[
        str | None,
        typer.Option(help="Where points lie: ends, near-end or centres. Default: by the data."),
    ] = None,
    problem: Annotated[
        str | None,
        typer.Option(
            help="The equation behind DATA: its symmetries are used, and `solve --method learned` "
            "starts from the model."
        ),
    ] = None,
    others: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Any other setting in docs/mixture.md, such as valency=2 or options.width=32.",
        ),
    ] = None,
    retrain: Annotated[
        int | None,
        typer.Option(min=0, metavar="LEAF", help="Fit only this leaf of the model --out again."),
    ] = None,
    samples: excerpt.Samples = None,
    stride: excerpt.Stride = 1,
    time: excerpt.Time = None,
    shape: excerpt.Shape = None,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Record training curves there.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    address: options.Address = None,
    workers: options.Workers = None,
    gpus: options.Gpus = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a mixture of neural operators. Repeat a stopped command to carry on.

    \b
    Examples:
      distmono train pairs.npz --out model
      distmono train darcy_421.mat --stride 5 --samples 0:1000 --out model
      distmono train trajectories.h5 --time -1 --leaves 64 --out model
      distmono train trajectories.h5 --trajectories u --seconds 60 --out stepper
    """
    from distmono import files, problems
    from distmono.cli.commands.info import show
    from distmono.core.grid import Grid
    from distmono.mixture.domain import remarks
    from distmono.mixture.training.further import for_model
    from distmono.mixture.training.pairs import open_pairs, workers_can_read
    from distmono.mixture.training.settings import MixtureSettings
    from distmono.mixture.training.stages import prepare
    from distmono.model import fitting
    from distmono.model import folder as model_folder
    from distmono.model.model import Model, load
    from distmono.networks.curves import Recording
    from distmono.work.folders import clear_work

    named: dict[str, Any] = {
        "leaves": leaves,
        "expert": expert,
        "x": x,
        "y": y,
        "placement": placement,
        "parameters": parameters,
        "groups": groups,
        "trajectories": trajectories,
        "seconds": seconds,
        "symmetries": symmetry,
    }
    values: dict[str, Any] = {"seed": seed} | _parsed(others or [])
    values |= {name: value for name, value in named.items() if value not in (None, [])}
    source = excerpt.of(data, samples, stride, time, shape)
    if start and (retrain is not None or problem):
        raise InputError("--start cannot be combined with --retrain or --problem")
    if retrain is not None:
        old = load(out)
        mono, keys = old.mixture(), MixtureSettings.of(**values)
        keys, usual = for_model(keys, mono), (mono.source.keys, mono.target.key)
        with open_pairs(source, keys.x, keys.y, usual, keys.stepping) as pairs:
            for key, part in zip(pairs.x, mono.source.parts, strict=False):
                for remark in remarks(source, pairs.arrays, key, part):
                    display.note(remark)
        fitting.retrain(old, retrain, source, **values).save(out, overwrite=True)
        display.say(f"Fitted leaf {retrain} of {out} again.")
        return

    settings = MixtureSettings.of(**values)
    if files.exists(files.join(out, model_folder.MANIFEST)):
        options.check_output(out, overwrite)
    model_folder.check_replaceable(out, overwrite)
    if start:
        fitting.fit(source, start=load(start), **values).save(out, overwrite=overwrite)
        show(load(out))
        return
    work = _beside(files.absolute(out))
    kind = problems.find(problem) if problem else None
    with ExitStack() as stack:
        # Unless workers are to read the data, bad data is refused before Ray starts.
        connect = cache(lambda: stack.enter_context(options.connect(address, work, gpus, workers)))
        readers = connect() if workers_can_read(source) else None
        declared = getattr(kind, "symmetries", ())
        candidates = prepare(
            source, settings, work, readers=readers, declared=declared, helpers=connect
        )
        own = None
        if kind and problems.has_grid(kind):
            inputs = candidates.survey.source
            grid = inputs.field.grid if inputs.field else inputs.space.grid
            own = Grid(grid.shape, grid.boundary, grid.extent)
        equation = problems.create(problem, own, {}) if problem else None
        mono = candidates.finished(Recording(connect(), tensorboard) if tensorboard else connect())
    Model(mono, problem=equation).save(out, overwrite=overwrite)
    clear_work(work)
    show(load(out))
    display.say(f"\nNext: distmono evaluate {shlex.quote(out)} TEST_DATA")


def _beside(out: str) -> str:
    """Return the path of the work folder. It lies beside `out`, so workers can write to both."""
    base, mark, query = out.partition("?") if "://" in out else (out, "", "")
    return f"{base.rstrip('/')}.distmono-work{mark}{query}"


def _parsed(assignments: list[str]) -> dict[str, Any]:
    from distmono.files.documents import parse_json

    values: dict[str, Any] = {}
    inner: dict[str, Any] = {}
    for name, text in options.assignments(assignments).items():
        try:
            value = parse_json(text, f"--set {name}")
        except InputError:
            raise
        except ValueError:
            value = text
        if name.startswith("options."):
            inner[name.removeprefix("options.")] = value
        else:
            values[name] = value
    if inner:
        values["options"] = inner
    return values
