"""A table, one sample a line, as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise

import numpy as np

from distmono.core import limits, memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, NamedArrays, cells, in_memory, log, stem
from distmono.files.formats.cells import Line, is_missing, is_number, is_quantity, is_whole
from distmono.files.formats.headings import ColumnTable, array_name, is_label, is_note
from distmono.files.storage import decoded, open_input, shown

KIND = "CSV"

_BYTES_FOR_A_CELL = 100
NO_UNIT = re.compile(r"[(\[]?([-\N{EN DASH}\N{EM DASH}]+|[%°])[)\]]?|\[\]|")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def read(path: str, stack: ExitStack) -> dict[str, Column]:
    """Read a table's numbers as named arrays. Columns headed `x0, x1, ...` form the array `x`."""
    found, arrays = table(path), {}
    groups = found.arrays()
    for name, places in groups.items():
        key = name or stem(path)
        if places != list(range(places[0], places[0] + len(places))):
            order = [found.headings[place] for place in places]
            order = order if len(order) <= 8 else [*order[:8], "..."]
            log.info(f"{shown(path)}: the array {key} is the columns {', '.join(order)}")
        arrays[key] = in_memory(found.numbers(places))
    texts = [heading for heading, c in zip(*found, strict=True) if heading and c.dtype.kind == "U"]
    if texts:
        log.info(f"{shown(path)}: passed over the text under {', '.join(texts)}")
    return arrays


def writer(path: str) -> AbstractContextManager[Callable[[NamedArrays], None]]:
    from distmono.files.formats import csv_writer  # It needs Arrow, which reading may not.

    return csv_writer.writer(path)


def table(path: str) -> ColumnTable:
    text = text_of(path)
    try:
        return _parse(text, path)
    except InputError as error:
        raise InputError(f"{shown(path)}, {error}") from error


def text_of(path: str) -> str:
    with open_input(path) as file:
        size = file.seek(0, 2)
        limits.CSV_BYTES.check(size, shown(path))
        memory.require(8 * size, f"reading {shown(path)}")
        file.seek(0)
        return decoded(file.read())


def _parse(text: str, path: str) -> ColumnTable:
    everything, delimiter = split(text)
    lines = [line for line in everything if line.cells and not is_comment(line)]
    if not lines:
        return ColumnTable([], [])
    header, rows = _header_and_rows(lines, delimiter)
    headings = _headings(header, rows, delimiter)
    texts = _text_columns(headings, rows) if header else []
    numeric = sorted(set(range(len(headings))) - set(texts))
    values = cells.numbers(rows, numeric)
    has_index = header is not None and not headings[0]
    counters = {0} if has_index else set()
    counters |= {place for place in numeric if is_label(headings[place])}
    cells.refuse_grouping_points(rows, [p for p in numeric if p not in counters], delimiter)
    refuse_lost_rows(everything, rows, texts)
    if not header:
        _refuse_numeric_header(rows, values, stem(path))
        if delimiter == "," and len(headings) == 2:
            cells.refuse_decimal_commas(rows)
    log.info(f"{shown(path)}: {_account(everything, header, rows, len(headings))}")
    columns = dict(zip(numeric, values.T, strict=True))
    for place in texts:
        notes = [row.cell(place) for row in rows]
        memory.require(4 * len(notes) * max(map(len, notes)), f"column {place + 1}")
        columns[place] = np.array(notes)
    kept = range(int(has_index), len(headings))
    return ColumnTable([headings[place] for place in kept], [columns[place] for place in kept])


def split(text: str) -> tuple[list[Line], str]:
    """Split the text into lines of cells, and return them with the delimiter."""
    memory.require(_BYTES_FOR_A_CELL * sum(map(text.count, ",;\t| \n")), "reading its cells")
    text = text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    delimiter = _delimiter(text)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines, number = [], 1
    for raw in reader:
        if reader.line_num > number and any(re.search(r"\n[-+.]*\d", cell) for cell in raw):
            raise InputError(f"line {number}: a quotation mark is not closed on its line")
        filled = [cell.strip() for cell in raw]
        while filled and not filled[-1]:
            filled.pop()
        lines.append(Line(number, filled, len(raw)))
        number = reader.line_num + 1
    return lines, delimiter


