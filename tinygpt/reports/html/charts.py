"""The charts with two axes, described with Altair. `renderer.py` draws them as SVG, which needs no scripts or network.

Each is a panel as wide as a phone's screen, which the report sets side by side where there is room. Their legends are
the report's own text.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import altair as alt
import polars as pl

from tinygpt.analysis.grouping.conditions import as_text
from tinygpt.analysis.grouping.frame import flops_per_token
from tinygpt.analysis.grouping.metrics import BUILT_IN, METRICS, chance_of, is_accuracy
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.grouping.texts import token_unit
from tinygpt.analysis.verdicts.comparison import Comparison, compare
from tinygpt.analysis.verdicts.tuning import Winner, is_numeric, scored_trials
from tinygpt.reports.html.renderer import Chart
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.parts import GREY, PALETTE, Part, Row, parts_of
from tinygpt.store.records import Range

MOST_NIGHTS = 90
INK, _FAINT = "#222b35", "#5d6875"
_WIDTH, _HEIGHT = 350, 250
_MOST_STEPS = 50
_MOST_PICTURED = 4
STYLE = {
    "font": "Helvetica, Arial, sans-serif",
    "background": "white",
    "aria": False,
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
        "labelColor": INK,
        "titleColor": _FAINT,
        "gridColor": "#edf0f3",
        "domain": False,
        "ticks": False,
        "labelPadding": 6,
        "labelLimit": 0,
        "labelOverlap": True,
        "labelSeparation": 6,
        "tickCount": 5,
    },
    "legend": {"orient": "right", "labelFontSize": 12, "labelLimit": 0, "symbolOpacity": 1, "rowPadding": 6},
    "title": {"fontSize": 13, "fontWeight": "normal", "anchor": "start", "color": INK},
}
_ON_LINES = "split(datum.label, '\\n')"
LARGE_AS_POWERS = "datum.label && datum.value >= 1e9 ? replace(format(datum.value, '.2~e'), '+', '') : datum.label"
"""An axis's labels: 20k and 3M, but 8e11 as the tables have it, and not 800G."""


def _with_data(chart: alt.TopLevelMixin, data: Sequence[Mapping[str, Any]]) -> Chart:
    """The rows are added after Altair has built its JSON, since Altair would check and copy each one."""
    return chart.to_dict(validate=False) | {"datasets": {"rows": list(data)}, "config": STYLE}


def panel(chart: alt.TopLevelMixin, data: Sequence[Mapping[str, Any]]) -> Chart:
    return _with_data(chart, data) | {
        "width": _WIDTH,
        "height": _HEIGHT,
        "autosize": {"type": "fit", "contains": "padding"},
    }


def empty_chart() -> alt.Chart:
    return alt.Chart(alt.NamedData("rows"))


def _lines(text: str, width: int = 44) -> list[str]:
    """Vega neither wraps text nor leaves room for more than fits, so long text is given as lines."""
    return textwrap.wrap(visible(text), width)


def _colour() -> alt.Color:
    """Each row of data names its own colour."""
    return alt.Color("colour:N", scale=None)


def _band_opacity(groups: int) -> float:
    """The opacity of each group's band, so that overlapping bands stay light."""
    return min(0.16, 0.36 / groups)


def fitted_scale(kind: Literal["linear", "log"] = "linear") -> alt.Scale:
    return alt.Scale(type=kind, zero=False, padding=8, nice=False)


def _is_wide(values: Sequence[float], factor: float) -> bool:
    """Whether these values call for a logarithmic scale."""
    return min(values) > 0 and max(values) >= factor * min(values)


def _chance_layer() -> Any:
    """A dashed line through the data's `chance`."""
    return empty_chart().encode(y="mean(chance):Q").mark_line(color=_FAINT, strokeDash=[4, 3], strokeWidth=1)


