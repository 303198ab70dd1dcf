"""A nonlinear problem that a job names as `module:name`."""

import json
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from distmono.core.errors import InputError
from distmono.problems.nonlinear import Nonlinear


def imported(name: str, folder: str, options: Mapping[str, Any]) -> Nonlinear:
    """Import a `Nonlinear`, or a function that returns one for the keywords `options`.

    Its module is installed or lies in `folder`. The result pickles as these three arguments, so a
    worker imports the module for itself, and the user's meshes and solvers need not pickle.
    """
    origin = name, folder, json.dumps(options, sort_keys=True)
    own = _problem(*origin)
    start = _Imported(origin, "start") if callable(own.start) else own.start
    functions = _Imported(origin, "residual"), _Imported(origin, "jacobian")
    return Nonlinear(*functions, start, own.parameters, outputs=own.outputs)


@dataclass(frozen=True)
class _Imported:
    """One of the functions of the problem at `origin`."""

    origin: tuple[str, str, str]
    part: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(_problem(*self.origin), self.part)(*arguments)


@cache
def _problem(name: str, folder: str, options: str) -> Nonlinear:
    keywords = json.loads(options)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"cannot import the problem {name}: {type(error).__name__}: {error}. Its module must "
            f"lie in {folder}, or be installed, on every node"
        ) from error
    if callable(found):
        try:
            found = found(**keywords)
        except Exception as error:
            raise InputError(f"{name} raised {type(error).__name__}: {error}") from error
    elif keywords:
        raise InputError(f"{name} takes no options; name a function that returns the problem")
    if not isinstance(found, Nonlinear):
        raise InputError(f"{name} gives a {type(found).__name__}, not a distmono.Nonlinear")
    return found
