"""The report's section on scaling: loss against compute, each budget's curve over size, and the fit's residuals."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import altair as alt
import numpy as np

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.scaling.curves import curve
from tinygpt.analysis.scaling.fit import Fit
from tinygpt.analysis.scaling.from_sweeps import sweep_points
from tinygpt.analysis.scaling.points import Points, flops_text
from tinygpt.analysis.scaling.study import Questions, study
from tinygpt.reports.html.charts import LARGE_AS_POWERS, empty_chart, fitted_scale, panel
from tinygpt.reports.html.renderer import Chart
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.parts import PALETTE
from tinygpt.reports.text.scaling import answers, checks, coefficients_sentence, law_sentence, verdict_sentence
from tinygpt.settings.resolve import LENGTHS
from tinygpt.system.errors import InputError

MOST_FITS = 4

_LINE_POINTS = 40
_MOST_DOTS = 1000
_MOST_BUDGETS = 8


def scaling_section(selection: Selection) -> dict[str, Any] | None:
    """What the template needs. None unless the runs determine a law, or arms of one size have several lengths.

    Arms are fitted apart where each has several sizes, and together where the arms are the sizes.
    """
    has_lengths = any(key in LENGTHS for each in selection.configurations.values() for key in each.varied)
    if selection.runs["tokens_seen"].n_unique() < 3 or not (has_lengths or selection.runs["parameters"].n_unique() > 2):
        return None
    studies = []
    for by in (["arm"], []):
        with suppress(InputError):
            studies.append(study(*sweep_points(selection, by)))
            if studies[-1].fits:
                break
    if not studies or not ((found := studies[-1]).fits or has_lengths):
        return None
    parts = [fit_part(fit, found.metric) for fit in found.fits[:MOST_FITS]]
    for text in list(dict.fromkeys(it.corpus for it in found.curves))[:MOST_FITS]:
        parts.append(curves_part([it for it in found.curves if it.corpus == text], found.metric))
    return {"sentences": [*(verdict_sentence(it, found.metric) for it in found.verdicts), *found.notes], "fits": parts}


def curves_part(groups: Sequence[Points], metric: str) -> dict[str, Any]:
    rows, names = [], [visible(it.group) for it in groups[: len(PALETTE)]]
    for name, points in zip(names, groups, strict=False):
        flops, losses = np.exp(curve(points))
        rows += _rows("dot", x=points.flops, y=points.losses, group=name) + _rows("line", x=flops, y=losses, group=name)
    colour = alt.Color("group:N", title=None, scale=alt.Scale(domain=names, range=PALETTE))
    return {
        "name": groups[0].corpus,
        "sentences": [],
        "charts": [_drawn(rows, _log_axis("training FLOPs"), metric, colour, colours_lines=True)],
        "caption": "One dot for each length. The saving is the distance from one curve to another, at one height.",
    }


def fit_part(fit: Fit, metric: str) -> dict[str, Any]:
    return {
        "name": fit.points.name,
        "sentences": [
            *answers(fit, Questions()),
            f"{law_sentence(fit, metric)} {coefficients_sentence(fit)}",
            *checks(fit, Questions()),
        ],
        "charts": list(filter(None, [_frontier(fit, metric), _budgets(fit, metric), _residuals(fit)])),
        "caption": "One dot for each size and budget. The lines are the law's: the lowest loss that compute can buy, "
        "and each budget's loss over size. A pattern in the last chart means that the law does not fit.",
    }


def _rows(part: str, **columns: Any) -> list[dict[str, Any]]:
    values = np.broadcast_arrays(*columns.values())
    rows = list(zip(*(it.tolist() for it in values), strict=True))
    return [dict(zip(columns, row, strict=True), part=part) for row in rows[:: 1 + len(rows) // _MOST_DOTS]]


def _log_axis(title: str) -> alt.X:
    scale = alt.Scale(type="log", nice=False, padding=16)
    return alt.X("x:Q", title=title, scale=scale, axis=alt.Axis(format="~s", labelExpr=LARGE_AS_POWERS, tickCount=3))


def _by_size() -> alt.Color:
    scale, legend = alt.Scale(type="log", scheme="viridis"), alt.Legend(format="~s", tickCount=3)
    return alt.Color("size:Q", title="parameters", scale=scale, legend=legend)


def _drawn(rows: Sequence[dict[str, Any]], x: alt.X, title: str, colour: alt.Color, *, colours_lines: bool) -> Chart:
    base = empty_chart().encode(x, alt.Y("y:Q", title=title, scale=fitted_scale()))
    lines = base.transform_filter(alt.datum.part == "line").mark_line(color="#6b7683", strokeWidth=1.5)
    dots = base.transform_filter(alt.datum.part == "dot").mark_circle(size=60, opacity=1).encode(colour)
    return panel(alt.layer(lines.encode(colour) if colours_lines else lines, dots), rows)


def _frontier(fit: Fit, metric: str) -> Chart:
    points = fit.points
    flops = np.geomspace(points.flops.min(), points.flops.max(), _LINE_POINTS)
    rows = _rows("dot", x=points.flops, y=points.losses, size=points.parameters)
    rows += _rows("line", x=flops, y=fit.laws.first().frontier(flops, fit.cost))
    return _drawn(rows, _log_axis("training FLOPs"), metric, _by_size(), colours_lines=False)


def _budgets(fit: Fit, metric: str) -> Chart | None:
    points, rows, names = fit.points, [], []
    for indices in points.budgets()[-_MOST_BUDGETS:]:
        its = points.only(indices)
        names.append(name := f"{flops_text(its.flops.min())} FLOPs")
        sizes = np.geomspace(its.parameters[0], its.parameters[-1], _LINE_POINTS)
        tokens = np.exp(np.interp(np.log(sizes), np.log(its.parameters), np.log(its.tokens)))
        rows += _rows("dot", x=its.parameters, y=its.losses, budget=name)
        rows += _rows("line", x=sizes, y=fit.laws.first().loss(sizes, tokens), budget=name)
    shades = alt.SchemeParams("purples", extent=[0.45, 1])  # No group has these colours.
    colour = alt.Color("budget:O", title=None, scale=alt.Scale(domain=names, scheme=shades))
    return _drawn(rows, _log_axis("parameters"), metric, colour, colours_lines=True) if rows else None


def _residuals(fit: Fit) -> Chart:
    points = fit.points
    rows = _rows("dot", x=points.flops, y=100 * np.expm1(fit.residuals), size=points.parameters)
    rows += _rows("line", x=np.array([points.flops.min(), points.flops.max()]), y=0.0)
    return _drawn(rows, _log_axis("training FLOPs"), "% above the law", _by_size(), colours_lines=False)