def _delimiter(text: str) -> str:
    """Infer the delimiter from the last line that has a digit and is not a comment."""
    backwards = (line.strip(" ") for line in reversed(text.splitlines()))
    last = next((x for x in backwards if x.lstrip()[:1] != "#" and re.search(r"\d", x)), "")
    # A mark inside a note parts no numbers.
    last = re.sub(r'"([^"]*)"', lambda quoted: "0" if is_number(quoted[1]) else "text", last)
    marks = [mark for mark in ";\t|, " if mark in last.strip()]
    parting = [mark for mark in marks if any(is_number(x.strip()) for x in last.split(mark))]
    if "," in marks and re.search(r"\d +[+-]?(?!\d{3}\b)\d", last):  # 1,5 2,5 but not 1 234,5
        with_commas = [word for word in last.split() if "," in word]
        if marks[0] == "," and all(is_number(x) and x.count(",") == 1 for x in with_commas):
            return " "
    if marks and marks[0] in ";\t|" and not re.search(r"[^\W\d_eE]", last):  # There is no note.
        return marks[0]
    preferred = [mark for mark in parting if mark != " "] or marks
    return preferred[0] if preferred else ","


def is_comment(line: Line) -> bool:
    first = line.cells[0]
    if first.startswith("```"):  # The table was copied from Markdown with its fence.
        return True
    if first[:1] != "#":
        return False
    is_ruler = len(line.cells) == 1 and not any(map(str.isalpha, first))
    is_error = is_missing(first) and bool(re.search("[/!?]", first))
    return first == "#" or is_ruler or not (is_error or _is_sample(line))


def _is_title(line: Line, following: Line) -> bool:
    """Whether a line is a title: mostly words, with a number, and followed by an empty line.

    A title may have as many words as the table has columns.
    """
    words = sum(c[:1].isalpha() and not is_number(c) and not is_missing(c) for c in line.cells)
    stands_apart = following.number > line.number + 1
    return stands_apart and bool(line.numeric_places()) and 2 * words > len(line.cells)


def _is_sample(line: Line) -> bool:
    return all(is_number(cell) or is_missing(cell) for cell in line.cells)


def _starts_table(line: Line, last: Line) -> bool:
    """Whether a line is meant as a sample, even a faulty one, and not as a title or a header."""
    numeric, wanted = line.numeric_places(), last.numeric_places()
    if len(line.cells) == len(last.cells) and (numeric or _is_sample(line)):
        return True
    if not numeric:
        return False
    return numeric[0] == 0 or _is_sample(line) or numeric == wanted


def _header_and_rows(lines: list[Line], delimiter: str) -> tuple[Line | None, list[Line]]:
    """Find the header, if there is one, and the samples. Titles and units are passed over."""
    if delimiter == " " and len(lines) > 1 and _is_title(*lines[:2]):
        lines = lines[1:]
    last = next((line for line in reversed(lines) if line.numeric_places()), None)
    if last is None:
        raise InputError(
            f"line {lines[-1].number}: {lines[-1].cells[-1][:60]!r} is not a plain real "
            "number, nor is any other cell, so the file holds no arrays"
        )
    first = next(i for i, line in enumerate(lines) if _starts_table(line, last))
    if first and all(map(NO_UNIT.fullmatch, lines[first].cells)):
        header = _header(lines[: first + 1], lines[first + 1 :], delimiter)
        if header == lines[first - 1]:
            return header, lines[first + 1 :]
    rows = lines[first:]
    header = _header(lines[:first], rows, delimiter)
    if not header and not rows[0].cells[0] and cells.count_up(rows[0].cells[1:]) and len(rows) > 1:
        return rows[0], rows[1:]  # pandas, with an index
    return header, rows


