"""What the headings of a table's columns mean: arrays, places in them, labels and notes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distmono.core.errors import InputError

_UNIT = re.compile(r"(?<=[\d\s\])])[(\[](?:-|%|(?=[^(\[]*[^\W\d_])[^(\[]*)[)\]]$")
_UNIT_AFTER_A_NAME = re.compile(r"(\s+|(?![(\[]\d+[)\]]))[(\[].*[)\]]$")
_COORDINATE = re.compile(r"\d\.\d|\d,\d+$|[\W_]-\d|%")
_LABEL = re.compile(
    r"(run|case|sample|design|trial|row|node|dof)( ?(id|idx|index|no|nr|num|number))?"
    r"|(\w+ )*(id|idx)|index|no|nr|unnamed \d+|index level \d+"
)
_NOTE = re.compile(r"(\w+ )*(note|comment|remark|description|name|label|date|timestamp)s?")


class ColumnTable(NamedTuple):
    """Columns of numbers or of text, each (rows,), in the file's order. A heading may be empty."""

    headings: list[str]
    columns: list[np.ndarray]

    def numbers(self, places: list[int]) -> np.ndarray:
        """The columns at `places` as an array, (rows, places), or (rows,) if there is one."""
        chosen = [self.columns[place] for place in places]
        return chosen[0] if len(chosen) == 1 else np.column_stack(chosen)

    def arrays(self) -> dict[str, list[int]]:
        """Group the numeric columns by name, as x0 and x1 make x, each in the order of its indices.

        Columns without a name make the array "".
        """
        groups: dict[str, list[int]] = {}
        spellings: dict[str, str] = {}
        for place, (heading, column) in enumerate(zip(self.headings, self.columns, strict=True)):
            if column.dtype.kind != "U":
                name = array_name(heading)
                groups.setdefault(spellings.setdefault(name.casefold(), name), []).append(place)
        for places in groups.values():
            endings = {place: _ending(self.headings[place]) for place in places}
            if not any(map(_COORDINATE.search, endings.values())):  # x_0.25 has no index.
                places.sort(key=lambda place: indices(self.headings[place]))
        return groups

    def in_order(self, places: list[int]) -> list[int]:
        """Order the columns at `places` for a caller that matches them to things by position.

        One array that is numbered throughout, as k2, k1, k3 is, goes by its indices. Otherwise the
        file's order holds, and indices that contradict it are refused. A number above the count of
        columns is no index but part of a name, as in S355.
        """
        wanted = set(places)
        for own in self.arrays().values():
            if own == sorted(own) or not wanted.issuperset(own):
                continue
            numbers = [indices(self.headings[place]) for place in own]
            counting = [[[start + i] for i in range(len(places))] for start in (0, 1)]
            if numbers in counting:
                return own
            if any(index and index[0] <= len(places) for index in numbers):
                listed = ", ".join(self.headings[place] for place in sorted(own)[:8])
                raise InputError(
                    f"the columns {listed} may go by their places or by their numbers; put them "
                    "in the order that is meant, and head them w1, w2, ..."
                )
        return places


def places_of(names: Sequence[str], headings: Sequence[str]) -> list[int]:
    """Return the place of each name's heading. Refuse a name that has none, or several.

    The closest spelling wins. A heading may differ from its name by spaces around it, by a unit in
    brackets and, least closely, by its letter case.
    """
    fitting = _fitting(names, headings)
    missing = [name for name in names if not fitting[name]]
    if missing:
        held = ", ".join(heading[:60] for heading in headings[:20]) or "nothing"
        raise InputError(f"there are no values for {', '.join(missing)}; found {held}")
    owners: dict[int, str] = {}
    for name, places in fitting.items():
        if len(places) > 1:
            rivals = " or ".join(repr(headings[place]) for place in places)
            raise InputError(f"{name} may be {rivals}; rename all but one of them")
        owner = owners.setdefault(places[0], name)
        if owner != name:
            raise InputError(f"{headings[places[0]]!r} may be {owner} or {name}; spell it exactly")
    return [fitting[name][0] for name in names]


def count_found(names: Sequence[str], headings: Sequence[str]) -> int:
    """Return how many of the names some heading fits."""
    return sum(map(bool, _fitting(names, headings).values()))


def _fitting(names: Sequence[str], headings: Sequence[str]) -> dict[str, list[int]]:
    """Map each name to the places of its closest headings that fit no other name better."""

    def trimmed(text: str) -> str:
        return unicodedata.normalize("NFKC", text).strip()

    def bare(text: str) -> str:
        return _UNIT_AFTER_A_NAME.sub("", trimmed(text)[:200])

    def caseless(text: str) -> str:
        return bare(text).casefold()

    fitting: dict[str, list[int]] = {name: [] for name in names}
    for spelling in (str, trimmed, bare, caseless):
        unmatched = [name for name in names if not fitting[name]]
        if not unmatched:
            break
        taken = {place for places in fitting.values() for place in places}
        free: dict[str, list[int]] = {}
        for place, heading in enumerate(headings):
            if place not in taken:
                free.setdefault(spelling(heading), []).append(place)
        fitting |= {name: free.get(spelling(name), []) for name in unmatched}
    return fitting


def without_unit(heading: str) -> str:
    """A heading without a unit in brackets: `E` for `E [GPa]`."""
    return _UNIT.sub("", heading).strip()


def array_name(heading: str) -> str:
    """A heading up to its last letter: `x` for `x_0` and for `x[3]`."""
    backwards = without_unit(heading)[::-1]
    return re.sub(r"^[\W_\d]*", "", backwards)[::-1]


def is_label(heading: str) -> bool:
    """Whether a heading, such as `id` or `Case no.`, says that its column numbers the rows."""
    return heading == "#" or bool(_LABEL.fullmatch(_words(heading)))


def is_note(heading: str) -> bool:
    """Whether a heading, such as `Comments`, says that its column describes the rows."""
    return bool(_NOTE.fullmatch(_words(heading)))


def _words(heading: str) -> str:
    return re.sub(r"[\W_]+", " ", heading).strip().lower()


def _ending(heading: str) -> str:
    return without_unit(heading).removeprefix(array_name(heading))


def indices(heading: str) -> list[int]:
    """The numbers after a heading's last letter."""
    return [int(digits) for digits in re.findall(r"\d+", _ending(heading))]
