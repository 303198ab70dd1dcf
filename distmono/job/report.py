"""A benchmark's two outputs: `results.csv` and a self-contained `report.html`."""

import base64
import csv
import html
import io
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from distmono import files
from distmono.core.errors import InputError
from distmono.files.storage import shown

Row = Mapping[str, Any]
Table = list[dict[str, Any]]

PAGE, RESULTS = "report.html", "results.csv"

_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_SIGNATURE = "</h1>\n<p>Written on "
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d8dce0 }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums;
        font-size: 14px; margin: 1rem 0 }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #e6e8eb }
.number { text-align: right; white-space: nowrap }
"""


class Report:
    """A page of headings, paragraphs, tables and figures, in the order they are added."""

    def __init__(self, title: str) -> None:
        self._title = html.escape(title)
        self._parts: list[str] = []

    def extend(self, other: "Report") -> None:
        """Add all that another page has under its title."""
        self._parts += other._parts

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{html.escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{html.escape(text)}</p>")

    def sentence(self, summary: str, *more: str) -> None:
        """Add a line of a job's summary, "topic: finding", as a paragraph without its topic."""
        finding = summary.partition(": ")[2]
        self.text(" ".join([f"{finding[:1].upper()}{finding[1:]}.", *more]))

    def table(self, rows: Sequence[Row]) -> None:
        numeric = {
            name: any(isinstance(row.get(name), int | float) for row in rows)
            for name in columns(rows)
        }

        def line(tag: str, row: Row) -> str:
            cells = []
            for name, is_number in numeric.items():
                style = " class=number" if is_number else ""
                cells.append(f"<{tag}{style}>{html.escape(display(row.get(name)))}</{tag}>")
            return f"<tr>{''.join(cells)}</tr>"

        lines = [line("th", {name: name for name in numeric}), *(line("td", row) for row in rows)]
        self._parts.append(f"<div><table>{''.join(lines)}</table></div>")

    def figure(self, figure: Figure, description: str, dpi: int = 110) -> None:
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=dpi, bbox_inches="tight")
        source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
        self._parts.append(f'<img alt="{html.escape(description)}" src="{source}">')

    def write(self, folder: str, rows: Sequence[Row]) -> None:
        """Write the page, and `rows` as the table of results, into `folder`."""
        table = io.StringIO()
        writer = csv.DictWriter(table, columns(rows), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
        files.write_bytes(files.join(folder, RESULTS), table.getvalue().encode())
        machine = html.escape(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
        page = f"{_HEAD}<title>{self._title}</title><style>{_STYLE}</style>"
        page += f"<h1>{self._title}{_SIGNATURE}{machine}.</p>\n"
        files.write_bytes(files.join(folder, PAGE), (page + "\n".join(self._parts)).encode())


def check_replaceable(folder: str) -> None:
    """Refuse a folder in which a report would replace anything but an earlier report."""
    if files.exists(folder) and not files.is_folder(folder):
        raise InputError(f"{shown(folder)} is a file, but --out takes a folder")
    page = files.join(folder, PAGE)
    text = files.read_bytes(page).decode(errors="replace") if files.exists(page) else ""
    if not (text.startswith(_HEAD) and _SIGNATURE in text):
        check_absent(folder, [PAGE, RESULTS])


def check_absent(folder: str, names: Iterable[str]) -> None:
    """Refuse a folder that has one of these names, which the caller means to write."""
    for name in names:
        if files.exists(files.join(folder, name)):
            raise InputError(
                f"{shown(folder)} holds {name}, which distmono has no record of writing and will "
                "not replace; move it, or choose another --out"
            )


def remove(folder: str) -> None:
    """Remove a report. The page goes last, since it shows that the table is ours."""
    for name in (RESULTS, PAGE):
        files.remove(files.join(folder, name))


def columns(rows: Sequence[Row]) -> list[str]:
    """Every name that some row has, in order of first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row))


def display(value: Any) -> str:
    """A table's cell, with three significant digits or as a whole number."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
    return "" if value is None else str(value)


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