def axis_chart(comparison: Comparison, key: str, rows: Sequence[Row], colours: Sequence[str]) -> list[Chart]:
    """The groups' means against an axis, if that is numeric. A line joins the groups that differ in nothing else."""
    lines: dict[str, int] = {}
    data = [
        {"x": x, "mean": row["mean"], "chance": row["chance"], "colour": colour}
        | {"line": lines.setdefault(line_label(row, comparison, key), len(lines))}
        for row, colour in zip(rows, colours, strict=True)
        if is_numeric([x := row["runs"].values.get(key)])
    ][::-1]  # The best are drawn last, over the others.
    if len(values := sorted({it["x"] for it in data})) < 2:
        return []
    scale = alt.Scale(type="log" if _is_wide(values, 8) else "linear", zero=False, padding=14, nice=False)
    ticks = alt.Axis(
        format=".3~s" if values[-1] >= 1e4 else ".4~g",
        labelExpr=LARGE_AS_POWERS,
        values=alt.Undefined if values[10:] else values,
    )
    base = empty_chart().encode(
        x=alt.X("x:Q", title=_lines(comparison.short_names[key]), scale=scale, axis=ticks),
        y=alt.Y("mean:Q", title=_lines(comparison.metric, 38), scale=fitted_scale()),
    )
    others = base.transform_filter("datum.line > 0").mark_line(color="#ccd2d9", strokeWidth=1)
    best = base.transform_filter("datum.line == 0").mark_line(color=INK, strokeWidth=1.5)
    size = alt.condition(f"datum.colour == '{GREY}'", alt.value(24), alt.value(80))
    dots = base.mark_circle(opacity=1).encode(color=_colour(), size=size)
    chance = [_chance_layer().encode(x="x:Q")] * any(it["chance"] is not None for it in data)
    return [panel(alt.layer(others.encode(detail="line:N"), best, dots, *chance), data)]


def line_label(row: Row, comparison: Comparison, axis: str) -> str:
    """What a group has on all axes but one."""
    values, names = row["runs"].values, comparison.short_names
    words = (f"{names[key]}={as_text(it)}" for key, it in values.items() if key != axis and it is not None)
    return ", ".join(filter(None, [*words, row["runs"].suffix]))


def _leading_runs(part: Part) -> pl.DataFrame:
    return pl.DataFrame(
        [
            (run.run_id, "\n".join(_lines(row["group"])), part.colour(row), row["rank"])
            for row in part.leading(len(PALETTE))
            for run in row["runs"].completed
        ],
        schema={"run_id": pl.String, "label": pl.String, "colour": pl.String, "rank": pl.Int64},
        orient="row",
    )


def _bands(points: pl.LazyFrame, *against: str) -> tuple[str, pl.DataFrame]:
    """The split to show, and for each group and step the mean `value` and its 10th and 90th percentiles.

    A long curve is first averaged over bins of steps, which smooths the noise of single batches.
    """
    value, step, group = pl.col("value"), pl.col("step"), ("split", "label", "colour", "rank")
    curves = (
        points.with_columns(stretch=(step / step.max() * _MOST_STEPS).ceil().over(group))
        .group_by(*group, "stretch", "run_id")
        .agg(pl.col("step", "value", *against).mean())
        .group_by(*group, "stretch")
        .agg(
            pl.col("step", *against).mean(),
            mean=value.mean(),
            low=value.quantile(0.1, "linear"),
            high=value.quantile(0.9, "linear"),
        )
        .filter(pl.all_horizontal(pl.col("mean", "low", "high").is_finite()))
        .sort("split", "rank", "step", descending=[False, True, False])  # The best are drawn last, over the others.
        .collect()
    )
    # Validation is the curve that matters, but many recipes measure it only before and after training.
    counts = dict(curves.group_by("split", "label").len().group_by("split").agg(pl.col("len").max()).rows())
    split = max(counts, key=lambda name: (counts[name] > 2, name == "validation", counts[name], name), default="")
    return "training-batch" if split == "batch" else split, curves.filter(split=split).drop("split", "stretch")


def _curves(selection: Selection, part: Part) -> tuple[str, pl.DataFrame]:
    """An axis's title, and the leading groups' bands of loss.

    Losses per token cannot be set side by side across tokenizers, so there each run's curve is scaled by its final bits
    per byte over its final validation loss.
    """
    labels = _leading_runs(part)
    runs = selection.runs.join(labels, on="run_id")
    per_byte = len({token_unit(each) for row in part.charted for each in row["runs"].configurations}) > 1
    factor = pl.col("bits_per_byte") / pl.col("validation_loss") if per_byte else pl.lit(1.0)
    rate = pl.col("config_id").replace_strict(flops_per_token(runs), default=None, return_dtype=pl.Float64)
    runs = runs.select(*labels.columns, per_step=pl.col("tokens_seen") / pl.col("steps"), rate=rate, factor=factor)
    points = selection.losses.join(runs.lazy().filter(pl.col("factor").is_finite()), on="run_id")
    value, tokens = pl.col("loss") * pl.col("factor"), pl.col("step") * pl.col("per_step")
    points = points.with_columns(value=value, tokens=tokens, FLOPs=tokens * pl.col("rate"))
    split, curves = _bands(points, "tokens", "FLOPs")
    # A spike that a run recovered from is cut off, or it would flatten every curve.
    ends = pl.max_horizontal(pl.col("mean").first(), pl.col("mean").last()).over("label").max()
    unit = "bits per byte" if per_byte else "nats per token"
    unit += ", spikes cut off" * bool(curves.select((pl.col("mean") > 1.5 * ends).any()).item())
    curves = curves.with_columns(pl.col("mean", "low", "high").clip(upper_bound=1.5 * ends))
    return f"{split} loss ({unit})", curves


