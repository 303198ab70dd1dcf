"""The largest size of each kind that distmono accepts. docs/formats.md lists them for users.

A limit refuses a mistyped or damaged number at once. Whether a size below its limit fits on this
machine is a separate question, which `memory.require` answers.
"""

from typing import NamedTuple

from distmono.core.errors import InputError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, what: str) -> None:
        if count > self.most:
            raise InputError(f"{what} has {count:,} {self.unit}; the limit is {self.most:,}")


GRID_POINTS = Limit(2**31 - 1, "points")
MATRIX_ROWS = Limit(500_000_000, "rows or columns")
MATRIX_ENTRIES = Limit(2**31 - 1, "entries")
ARRAYS = Limit(100_000, "arrays and groups")
GROUP_DEPTH = Limit(100, "levels of groups")
SAMPLES = Limit(10**9, "samples")
LAYERS = Limit(1000, "layers")
WIDTH = Limit(100_000, "units")
NESTING = Limit(100, "levels of nesting")
ALIASED = Limit(1_000_000, "characters repeated by aliases")
PARAMETERS = Limit(1024, "parameters")
FORMULA_LENGTH = Limit(1000, "characters")
CSV_BYTES = Limit(2**31, "bytes")
CSV_COLUMNS = Limit(16_384, "columns")
