"""A table of numbers, one sample a line."""

import csv
from contextlib import ExitStack

import numpy as np

from distmono.errors import InputError
from distmono.files.formats import Column, in_memory, stem
from distmono.files.storage import read_bytes, shown

KIND = "CSV in UTF-8"


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    reader = csv.reader(read_bytes(path).decode("utf-8-sig").splitlines())
    rows: list[np.ndarray] = []
    for cells in reader:
        if not "".join(cells).strip():
            continue
        where = f"{shown(path)}, line {reader.line_num}"
        try:
            rows.append(np.array(cells, dtype=float))
        except ValueError as error:
            raise InputError(f"{where}: {error}; give only numbers, between commas") from error
        if len(cells) != len(rows[0]):
            raise InputError(f"{where}: {len(cells)} values, after lines of {len(rows[0])}")
    if not rows:
        return {}
    table = np.stack(rows)
    return {stem(path): in_memory(table[:, 0] if table.shape[1] == 1 else table)}