def _header(above: list[Line], rows: list[Line], delimiter: str) -> Line | None:
    """Pick the header from the lines above the samples. Under it there may be a line of units."""
    widest = max(len(row.cells) for row in rows)
    numeric = rows[0].numeric_places()
    needed = numeric[-1] + 1 if numeric and delimiter != " " else len(rows[0].cells)

    def is_too_wide(line: Line) -> bool:
        if delimiter == " ":
            return len(line.cells) > needed
        return not all(map(is_note, line.cells[widest:]))

    if above:
        _refuse_misfit(above[-1], rows, delimiter)
    full = [line for line in above[-2:] if len(line.cells) >= needed and not is_too_wide(line)]
    for line in full:
        _refuse_mistyped_sample(line, numeric)
    if len(full) == 2:
        upper, lower = full
        stands_apart = lower.number - upper.number > rows[0].number - lower.number
        is_title = widest == 1 or (stands_apart and any(" " in cell for cell in upper.cells))
        if is_title and not all(map(NO_UNIT.fullmatch, lower.cells)):
            del full[0]
    if not full:
        return None
    header = full[0]
    repeats_one_cell = len(header.cells) > 1 and len(set(header.cells)) == 1
    if widest > 1 and repeats_one_cell and len(header.cells[0]) > 1:
        raise InputError(
            f"line {header.number}: {header.cells[0]!r} in every column may be a name or a missing "
            "value; delete the line, or number the names as in x0, x1, ..."
        )
    return header


def _refuse_misfit(line: Line, rows: list[Line], delimiter: str) -> None:
    """Refuse the line above the samples if it looks like a header of the wrong width."""
    names, widest = len(line.cells), max(len(row.cells) for row in rows)
    if widest > 1 and delimiter != " " and not all(map(is_note, line.cells[widest:])):
        raise InputError(
            f"line {rows[0].number}: {widest} values, under more names than that; fill in the "
            "missing ones, or delete their names"
        )
    if names < 2 or names >= widest or not all(is_number(row.cells[-1]) for row in rows):
        return
    if names == widest - 1 and len(rows) > 1 and cells.count_up([row.cells[0] for row in rows]):
        raise InputError(
            f"line {line.number} may be a title, or a header that leaves out the rows' numbers; "
            "start it with #, or put `id` before its names"
        )
    if delimiter == "," and all(is_whole(cell) for row in rows for cell in row.cells):
        raise InputError(
            f"line {rows[0].number}: {len(rows[0].cells)} values, under {names} names. With "
            f"decimal commas, put semicolons between the values; if line {line.number} is a "
            "title, start it with #"
        )


def _refuse_mistyped_sample(line: Line, numeric: list[int]) -> None:
    """Refuse a line of names or units that has something like `1.5 m` over every number."""
    over = [cell for cell in map(line.cell, numeric) if cell]
    if len(over) > 1:  # x 0.25, x 0.5 are coordinates.
        over = ["name" if cell[0].isalpha() else cell for cell in over]
    if over and all(is_quantity(cell) and not re.match(r"\W?1/", cell) for cell in over):
        raise InputError(
            f"line {line.number}: {over[0][:60]!r} may be a name or a mistyped number; write "
            "plain numbers, write names such as x_0.25, or start the line with #"
        )


def _headings(header: Line | None, rows: list[Line], delimiter: str) -> list[str]:
    """A heading for each column. Past the header's end there may be notes, but no numbers."""
    headings = header.cells if header else [""] * len(rows[0].cells)
    takes_notes = header is not None and delimiter != " "
    for row in rows:
        surplus = row.cells[len(headings) :]
        if takes_notes and row.numeric_places() and not any(map(is_quantity, surplus)):
            continue
        if len(row.cells) != len(headings):
            remedy = (
                "With decimal commas, put semicolons between the values"
                if all(map(is_number, row.cells))
                else "If it is no sample, delete it or start it with #"
            )
            raise InputError(
                f"line {row.number}: {len(row.cells)} values, after lines of {len(headings)}. "
                f"{remedy}"
            )
    return headings + [""] * (max(len(row.cells) for row in rows) - len(headings))