def _curve_layers(
    curves: pl.DataFrame, against: str, title: str, colour: alt.Color, *, log: bool, log_y: bool = False
) -> alt.LayerChart:
    groups = curves["label"].n_unique()
    scale = alt.Scale(type="log" if log else "linear", nice=False, zero=False)
    ticks = alt.Axis(format=".3~s", labelExpr=LARGE_AS_POWERS, tickMinStep=1, labelFlush=True)
    base = empty_chart().encode(x=alt.X(f"{against}:Q", scale=scale, axis=ticks), color=colour)
    y = alt.Y("low:Q", title=_lines(title, 38), scale=fitted_scale("log" if log_y else "linear"))
    band = base.mark_area(opacity=_band_opacity(groups)).encode(y=y, y2="high:Q")
    line = base.mark_line(strokeWidth=2, point=curves.height <= 12 * groups).encode(y="mean:Q")
    return alt.LayerChart(layer=[band, line])


def curve_charts(selection: Selection, part: Part) -> list[Chart]:
    """Mean loss against steps, tokens and FLOPs, in a band from the 10th to the 90th percentile of seeds."""
    title, curves = _curves(selection, part)
    views = [("step", curves, "All of training")]
    # The steep fall of the first steps hides the later differences, so one panel magnifies those.
    late = curves.filter(pl.col("step") >= pl.col("step").max().over("label") / 2)
    if late.height > 2 * curves["label"].n_unique():
        views.append(("step", late, "The second half, magnified"))
    views += [(against, curves.drop_nulls(against), f"Against {against}") for against in ("tokens", "FLOPs")]
    panels = []
    for against, rows, heading in views:
        if not rows.is_empty():
            log = _is_wide(rows.group_by("label").agg(pl.col(against).max())[against].to_list(), 8)
            rows = rows.filter(pl.col(against) > 0) if log else rows
            layers = _curve_layers(rows, against, title, _colour(), log=log).properties(title=heading)
            panels.append(panel(layers, rows.select("colour", against, "mean", "low", "high").to_dicts()))
    return panels


def metric_charts(selection: Selection, part: Part, most: int) -> tuple[list[Chart], int]:
    """A panel over training for each of the first logged metrics, the compared one first, and how many there are."""
    points = selection.metrics.join(_leading_runs(part).lazy(), on="run_id").collect()
    names = sorted(points["name"].unique(), key=lambda it: (it != part.comparison.metric, it not in BUILT_IN, it))
    runs, panels = selection.runs.join(points, on="run_id", how="semi"), []
    for name in names[:most]:
        chance = runs.select(chance_of(name).mean()).item()
        its = points.lazy().filter(name=name)
        # Training accuracy may rise long before validation accuracy does, so each has a panel.
        for each in [its] if chance is None else [its.filter(split=it) for it in ("validation", "training")]:
            split, curves = _bands(each)
            if not curves.is_empty():
                is_wide = _is_wide([*curves["low"], *curves["high"]], 100) and not is_accuracy(name)
                layers = _curve_layers(curves, "step", f"{split} value", _colour(), log=False, log_y=is_wide)
                layers = layers if chance is None else layers + _chance_layer().encode(x="step:Q")
                data = curves.select("colour", "step", "mean", "low", "high", chance=pl.lit(chance)).to_dicts()
                panels.append(panel(layers.properties(title=_lines(name)[:3]), data))
    return panels, len(names)


def loss_curves_chart(selection: Selection, comparison: Comparison | None = None) -> Chart:
    """One small picture, with legends, of the leading groups' loss curves on each of the first texts."""
    parts = [part for part in parts_of(comparison or compare(selection)) if part.charted]
    panels, data = [], []
    for place, part in enumerate(parts[:_MOST_PICTURED]):
        title, curves = _curves(selection, part)
        if curves.is_empty():
            continue
        labels, colours = curves.select("label", "colour").unique(maintain_order=True).reverse().get_columns()
        scale = alt.Scale(domain=labels.to_list(), range=colours.to_list())
        colour = alt.Color("label:N", title=None, scale=scale, legend=alt.Legend(labelExpr=_ON_LINES))
        some = f" ({len(labels)} of {len(part.rows):,} groups)" * (len(labels) < len(part.rows))
        more = f"; {len(parts) - _MOST_PICTURED:,} more texts are in the report" * (
            place == _MOST_PICTURED - 1 < len(parts) - 1
        )
        heading = _lines(f"{selection.title} on {part.text}{some}{more}", 90)
        layers = _curve_layers(curves, "step", title, colour, log=False).transform_filter(f"datum.part == {place}")
        panels.append(layers.properties(title=heading, width=420, height=_HEIGHT))
        data += curves.select("label", "step", "mean", "low", "high", part=place).to_dicts()
    if panels:
        return _with_data(alt.vconcat(*panels).resolve_scale(color="independent"), data)
    blank = empty_chart().mark_text(color=_FAINT, fontSize=14).encode(text="words:N")
    return _with_data(blank.properties(width=_WIDTH, height=40), [{"words": "No run completed, or they blew up."}])


