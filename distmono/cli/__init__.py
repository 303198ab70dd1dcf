"""The `distmono` command: argument parsing and display, nothing else.

Each module of `commands` and `suites` defines a typer function named `command`, and keeps its
slow imports inside that function so that `--help` answers at once.
"""

import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import typer

from distmono.cli import commands, display, suites
from distmono.core.errors import InputError, RayTooSlow, StorageBusy

_DESCRIPTION = """Solve one PDE thousands of times.

\b
Examples:
  distmono run family --out runs/family
  distmono train pairs.npz --out model
  distmono solve fields.npz --problem darcy --out u.npz
"""


def _group(package: ModuleType, description: str) -> typer.Typer:
    app = typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in pkgutil.iter_modules(package.__path__):
        command = import_module(f"{package.__name__}.{module.name}").command
        app.command(module.name.replace("_", "-"))(_alone_on_its_output(command))
    return app


def _alone_on_its_output(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def locked(**options: Any) -> None:
        from distmono.files import sole_writer

        with sole_writer(options["out"]) if options.get("out") else nullcontext():
            command(**options)

    return locked


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 done, 1 failed, 2 bad input, 3 some system did not converge."""
    app = _group(commands, _DESCRIPTION)
    app.add_typer(_group(suites, "Run a benchmark suite."), name="bench")
    terminated = False

    def terminate(number: int, frame: object) -> None:
        """Unwind as on Ctrl-C, so that Ray stops and unfinished files are removed."""
        nonlocal terminated
        terminated = True
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        with display.remarks():
            app(arguments, prog_name="distmono")
    except InputError as error:
        display.note(f"error: {error}")
        sys.exit(2)
    except (StorageBusy, RayTooSlow) as error:
        display.note(f"error: {error}")
        sys.exit(1)
    except MemoryError as error:
        display.note(f"error: out of memory. {error}")
        sys.exit(2)
    except SystemExit as stop:
        sys.exit(128 + signal.SIGTERM if terminated and stop.code else stop.code)
    finally:
        signal.signal(signal.SIGTERM, previous)
