"""A comparison as people see it: a part for each text, with its groups best first and a colour for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.verdicts.comparison import Comparison

Row = Mapping[str, Any]
"""A row of a comparison, with its Group as `runs`."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333", "#7b4a12")
GREY = "#a3acb7"
_OFF_SCALE = 2


def is_baseline(row: Row) -> bool:
    return bool(row["group"] == row["baseline"])


@dataclass(frozen=True)
class Part:
    """The groups that were scored on one text."""

    comparison: Comparison
    text: str
    rows: list[Row]
    """By rank."""
    colours: dict[str, str]
    """By label, for the groups that lead. The rest are grey."""

    def colour(self, row: Row) -> str:
        return self.colours.get(row["group"], GREY)

    @property
    def chance(self) -> float | None:
        return max((row["chance"] for row in self.rows if row["chance"] is not None), default=None)

    @cached_property
    def charted(self) -> list[Row]:
        """The groups that would not flatten the others in a chart.

        One would if it blew up, or if a run ended at over twice both its first loss and any of the leader's last.
        """

        def is_off_scale(group: Group) -> bool:
            ends = [(run.metrics["growth"] or 0, run.metrics["validation_loss"] or 0) for run in group.completed]
            return any(growth > _OFF_SCALE and loss > _OFF_SCALE * usual for growth, loss in ends)

        usual = max((run.metrics["validation_loss"] or 0 for run in self.rows[0]["runs"].completed), default=0)
        return [row for row in self.rows if row["rank"] and not row["blown_up"] and not is_off_scale(row["runs"])]

    def leading(self, most: int) -> list[Row]:
        """The best of the charted groups and the baseline, `most` in all, by rank."""
        first = sorted(self.charted, key=lambda row: row["rank"] > 1 and not is_baseline(row))[:most]
        return sorted(first, key=lambda row: row["rank"])


def parts_of(comparison: Comparison) -> list[Part]:
    texts: dict[str, list[Row]] = {}
    for row, group in zip(comparison.table.iter_rows(named=True), comparison.groups, strict=True):
        texts.setdefault(group.scored_on, []).append(row | {"runs": group})
    parts, earlier = [], dict[str, str]()
    for text, rows in texts.items():
        part = Part(comparison, text, sorted(rows, key=lambda row: row["rank"] or math.inf), {})
        # Where it can, a label keeps the colour that it has on an earlier text.
        for label in sorted((row["group"] for row in part.leading(len(PALETTE))), key=lambda it: it not in earlier):
            free = [colour for colour in PALETTE if colour not in part.colours.values()]
            part.colours[label] = earlier[label] if earlier.get(label) in free else free[0]
        earlier = part.colours | earlier
        parts.append(part)
    return parts
