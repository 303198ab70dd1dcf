"""A `Family`'s parameters or weights, as tables in files and requests hold them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from distmono import files
from distmono.core.arrays import Fields, as_numpy
from distmono.core.errors import InputError
from distmono.files import tables
from distmono.files.formats.headings import count_found
from distmono.files.matrices import split_name
from distmono.problems.family import Family

TABLES = ("weights", "parameters")
"""The names of arrays that hold a row for each sample. No parameter may take them."""


def parameter_names(family: Family) -> tuple[str, ...]:
    return () if family.parameters is None else family.fields


def weights_from(family: Family, given: Any) -> Tensor:
    """The weights for parameters by name, for one of the `TABLES`, or for an array called x."""
    if not isinstance(given, Mapping):
        return family.weights_for(given)
    names = request_names(family, list(given), (*TABLES, "x"))
    if names == parameter_names(family) or names[0] not in given:
        return family.weights_for(given)
    table = given[names[0]]
    if names[0] == "weights":
        return family.checked(table)
    if names[0] == "parameters":
        return family.weighting.weights(family.weighting.table(table))
    return family.weights_for(table)


def request_names(
    family: Family, given: Sequence[str], arrays: Sequence[str] = TABLES
) -> Sequence[str]:
    """The names of the parameters if one is given, or else of the first of `arrays` that is."""
    names = parameter_names(family)
    if count_found(names, [str(name) for name in given]):
        return names
    known = [name for name in arrays if names or name != "parameters"]
    return next(([name] for name in known if name in given), names or ["weights"])


def sample_count(family: Family, fields: Fields) -> int:
    """How many samples a request holds, found before anything is formed from them."""
    names = parameter_names(family)
    if names and names[0] in fields:
        if odd := [name for name in names if fields[name].ndim > 1]:
            shape = fields[odd[0]].shape
            raise InputError(f"{odd[0]} has shape {shape}, but must be a number or a list of them")
        return max(fields[name].size for name in names)
    ((name, table),) = fields.items()
    width = len(names) if names and name != "weights" else family.count
    # With one column, a flat list holds the samples.
    return table.size if width == 1 and table.ndim < 2 else len(np.atleast_2d(table))


def as_table(family: Family, fields: Fields) -> Fields:
    """Check a request's inputs, and return them as one of the `TABLES`."""
    names = parameter_names(family)
    sample_count(family, fields)
    if "parameters" in fields or (names and names[0] in fields):
        return {"parameters": as_numpy(family.weighting.table(fields.get("parameters", fields)))}
    return {"weights": as_numpy(weights_from(family, fields))}


def read_weights(family: Family, source: str | files.Excerpt, keys: Sequence[str] = ()) -> Tensor:
    """Read the weights, (samples, terms), from a file of parameters or of the weights."""
    return read_table(parameter_names(family), source, keys, partial(weights_from, family))


def read_table(
    names: Sequence[str],
    source: str | files.Excerpt,
    keys: Sequence[str],
    checked: Callable[[Any], Tensor],
) -> Tensor:
    """Read the parameters `names`, or else one array, and return what `checked` makes of them.

    `keys` name one array, or else the column of each parameter. Without them, a parameter's column
    is the one of its own name.
    """
    excerpt = source if isinstance(source, files.Excerpt) else files.Excerpt(source)
    path, picked = split_name(excerpt.path)
    excerpt = replace(excerpt, path=path)
    if picked and not keys:
        keys = [picked]
    given: Any
    if keys and len(keys) == len(names) and keys[0] not in TABLES:
        columns = files.read_columns(excerpt, keys)
        given = {name: columns[key] for name, key in zip(names, keys, strict=True)}
    elif len(keys) > 1:
        each = f", or a column for each of {', '.join(names)}" if names else ""
        raise InputError(f"--x must name one array of weights{each}")
    elif keys:
        array = files.read_array(excerpt, "weights", keys[0])
        given = {keys[0]: array} if keys[0] in TABLES else array
    elif names:
        given = _parameters_in(excerpt, names)
    else:
        given = files.read_array(excerpt, "weights")
    with files.about(path):
        return checked(given)


def _parameters_in(excerpt: files.Excerpt, names: Sequence[str]) -> Any:
    try:
        return files.read_columns(excerpt, names)
    except InputError as lacking:
        try:
            found = _one_array(excerpt)
        except InputError:
            found = None
        if found is None:
            raise lacking from None
        return found


def _one_array(excerpt: files.Excerpt) -> Any:
    """One of the `TABLES`, or the file's only array if its columns have no names; else None.

    Columns under other headings are never taken by their places, since one may be misspelt.
    """
    if (table := tables.read_table(excerpt.path)) is not None:
        found = [name for name in TABLES if tables.named(table, name)]
        is_plain = not any(table.headings)
    else:
        with files.open_arrays(excerpt.path) as data:
            found = [name for name in TABLES if name in data.shapes]
            key = data.only_key
            is_plain = key is not None and data.read(key, slice(0)).dtype.names is None
    if found:
        return {found[0]: files.read_array(excerpt, "weights", found[0])}
    return files.read_array(excerpt, "parameters") if is_plain else None