def _text_columns(headings: list[str], rows: list[Line]) -> list[int]:
    """The places of the columns that hold text, such as names, dates and notes.

    A column that mixes numbers and words is numeric, so that its words are refused.
    """
    texts = []
    for place, heading in enumerate(headings):
        column = [row.cell(place) for row in rows]
        if is_note(heading) and not all(map(is_number, column)):
            texts.append(place)
        elif not any(is_number(cell) and not cells.is_date(cell) for cell in column):
            given = [cell for cell in column if not is_missing(cell)]
            if place == 0 and not heading:  # a margin or labels; a lone word may start sums
                is_text = all(column) or not any(column)
            else:
                is_text = is_label(heading) or not all(map(is_quantity, given))
            if is_text:
                texts.append(place)
    names = [array_name(heading).casefold() for heading in headings]
    numeric = Counter(names) - Counter(names[place] for place in texts)
    # Words under x1, beside numbers under x0, are a fault in the array x.
    return [place for place in texts if not (names[place] and numeric[names[place]])]


def refuse_lost_rows(lines: list[Line], rows: list[Line], texts: list[int]) -> None:
    """Refuse a line that may or may not be a sample."""
    if all(len(row.cells) == 1 for row in rows):
        empty = {line.number for line in lines if not line.cells}
        gaps = [empty.intersection(range(a.number, b.number)) for a, b in pairwise(rows)]
        if any(gaps) and not all(gaps):  # and so the file is not double-spaced
            raise InputError(
                f"line {min(set().union(*gaps))} is empty, which in a single column may be a "
                "missing value; fill it in, or delete the line"
            )
    may_be_named = lines if 0 in texts else []
    for line in may_be_named:
        if re.match(r"#\d", line.cell(0)) and line.numeric_places() == rows[0].numeric_places():
            raise InputError(
                f"line {line.number} may be a comment, or a sample named {line.cells[0][:60]!r}; "
                "delete the line or its #"
            )
    label = rows[-1].cell(texts[0]) if texts else ""
    if len(rows) > 1 and _SUMMARY.fullmatch(label):
        raise InputError(
            f"line {rows[-1].number}: {label!r} may sum up the other rows; start the line with #, "
            "or give the sample another name"
        )


def _refuse_numeric_header(rows: list[Line], values: np.ndarray, name: str) -> None:
    """Refuse a first row that may be headings, such as the columns' numbers or coordinates."""
    first, width = rows[0], values.shape[1]
    if len(rows) == 1 or (width > 1 and all(cells.count_up(row.cells) for row in rows)):
        return
    whole = [all(map(is_whole, row.cells)) for row in rows]
    stands_out = whole[0] and not any(whole[1:])
    if width == 1:  # pandas' heading, or the count of the values
        may_be_numbers = stands_out and values[0, 0] in (0, len(rows) - 1)
    else:
        counts = cells.count_up(first.cells) and (width > 2 or first.cells[0] in ("0", "1"))
        may_be_numbers = counts or (stands_out and len(set(first.cells)) == width)
    if may_be_numbers:
        raise InputError(
            f"line {first.number} may be data or the columns' numbers; "
            f"delete it, or write its values with decimals, as in {first.cells[0]}.0"
        )
    if width > 3 and _is_evenly_spaced(values[0]) and not _is_evenly_spaced(values[1]):
        raise InputError(
            f"line {first.number} may be data or the columns' coordinates; delete it, or put a "
            f"header above it, such as {array_name(name) or 'x'}0, {array_name(name) or 'x'}1, ..."
        )


def _is_evenly_spaced(values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        steps = np.diff(values)
        return bool((abs(steps - steps[0]) < 0.01 * abs(steps[0])).all())


def _account(lines: list[Line], header: Line | None, rows: list[Line], width: int) -> str:
    """Say which lines were read and which were passed over."""
    used = {row.number for row in rows}
    remark = f"read {len(rows):,} {'row' if len(rows) == 1 else 'rows'} of {width:,}"
    if header:
        used.add(header.number)
        remark += f", named by line {header.number}"
    if passed := [line.number for line in lines if line.width and line.number not in used]:
        more = f" and {len(passed) - 20:,} more" if len(passed) > 20 else ""
        numbers = ", ".join(map(str, passed[:20]))
        remark += f"; passed over line{'s' if len(passed) > 1 else ''} {numbers}{more}"
    return remark
