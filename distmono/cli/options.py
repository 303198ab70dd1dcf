"""Options and checks that several commands share. Use one as `address: options.Address = None`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from distmono.cli import display
from distmono.core.errors import InputError

if TYPE_CHECKING:
    from distmono.work.runner import Runner

NOT_CONVERGED = 3
"""The exit status when results are written but some system missed its tolerance."""

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]
ReportFolder = Annotated[str, typer.Option(help="The folder for results.csv and report.html.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]
Address = Annotated[str | None, typer.Option(help="A running Ray cluster, as HOST:PORT or auto.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Most workers at once. Default: as many as fit.")
]
MemoryMb = Annotated[
    float | None, typer.Option(help="Most MiB of experts in memory. Default: no limit.")
]
NoField = Annotated[
    bool, typer.Option("--no-field", help="For a family: keep only its outputs, not the fields.")
]
Gpus = Annotated[
    float | None,
    typer.Option(min=0, help="GPUs a worker: 1, a share such as 0.25, or 0. Default: 1 if any."),
]


def _use_device(context: typer.Context, name: str) -> str:
    if name != "auto":
        from distmono.core import devices

        context.with_resource(devices.using(name))
    return name


Device = Annotated[
    str, typer.Option(callback=_use_device, help="auto, cpu, cuda (every GPU) or cuda:N.")
]
"""The --device option. A command need not read it: while it runs, "auto" means this device."""


def assignments(texts: list[str] | None) -> dict[str, str]:
    """The values of a repeated `--set NAME=VALUE`, as text."""
    if bad := [text for text in texts or [] if "=" not in text]:
        raise InputError(f"--set takes NAME=VALUE, not {bad[0]!r}")
    return dict(text.split("=", 1) for text in texts or [])


def check_output(path: str, overwrite: bool) -> None:
    """Refuse, before any work, to replace a file or a folder that is not empty."""
    from distmono import files
    from distmono.files.storage import shown

    if not overwrite and files.exists(path) and (not files.is_folder(path) or files.listdir(path)):
        raise InputError(f"{shown(path)} exists; choose another --out, or add --overwrite")


def check_report_folder(path: str, overwrite: bool) -> None:
    """Like `check_output`, for a benchmark. Even `overwrite` replaces only an earlier report."""
    from distmono.job import report

    report.check_replaceable(path)
    check_output(path, overwrite)


@contextmanager
def connect(
    address: str | None,
    storage: str | None = None,
    gpus: float | None = None,
    workers: int | None = None,
) -> "Iterator[Runner]":
    """Yield a `Runner` from `runtime.connect` that shows its progress."""
    from distmono import runtime

    with (
        display.progress() as progress,
        runtime.connect(
            address, storage=storage, progress=progress, gpus=gpus, workers=workers
        ) as runner,
    ):
        yield runner
