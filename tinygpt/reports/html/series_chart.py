"""The chart of a study: its champion's score over the series, with every idea around it."""

from statistics import fmean, median
from typing import Any

import altair as alt

from tinygpt.analysis.verdicts.intervals import FEWEST_SEEDS
from tinygpt.reports.html.charts import empty_chart, fitted_scale, panel
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.parts import GREY, PALETTE
from tinygpt.store.studies import Study
from tinygpt.system.errors import counted

_COLOURS = {"kept": PALETTE[2], "discarded": PALETTE[5], "unsure": PALETTE[1], "identical": GREY}
_LINE = PALETTE[0]


def champion_scores(study: Study, metric: str) -> dict[int, float]:
    """By number, each champion's mean over its own fresh seeds and those of its challengers' tests."""
    found = {}
    for champion in study.champions:
        challengers = [it for it in study.ideas if it.champion == champion.number and metric in it.means]
        # Screenings share their seeds, so only the longest counts.
        longest = sorted((it for it in challengers if it.level is None), key=lambda it: len(it.seeds))[-1:]
        means = [(it.means[metric][1], len(it.seeds)) for it in challengers if it.level or it in longest]
        if metric in champion.fresh_means and all(len(it.seeds) < FEWEST_SEEDS for it in longest):
            means.append((champion.fresh_means[metric], FEWEST_SEEDS))
        if means:
            found[champion.number] = fmean(*zip(*means, strict=True))
    return found


def series_figure(study: Study) -> dict[str, Any]:
    metrics = {idea.metric for idea in study.ideas}
    metric = "bits_per_byte" if len(metrics) > 1 else metrics.pop()
    champions, last = champion_scores(study, metric), study.ideas[-1].number
    line: list[dict[str, Any]] = [
        {"idea": number, "score": score, "is_line": True} for number, score in champions.items()
    ]
    marks: list[dict[str, Any]] = [
        {"idea": it.number, "score": champions[it.champion] + it.means[metric][0] - it.means[metric][1]}
        | {"is_line": False, "colour": _COLOURS[it.decision], "shape": "circle"}
        for it in study.ideas
        if it.champion in champions and metric in it.means
    ]
    # An idea that did very badly would flatten the rest, so it is drawn at the edge.
    low, high = min(champions.values(), default=0.0), max(champions.values(), default=0.0)
    distances = [max(low - it["score"], it["score"] - high, 0) for it in marks]
    room = max(high - low, 4 * median(distances or [0]), 0.02 * abs(high))
    far = [it for it, distance in zip(marks, distances, strict=True) if distance > room]
    for mark in far:
        is_above = mark["score"] > high
        mark |= {"score": high + room if is_above else low - room, "shape": f"triangle-{'up' if is_above else 'down'}"}

    x = alt.X("idea:Q", scale=alt.Scale(domain=[0, max(1, last)], padding=10), axis=alt.Axis(tickMinStep=1, format="d"))
    base = empty_chart().encode(x=x, y=alt.Y("score:Q", title=visible(metric), scale=fitted_scale()))
    steps = base.transform_filter("datum.is_line").mark_line(interpolate="step-after", color=_LINE, strokeWidth=2)
    dots = base.transform_filter("datum.colour").mark_point(filled=True, opacity=1, size=30 if len(marks) > 40 else 70)
    dots = dots.encode(color=alt.Color("colour:N", scale=None), shape=alt.Shape("shape:N", scale=None))
    start = [it | {"is_line": False, "colour": _LINE, "shape": "circle"} for it in line[:1]]
    data = [*line, *(it | {"idea": last} for it in line[-1:]), *start, *marks]
    unscored = sum(it.champion is not None for it in study.ideas) - len(marks)
    cut = ["A triangle is off the scale."] * bool(far)
    cut += [f"Left out: {counted(unscored, 'idea')} without a score."] * bool(unscored)
    legend = [(word, colour) for word, colour in _COLOURS.items() if any(it["colour"] == colour for it in marks)]
    return {
        "text": study.name,
        "chart": [panel(alt.layer(steps, dots), data)] if line else [],
        "cut": " ".join(cut),
        "legend": [("champion", _LINE), *legend],
    }