def nights_charts(part: Part) -> list[Chart]:
    """Each night's mean, with the range of its runs. There is none with fewer than two nights."""
    rows: Sequence[Row] = part.leading(len(PALETTE))
    metric = part.comparison.metric
    runs = pl.DataFrame(
        [
            (part.colour(row), run.configuration.facts["night"], run.value(metric))
            for row in rows
            for run in row["runs"].scored(metric)
        ],
        schema={"colour": pl.String, "night": pl.String, "value": pl.Float64},
        orient="row",
    ).drop_nulls()
    runs = runs.filter(pl.col("night").rank("dense", descending=True) <= MOST_NIGHTS)
    if (count := runs["night"].n_unique()) < 2:
        return []
    value = pl.col("value")
    nights = runs.group_by("colour", "night").agg(mean=value.mean(), low=value.min(), high=value.max())
    nights = nights.sort("night", "colour")
    days = alt.Axis(format="%b %d", tickCount=min(5, count - 1))
    base = empty_chart().encode(x=alt.X("night:T", scale=alt.Scale(type="utc", padding=8), axis=days), color=_colour())
    y = alt.Y("low:Q", title=_lines(metric, 38), scale=fitted_scale())
    band = base.mark_area(opacity=_band_opacity(len(rows))).encode(y=y, y2="high:Q")
    line = base.mark_line(strokeWidth=2, point=count <= 20).encode(y="mean:Q")
    return [panel(alt.layer(band, line), nights.to_dicts())]


def trial_charts(winner: Winner, colour: str) -> list[Chart]:
    """For each tuned setting, a dot for each trial's score at the first rung. The winner has its group's colour.

    Trials that diverged, or scored so badly that they would flatten the rest, are triangles along the worse edge.
    """
    search = winner.search
    trials = sorted(scored_trials(search), key=lambda it: it is winner.trial)  # It is drawn last, over any other.
    costs = [trial.attempts[0].cost(search.maximize) for trial in trials]
    best = min(costs)
    # Only a loss or a time has a known scale, on which twice the best is far off.
    limit = max(2 * best, costs[-1]) if search.metric in METRICS and not search.maximize else math.inf
    if not (shown := [cost for cost in costs if cost <= limit and math.isfinite(cost)]):
        return []
    worst = max(shown)
    edge = worst + 0.1 * (worst - best or abs(worst) or 1)
    sign, beyond = (-1, "triangle-down") if search.maximize else (1, "triangle-up")
    marks = [
        {"score": sign * min(cost, edge), "shape": "circle" if cost <= worst else beyond, "colour": GREY, "size": 50}
        for cost in costs
    ]
    marks[-1] |= {"shape": "diamond", "colour": colour if colour != GREY else INK, "size": 170}
    length = "" if search.rungs[0] == 1 else f" at {search.rungs[0]:.0%} of the length"
    dots = (
        empty_chart()
        .mark_point(filled=True, opacity=1)
        .encode(
            y=alt.Y("score:Q", title=_lines(search.metric + length, 32), scale=fitted_scale()),
            color=_colour(),
            shape=alt.Shape("shape:N", scale=None),
            size=alt.Size("size:Q", scale=None),
        )
    )
    panels = []
    for key, space in search.space.items():
        values = [trial.values[key] for trial in trials]
        if isinstance(space, Range):
            scale = alt.Scale(type="log" if space.log else "linear", domain=[space.low, space.high], padding=10)
            ticks = alt.Axis(tickMinStep=1 if isinstance(space.low + space.high, int) else 0, format=".4~g")
            x = alt.X("x:Q", title=_lines(key), scale=scale, axis=ticks)
        else:
            letters = max(4, 40 // len(space))
            domain, values = (["\n".join(_lines(as_text(it), letters)) for it in each] for each in (space, values))
            ticks = alt.Axis(labelAngle=0, labelExpr=_ON_LINES)
            x = alt.X("x:N", title=_lines(key), scale=alt.Scale(domain=domain), axis=ticks)
        panels.append(panel(dots.encode(x=x), [mark | {"x": it} for mark, it in zip(marks, values, strict=True)]))
    return panels
