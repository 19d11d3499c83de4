"""The charts, described with Altair. `renderer.py` draws them as SVG, which needs neither scripts nor a network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from tinygpt.analysis.conditions import as_text
from tinygpt.analysis.envelope import LARGEST, Envelope
from tinygpt.analysis.groups import Group, group_runs
from tinygpt.analysis.selection import Selection
from tinygpt.analysis.tuning import Tuning, scored_trials
from tinygpt.reports.renderer import Chart
from tinygpt.reports.text import visible
from tinygpt.store.records import Range

Rows = Sequence[Mapping[str, Any]]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333", "#b8a900")
_VERDICTS = {"better": "#1a7f4b", "worse": "#c0392b", "equivalent": "#2563a8", "undecided": "#8a6d1a"}
_INK, _FAINT = "#222b35", "#6b7683"
_WIDTH, _ROW = 720, 26
_MOST_STEPS = 50
MOST_DOTS = 100
MOST_NIGHTS = 90
_OFF_SCALE = "diverged, or off the scale"
_STYLE = {
    "font": "Helvetica, Arial, sans-serif",
    "background": "white",
    "aria": False,
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
        "labelColor": _INK,
        "titleColor": _FAINT,
        "gridColor": "#edf0f3",
        "domain": False,
        "ticks": False,
        "labelPadding": 6,
        "labelLimit": 320,
    },
    "legend": {"orient": "bottom", "columns": 3, "labelFontSize": 12, "labelLimit": 260, "symbolOpacity": 1},
    "title": {"fontSize": 13, "fontWeight": "normal", "anchor": "start", "color": _INK},
}


def _with_data(chart: alt.TopLevelMixin, data: Rows) -> Chart:
    """The rows are added after Altair has built its JSON, since Altair would check and copy each one."""
    return chart.to_dict(validate=False) | {"datasets": {"rows": list(data)}, "config": _STYLE}


def _chart() -> alt.Chart:
    return alt.Chart(alt.NamedData("rows"))


def _labels(groups: Sequence[Group]) -> list[str]:
    return [visible(group.label) for group in groups]


def _rows_axis(labels: Sequence[str]) -> alt.Y:
    return alt.Y("label:N", title=None, scale=alt.Scale(domain=list(labels)))


def _colours(groups: Sequence[Group]) -> alt.Color:
    return alt.Color("label:N", title=None, scale=alt.Scale(domain=_labels(groups), range=list(PALETTE)))


def _band_opacity(groups: Sequence[Group]) -> float:
    """The opacity of each group's band, so that overlapping bands stay light."""
    return min(0.16, 0.36 / len(groups))


def _fitted_scale() -> alt.Scale:
    return alt.Scale(zero=False, padding=8, nice=False)


def differences_chart(rows: Rows, metric: str, margin: float) -> Chart:
    """Chart each group's difference from the baseline with its interval, over the band that counts as equivalent."""
    data = [
        {key: row[key] for key in ("difference", "difference_low", "difference_high", "verdict")}
        | {"label": visible(row["group"])}
        for row in rows
    ]
    once = _chart().transform_aggregate(rows="count()")
    band = once.mark_rect(color="#e4edf7").encode(x=alt.XDatum(-margin, type="quantitative"), x2=alt.X2Datum(margin))
    zero = once.mark_rule(color=_FAINT).encode(x=alt.XDatum(0, type="quantitative"))
    colour = alt.Color("verdict:N", legend=None, scale=alt.Scale(domain=[*_VERDICTS], range=[*_VERDICTS.values()]))
    base = _chart().encode(y=_rows_axis([row["label"] for row in data]), color=colour)
    title = f"difference in {metric}: better to the left, worse to the right"
    x = alt.X("difference_low:Q", title=title, scale=_fitted_scale(), axis=alt.Axis(tickCount=7))
    interval = base.mark_rule(strokeWidth=2.5, strokeCap="round").encode(x=x, x2="difference_high:Q")
    point = base.mark_circle(size=80, opacity=1).encode(x="difference:Q")
    word = base.mark_text(align="left", dx=10, fontSize=12).encode(x=alt.value(_WIDTH - 70), text="verdict:N")
    chart = alt.layer(band, zero, interval, point, word)
    return _with_data(chart.properties(width=_WIDTH - 70, height=_ROW * len(data) + 4), data)


