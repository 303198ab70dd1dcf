"""The figures printed in the router paper, which ours are compared with."""

import csv
from pathlib import Path

# The means of the router paper's Tables 1, 2 and 5 to 9, in thousandths, with "-" for less than
# 0.001. A number in place of a family is the size of an ensemble. The 0.012 of poisson-2d with
# Jacobi is read as mode 5's AUC: as mode 10's final error it would exceed that mode's AUC.
_HEADER, *_ROWS = csv.reader(Path(__file__).with_suffix(".csv").read_text().splitlines())
MEASURES = tuple(_HEADER[3:])

PAPER: dict[tuple[str, str, str], dict[str, float | None]] = {
    (problem, family, method): {
        measure: None if value == "-" else float(f"{value}e-3")
        for measure, value in zip(MEASURES, values, strict=True)
    }
    for problem, family, method, *values in _ROWS
}
"""The router paper's figures by (problem, family or ensemble size, method), in plain units."""


def paper_gain(problem: str, family: str) -> float:
    alone, routed = (PAPER[problem, family, method]["auc"] for method in ("only", "learned"))
    assert alone is not None
    assert routed is not None
    return alone / routed
