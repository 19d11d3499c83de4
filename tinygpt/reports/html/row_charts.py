"""Charts with a row for each group or activation.

report.html draws them with positions in percent, beside labels that are ordinary text. So they fit any width without
shrinking their type or cutting a label, which an SVG of a fixed size cannot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tinygpt.analysis.envelope import LARGEST, Envelope
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.parts import Part, Row

MOST_DOTS = 100
_INK = "#52606f"
_PADDING = 5
"""The percentage of the width that stays free at each end, for half a tick's label."""


@dataclass(frozen=True)
class Line:
    """One row. Every position is a percentage of the width."""

    label: str
    colour: str
    span: tuple[float, float] | None = None
    dots: Sequence[tuple[float, float]] = ()
    """Each one's position, and its height as a percentage."""
    bar: float | None = None
    word: str = ""


@dataclass(frozen=True)
class RowChart:
    title: str
    ticks: dict[str, float]
    lines: Sequence[Line]
    band: tuple[float, float] | None = None
    rules: dict[str, float] = field(default_factory=dict)
    """Vertical lines, by name."""


def _positions(values: Sequence[float]) -> Callable[[float], float]:
    low, high = min(values), max(values)
    return lambda value: round(_PADDING + (100 - 2 * _PADDING) * (value - low) / (high - low), 1) if high > low else 50


def _round_values(values: Sequence[float]) -> list[float]:
    """Up to five round numbers within these values' range."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * abs(high):
        return [low]
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 > high - low)
    return [step * place for place in range(math.ceil(low / step), math.floor(high / step) + 1)]


def differences_chart(part: Part, rows: Sequence[Row]) -> RowChart | None:
    """Each group's difference from the baseline with its interval, over the band that counts as equivalent."""
    rows = [row for row in rows if row["difference_low"] is not None and row["verdict"]]
    if not rows:
        return None
    margin = part.comparison.margin
    ends = [-margin, margin, *(row[key] for row in rows for key in ("difference_low", "difference_high"))]
    at = _positions(ends)
    lines = [
        Line(
            row["group"],
            part.colour(row),
            span=(at(row["difference_low"]), at(row["difference_high"])),
            dots=[(at(row["difference"]), 50)],
            word=row["verdict"],
        )
        for row in rows
    ]
    left, right = ("worse", "better") if part.comparison.maximize else ("better", "worse")
    title = f"difference in {visible(part.comparison.metric)}: {left} to the left, {right} to the right"
    ticks = {f"{value:g}": at(value) for value in _round_values(ends)}
    return RowChart(title, ticks, lines, band=(at(-margin), at(margin)), rules={"": at(0)})


def seeds_chart(part: Part, rows: Sequence[Row]) -> RowChart:
    """A dot for every run, with each group's mean. A large group shows evenly spaced quantiles instead."""
    metric, values = part.comparison.metric, []
    for row in rows:
        scores = [run.value(metric) for run in row["runs"].scored(metric)]
        shares = np.linspace(0, 1, MOST_DOTS)
        values.append(np.quantile(scores, shares, method="nearest").tolist() if scores[MOST_DOTS:] else scores)
    marked = {} if part.chance is None else {"chance": part.chance}
    at = _positions(every := [*(value for each in values for value in each), *marked.values()])
    lines = []
    for row, each in zip(rows, values, strict=True):
        # The golden ratio spreads any number of dots evenly over the row's height.
        dots = [(at(value), round(22 + 56 * ((place * 0.618 + 0.5) % 1))) for place, value in enumerate(each)]
        lines.append(Line(row["group"], part.colour(row), dots=dots, bar=at(row["mean"])))
    ticks = {f"{value:g}": at(value) for value in _round_values(every)}
    return RowChart(visible(metric), ticks, lines, rules={name: at(value) for name, value in marked.items()})


def ranges_chart(found: Envelope, most: int) -> RowChart | None:
    """The `most` largest activations, from the median run's peak to the greatest, against the formats' limits."""
    peaks = found.activations.filter(pl.col("median_peak") > 0, pl.col("peak").rank("ordinal", descending=True) <= most)
    if peaks.is_empty():
        return None
    rows = peaks.select("activation", pl.col("median_peak", "peak").log10()).rows()
    limits = {"float8": math.log10(LARGEST["float8_e4m3"]), "float16": math.log10(LARGEST["float16"])}
    at = _positions(powers := [*limits.values(), *(power for _, *ends in rows for power in ends)])
    lines = [Line(name, _INK, (at(median), at(peak)), [(at(median), 50)], at(peak)) for name, median, peak in rows]
    ticks = {f"{10**power:,g}": at(power) for power in _round_values(powers) if power.is_integer()}
    return RowChart("greatest magnitude", ticks, lines, rules={name: at(power) for name, power in limits.items()})