def seeds_chart(groups: Sequence[Group], rows: Rows, metric: str) -> Chart:
    """A dot for every run, with each group's mean. A large group shows evenly spaced quantiles instead."""
    data: list[dict[str, Any]] = []
    for label, group, row in zip(_labels(groups), groups, rows, strict=True):
        values = [run.metrics[metric] for run in group.scored(metric)]
        if len(values) > MOST_DOTS:
            values = np.quantile(values, np.linspace(0, 1, MOST_DOTS), method="nearest").tolist()
        # The golden ratio spreads any number of dots evenly over the row's height.
        data += [
            {"label": label, "value": value, "shift": round((place * 0.618 + 0.5) % 1, 2)}
            for place, value in enumerate(values)
        ]
        data += [{"label": label, "mean": row["mean"]}]
    crowd = max(len(group.completed) for group in groups)
    base = _chart().encode(y=_rows_axis(_labels(groups)))
    dots = base.mark_circle(
        size=46 if crowd < 50 else 16, opacity=0.65 if crowd < 50 else 0.4, color=PALETTE[0]
    ).encode(
        x=alt.X("value:Q", title=metric, scale=_fitted_scale(), axis=alt.Axis(tickCount=7)),
        yOffset=alt.YOffset("shift:Q", scale=alt.Scale(domain=[-0.4, 1.4])),
    )
    height = _ROW + (18 if len(groups) <= 12 else 0)
    means = base.mark_tick(color=_INK, thickness=2, size=height * 0.8, opacity=1).encode(x="mean:Q")
    return _with_data(alt.layer(dots, means).properties(width=_WIDTH, height=height * len(groups)), data)


def _curves(selection: Selection, groups: Sequence[Group]) -> pl.DataFrame:
    """The mean loss and its 10th and 90th percentiles, by split, group and step.

    A long curve is first averaged over bins of steps, which smooths the noise of single batches.
    """
    labels = pl.LazyFrame(
        [(run.run_id, visible(group.label)) for group in groups for run in group.completed],
        schema={"run_id": pl.String, "label": pl.String},
        orient="row",
    )
    loss, step = pl.col("loss"), pl.col("step")
    return (
        selection.losses.join(labels, on="run_id")
        .with_columns(stretch=(step / step.max() * _MOST_STEPS).ceil().over("split", "label"))
        .group_by("split", "label", "stretch", "run_id")
        .agg(step.mean(), loss.mean())
        .group_by("split", "label", "stretch")
        .agg(step.mean(), mean=loss.mean(), low=loss.quantile(0.1, "linear"), high=loss.quantile(0.9, "linear"))
        .sort("split", "label", "step")
        .collect()
    )


