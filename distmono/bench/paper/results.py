"""Tables of results: ours beside the router paper's, and each measured figure beside its target."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from distmono.bench.paper.published import MEASURES, PAPER, paper_gain
from distmono.bench.paper.trials import Record

_ORACLE_RATIO = 1.25
_LARGEST_GAP = 1e-6
_LEAST_GAIN = {"screened-2d": 10.0}  # where the paper gained nothing


class Results:
    """The trials' records, each extended by its gain and by the router paper's figures, if any."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = list(records)
        for record in self.records:
            same = {name: record[name] for name in ("case", "family", "forcing")}
            for alone in self.where(method="only", **same):
                record["gain"] = alone["auc"] / record["auc"]
            printed = self.published(record)
            record |= {f"paper_{name}": printed[name] for name in MEASURES if name in printed}

    @staticmethod
    def published(record: Record) -> dict[str, float | None]:
        group = str(record["correctors"]) if record["case"] == "ensemble" else record["family"]
        key = record["problem"], group, record["method"]
        return PAPER.get(key, {}) if record["forcing"] == "paper" else {}

    def where(self, **wanted: Any) -> list[Record]:
        """Return the records that match `wanted`.

        By default they have the paper's forcing and are not controls.
        """
        wanted = {"forcing": "paper", "control": False} | wanted
        return [r for r in self.records if all(r[name] == v for name, v in wanted.items())]

    def cells(self, **wanted: Any) -> list[dict[str, Record]]:
        """Return, for each router of the paper's Table 1, its records by method."""
        return [
            {r["method"]: r for r in self.where(case=own["case"], family=own["family"], **wanted)}
            for own in self.where(method="learned", **wanted)
            if own["case"] != "ensemble"
        ]

    def rows(self) -> list[Record]:
        """Return the rows of results.csv.

        A suffix on the method's name marks a control's network, or a forcing that is not the
        paper's.
        """
        rows = []
        for record in self.records:
            suffix = f"-{record['network']}" if record["control"] else ""
            suffix += "" if record["forcing"] == "paper" else f"-{record['forcing']}"
            first = {"case": record["case"], "family": record["family"]}
            first |= {"method": record["method"] + suffix}
            rest = {k: v for k, v in record.items() if k not in (*first, "history", "control")}
            rows.append(first | rest)
        return rows

    def headline(self) -> list[Record]:
        """Return a table of the gains with the paper's DeepONet, beside the published gains.

        If the preset uses another network, the last column has that network's gain.
        """
        control = self.cells(control=True)
        others = {(r["case"], r["family"]): r for r in self.where(method="learned") if control}
        rows = []
        for cell in control or self.cells():
            learned = cell["learned"]
            row = {"problem": learned["problem"], "family": learned["family"]}
            row["paper's gain"] = paper_gain(learned["problem"], learned["family"])
            row |= {f"gain with {learned['network']}": learned["gain"]}
            row |= {f"{name}'s": cell[name]["gain"] for name in ("hints", "once", "oracle")}
            if other := others.get((learned["case"], learned["family"])):
                row[f"gain with {other['network']}"] = other["gain"]
            rows.append(row)
        return rows

    def targets(self) -> list[Record]:
        rows = []

        def add(target: str, where: str, figure: float, limit: float, least: bool = False) -> None:
            met = figure >= limit if least else figure <= limit
            rows.append(
                {"target": target, "where": where, "figure": figure}
                | {"limit": f"{'>=' if least else '<='} {limit:.3g}", "met": "yes" if met else "NO"}
            )

        for cell in self.cells():
            learned, alone = cell["learned"], cell["only"]
            key = learned["problem"], learned["family"]
            where = ", ".join(key)
            for measure in ("error", "auc"):
                if theirs := alone.get(f"independent_{measure}"):
                    target = f"classical {measure}: relative gap to a separate implementation"
                    add(target, where, abs(alone[measure] / theirs - 1), _LARGEST_GAP)
            least = max(2 * paper_gain(*key), _LEAST_GAIN.get(key[0], 0))
            add("gain", where, learned["gain"], least, least=True)
            for other, limit in (("oracle", _ORACLE_RATIO), ("hints", 1), ("once", 1)):
                add(f"learned AUC / {other} AUC", where, learned["auc"] / cell[other]["auc"], limit)
        for fewer, more in pairwise(self.where(case="ensemble", method="learned")):
            if fewer["problem"] == more["problem"]:
                where = f"{more['problem']}, {more['correctors']} correctors"
                add("AUC / AUC with one corrector fewer", where, more["auc"] / fewer["auc"], 1)
        order = list(dict.fromkeys(row["target"] for row in rows))
        return sorted(rows, key=lambda row: order.index(row["target"]))