def curves_chart(selection: Selection, groups: Sequence[Group], title: str = "") -> Chart | None:
    """Mean loss by step, in a band from the 10th to the 90th percentile of seeds. None if there are no curves."""
    curves = _curves(selection, groups)
    if curves.is_empty():
        return None
    # Validation is the curve that matters, but many recipes measure it only before and after training.
    points = dict(curves.group_by("split", "label").len().group_by("split").agg(pl.col("len").max()).rows())
    split = max(points, key=lambda name: (points[name] > 2, name == "validation", points[name], name))
    late = (pl.col("step") >= pl.col("step").max() / 2).alias("late")
    rows = curves.filter(split=split).select("label", "step", "mean", "low", "high", late).to_dicts()

    def panel(base: alt.Chart, axis_title: str | None) -> alt.LayerChart:
        x = alt.X("step:Q", scale=alt.Scale(nice=False, zero=False), axis=alt.Axis(tickCount=5, tickMinStep=1))
        base = base.encode(x=x, color=_colours(groups))
        y = alt.Y("low:Q", title=axis_title, scale=_fitted_scale(), axis=alt.Axis(tickCount=6))
        band = base.mark_area(opacity=_band_opacity(groups)).encode(y=y, y2="high:Q")
        line = base.mark_line(strokeWidth=2, point=points[split] <= 12).encode(y="mean:Q")
        return alt.LayerChart(layer=[band, line], height=240, width=_WIDTH // 2 + 20)

    whole = panel(_chart(), f"{'training-batch' if split == 'batch' else split} loss (nats per token)")
    if points[split] <= 4:
        return _with_data(whole.properties(width=_WIDTH, title=visible(title)), rows)
    # The steep fall of the first steps hides the later differences, so a second panel magnifies those.
    end = panel(_chart().transform_filter("datum.late"), None).properties(title="The second half, magnified")
    return _with_data(alt.hconcat(whole.properties(title="All of training"), end, title=visible(title)), rows)


def loss_curves_chart(selection: Selection) -> Chart:
    """Chart the loss curves of the first text's first groups, so that the image is small for any sweep."""
    finished = [group for group in group_runs(selection).groups if group.completed and not group.blown_up]
    groups = [group for group in finished if group.scored_on == finished[0].scored_on][: len(PALETTE)]
    part = f" ({len(groups)} of {len(finished):,} groups)" if len(groups) < len(finished) else ""
    if groups and (picture := curves_chart(selection, groups, f"{selection.title} on {groups[0].scored_on}{part}")):
        return picture
    blank = _chart().mark_text(color=_FAINT, fontSize=14).encode(text="words:N")
    return _with_data(blank.properties(width=_WIDTH, height=40), [{"words": "No run completed, or they blew up."}])


def nights_chart(groups: Sequence[Group], metric: str) -> Chart | None:
    """Chart each night's mean, with the range of its runs. None with fewer than two nights."""
    runs = pl.DataFrame(
        [
            (visible(group.label), run.configuration.facts["night"], run.metrics[metric])
            for group in groups
            for run in group.scored(metric)
        ],
        schema={"label": pl.String, "night": pl.String, "value": pl.Float64},
        orient="row",
    ).drop_nulls()
    runs = runs.filter(pl.col("night").rank("dense", descending=True) <= MOST_NIGHTS)
    if runs["night"].n_unique() < 2:
        return None
    value = pl.col("value")
    nights = runs.group_by("label", "night").agg(mean=value.mean(), low=value.min(), high=value.max()).sort("night")
    days = alt.Axis(
        format="%b %d", labelOverlap=True, labelSeparation=12, tickCount=min(8, runs["night"].n_unique() - 1)
    )
    x = alt.X("night:T", title="night", scale=alt.Scale(type="utc", padding=8), axis=days)
    base = _chart().encode(x=x, color=_colours(groups))
    y = alt.Y("low:Q", title=metric, scale=_fitted_scale(), axis=alt.Axis(tickCount=6))
    band = base.mark_area(opacity=_band_opacity(groups)).encode(y=y, y2="high:Q")
    line = base.mark_line(strokeWidth=2, point=runs["night"].n_unique() <= 40).encode(y="mean:Q")
    return _with_data(alt.layer(band, line).properties(width=_WIDTH, height=220), nights.to_dicts())


def trials_chart(tuning: Tuning) -> Chart:
    """A panel for each tuned setting, with a dot for each trial's score at the first rung.

    Trials that diverged, or scored so badly that they would flatten the rest, are drawn along the top.
    """
    search, trials = tuning.search, scored_trials(tuning.search)
    scores = [trial.attempts[0].score for trial in trials]
    finite = [score for score in scores if math.isfinite(score)]
    top = max(score for score in finite if score <= max(2 * min(finite), tuning.winner.attempts[0].score))
    ceiling = top + 0.1 * (top - min(finite) or top)
    kinds = {"trial": (PALETTE[0], "circle"), "winner": (PALETTE[5], "diamond"), _OFF_SCALE: (_FAINT, "triangle-up")}
    data = []
    for trial, score in zip(trials, scores, strict=True):
        kind = "winner" if trial is tuning.winner else "trial" if score <= top else _OFF_SCALE
        values = {
            f"x{place}": trial.values[key] if isinstance(space, Range) else visible(as_text(trial.values[key]))
            for place, (key, space) in enumerate(search.space.items())
        }
        data.append(values | {"score": min(score, ceiling), "kind": kind})
    data.sort(key=lambda row: row["kind"] == "winner")  # It is drawn last, over any other.
    used = [kind for kind in kinds if any(row["kind"] == kind for row in data)]
    length = "" if search.rungs[0] == 1 else f" at {search.rungs[0]:.0%} of the length"
    dots = _chart().mark_point(filled=True, opacity=0.85)
    dots = dots.encode(
        color=alt.Color("kind:N", title=None, scale=alt.Scale(domain=used, range=[kinds[it][0] for it in used])),
        shape=alt.Shape("kind:N", title=None, scale=alt.Scale(domain=used, range=[kinds[it][1] for it in used])),
        size=alt.condition("datum.kind == 'winner'", alt.value(170), alt.value(55)),
    )
    columns = 3 if len(search.space) in (3, 5, 6) else 2
    panels = []
    for place, (key, space) in enumerate(search.space.items()):
        if isinstance(space, Range):
            scale = alt.Scale(type="log" if space.log else "linear", domain=[space.low, space.high], padding=10)
            step = 1 if isinstance(space.low + space.high, int) else 0
            ticks = alt.Axis(tickCount=5, tickMinStep=step, format="~g", labelOverlap=True, labelSeparation=8)
            x = alt.X(f"x{place}:Q", title=visible(key), scale=scale, axis=ticks)
        else:
            scale = alt.Scale(domain=[visible(as_text(choice)) for choice in space])
            x = alt.X(f"x{place}:N", title=visible(key), scale=scale, axis=alt.Axis(labelAngle=0, labelLimit=90))
        title = None if place % columns else search.metric + length
        y = alt.Y("score:Q", title=title, scale=_fitted_scale(), axis=alt.Axis(tickCount=5))
        panels.append(dots.encode(x=x, y=y).properties(width=_WIDTH // columns - 10, height=200))
    return _with_data(alt.concat(*panels, columns=columns), data)


def ranges_chart(found: Envelope, most: int) -> Chart | None:
    """Chart the `most` largest activations, from the median run's peak to the greatest, against the formats' limits."""
    peaks = found.activations.filter(pl.col("median_peak") > 0, pl.col("peak").rank("ordinal", descending=True) <= most)
    if peaks.is_empty():
        return None
    data = peaks.select("median_peak", "peak", label="activation").to_dicts()
    limits = [{"limit": LARGEST["float8_e4m3"], "name": "float8"}, {"limit": LARGEST["float16"], "name": "float16"}]
    base = _chart().transform_filter("datum.label").encode(y=_rows_axis([row["label"] for row in data]))
    ticks = alt.Axis(values=[10.0**power for power in range(-6, 13)], format=",~g")
    x = alt.X(
        "median_peak:Q", title="greatest magnitude", scale=alt.Scale(type="log", padding=14, nice=False), axis=ticks
    )
    span = base.mark_rule(color=PALETTE[0], strokeWidth=2).encode(x=x, x2="peak:Q")
    median = base.mark_circle(color=PALETTE[0], size=50, opacity=1).encode(x="median_peak:Q")
    peak = base.mark_tick(color=PALETTE[0], thickness=2, size=10, opacity=1).encode(x="peak:Q")
    limit = _chart().transform_filter("datum.limit").encode(x="limit:Q")
    rule = limit.mark_rule(color=_VERDICTS["worse"], strokeDash=[4, 3])
    name = limit.mark_text(color=_VERDICTS["worse"], dy=-8, fontSize=12).encode(y=alt.value(0), text="name:N")
    chart = alt.layer(span, median, peak, rule, name).properties(width=_WIDTH, height=18 * len(data))
    return _with_data(chart, [*data, *limits])
