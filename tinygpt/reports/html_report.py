"""The report: one HTML file with nothing to fetch and no scripts. report.html lays it out."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import polars as pl
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from tinygpt.analysis.caveats import counted
from tinygpt.analysis.comparison import Comparison, compare
from tinygpt.analysis.conditions import as_text
from tinygpt.analysis.envelope import envelope
from tinygpt.analysis.groups import Group
from tinygpt.analysis.selection import Selection
from tinygpt.outcomes import RunStatus
from tinygpt.reports import charts
from tinygpt.reports.comparison_text import Row, cells, is_baseline, rows_by_text
from tinygpt.reports.envelope_text import findings, times
from tinygpt.reports.renderer import Chart, Renderer
from tinygpt.reports.text import visible
from tinygpt.reports.tuning_text import importance_sentence, tuning_tables
from tinygpt.reports.verdict_sentences import overview, verdict_sentences

# What a page can show and stay readable. The tables hold every group.
_MOST = {"corpora": 8, "sentences": 6, "rows": 40, "samples": 6, "failures": 50, "characters": 1500, "commands": 5}
_MOST |= {"searches": 8}
_SETUP = {
    "recipe": "recipe {}",
    "parameters": "{} parameters",
    "steps": "{} steps",
    "batch_size": "batch {}",
    "learning_rate": "rate {}",
    "engine": "{} engine",
    "precision": "{}",
}


@dataclass(frozen=True)
class _Part:
    """The share of the report of the groups that were scored on one text."""

    text: str
    rows: list[Row]
    groups: dict[str, Group]

    def leading(self, most: int) -> list[Row]:
        """The baseline and the groups with the lowest means, `most` in all, in planned order.

        Groups whose loss blew up are left out, since they would flatten the others in a chart.
        """
        sound = [row for row in self.rows if not self.groups[row["group"]].blown_up]
        ranked = sorted(sound, key=lambda row: (not is_baseline(row), _or_last(row["mean"])))
        kept = {row["group"] for row in ranked[:most]}
        return [row for row in self.rows if row["group"] in kept and row["mean"] is not None]

    def groups_of(self, rows: Sequence[Row]) -> list[Group]:
        return [self.groups[row["group"]] for row in rows]

    def figure(self, chart: Chart | None, shown: int, most: int) -> dict[str, Any]:
        """What the template needs to show a chart, with a caption if it leaves groups out."""
        cut = f"Showing {shown} of {len(self.rows):,} groups: those with the lowest means, and the baseline."
        return {"text": self.text, "chart": chart, "cut": cut if len(self.rows) > most else ""}


def _or_last(value: float | None) -> float:
    return math.inf if value is None else value


def render_report(
    selection: Selection,
    renderer: Renderer,
    comparison: Comparison | None = None,
    write_sample: Callable[[str], str | None] | None = None,
) -> str:
    """Render the report as HTML. Pass the comparison if it was made with options; the default is `compare(selection)`.

    `write_sample` gives text from a run id, for runs that kept none. That takes PyTorch, so it is not the default.
    """
    comparison = comparison or compare(selection)
    groups: dict[str, dict[str, Group]] = {}
    for group in comparison.groups:
        groups.setdefault(group.scored_on, {})[group.label] = group
    parts = [_Part(text, rows, groups[text]) for text, rows in rows_by_text(comparison).items()]
    drawn = [part for part in parts if part.leading(2)][: _MOST["corpora"]]
    ranges = envelope(selection, comparison.groups)

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "counted": counted, "cells": cells, "times": times, "tone": _tone}
    environment.filters["svg"] = lambda chart: Markup(renderer.draw(chart) or "")
    sweeps = selection.members["sweep_id"].n_unique()
    detailed = min(sweeps, selection.detailed_sweeps or sweeps)
    return environment.from_string(_resource("report.html")).render(
        style=Markup(_resource("report.css")),
        comparison=comparison,
        totals=comparison.table.select(pl.col("completed", "diverged", "planned").sum()).row(0, named=True),
        setup=_setup(selection, comparison.groups),
        finished=selection.runs["finished_at"].max(),
        verdicts=[_verdicts(part, comparison, draw=part in drawn) for part in parts],
        tuning_tables=list(tuning_tables(comparison.tunings)),
        searches=[
            {"name": it.name, "sentence": importance_sentence(it.search), "chart": charts.trials_chart(it), "cut": ""}
            for it in comparison.tunings[: _MOST["searches"]]
        ],
        **_figures(selection, drawn, comparison.metric),
        ranges=ranges,
        range_findings=findings(ranges),
        ranges_chart=charts.ranges_chart(ranges, _MOST["rows"]),
        samples=_samples(selection, parts, write_sample),
        failures=_failures(selection, comparison.groups),
        commands=list(dict.fromkeys(selection.commands))[-(selection.detailed_sweeps or 0) :],
        only_recent=f"Of the latest {detailed} nights; tinygpt report shows them all." if detailed < sweeps else "",
        is_crowded=any(len(group.completed) > charts.MOST_DOTS for group in comparison.groups),
        settings=_settings(comparison.groups),
        most=_MOST | {"dots": charts.MOST_DOTS, "nights": charts.MOST_NIGHTS},
    )


def _resource(name: str) -> str:
    return files("tinygpt.reports").joinpath(name).read_text(encoding="utf-8")


def _setup(selection: Selection, groups: Sequence[Group]) -> list[str]:
    """Describe what was trained in a few phrases, such as "4,000 steps"."""
    runs = selection.runs.filter(pl.col("run_id").is_in([run.run_id for group in groups for run in group.completed]))
    phrases = []
    for column, phrase in _SETUP.items():
        if values := runs[column].drop_nulls().unique().sort().to_list():
            texts = [visible(value) if isinstance(value, str) else f"{value:,}" for value in values]
            is_span = len(texts) > 1 and runs[column].dtype.is_numeric()
            phrases.append(phrase.format(f"{texts[0]} to {texts[-1]}" if is_span else ", ".join(texts)))
    return phrases


def _settings(groups: Sequence[Group]) -> list[str]:
    """A line for each corpus's hash, and for each setting with the values that it had."""
    stored = [each for group in groups for each in group.configurations if each.stored]
    values: dict[str, dict[str, None]] = {}
    for each in {each.config_id: each for each in stored}.values():
        values.setdefault(f"SHA-256 of {each.corpus}", {})[as_text(each.corpus_sha256)] = None
        for key, value in each.facts.items():
            if value is not None and key not in ("corpus", "sweep", "sweep_id", "night"):
                values.setdefault(key, {})[as_text(value)] = None
    return [visible(f"{key} = {' | '.join(texts)}") for key, texts in sorted(values.items())]


def _verdicts(part: _Part, comparison: Comparison, *, draw: bool) -> dict[str, Any]:
    """One text's verdicts for the template: sentences, table rows and, with `draw`, the chart of differences."""
    others = [row for row in part.rows if not is_baseline(row)]
    if len(others) > _MOST["sentences"]:
        others.sort(key=lambda row: (row["verdict"] != "better", _or_last(row["mean"])))
    base = "the baseline" if len(others) > 1 else part.rows[0]["baseline"]
    baseline = next(filter(is_baseline, part.rows), None)
    leading = part.leading(_MOST["rows"])
    bounded = [row for row in leading if row["difference_low"] is not None and row["verdict"]]
    chart = charts.differences_chart(bounded, comparison.metric, comparison.margin) if bounded and draw else None
    return part.figure(chart, len(leading), _MOST["rows"]) | {
        "overview": overview(part.rows) if len(part.rows) != 2 or len(others) != 1 else "",
        "sentences": [
            (_tone(row), *verdict_sentences(row, comparison.margin, base, baseline))
            for row in others[: _MOST["sentences"]]
        ],
        "rows": part.rows,
        "byte_pairs": comparison.byte_pairs.get(part.text),
    }


def _tone(row: Row) -> str:
    """The CSS class that colours a row's verdict."""
    return "worse" if row["blown_up"] else row["verdict"] or "none"


def _figures(selection: Selection, parts: Sequence[_Part], metric: str) -> dict[str, list[dict[str, Any]]]:
    curves, seeds, nights = [], [], []
    colours = len(charts.PALETTE)
    for part in parts:
        few, many = part.groups_of(part.leading(colours)), part.leading(_MOST["rows"])
        curves.append(part.figure(charts.curves_chart(selection, few), len(few), colours))
        seeds.append(part.figure(charts.seeds_chart(part.groups_of(many), many, metric), len(many), _MOST["rows"]))
        nights.append(part.figure(charts.nights_chart(few, metric), len(few), colours))
    figures = {"curves": curves, "seeds": seeds, "nights": nights}
    return {name: [figure for figure in each if figure["chart"]] for name, each in figures.items()}


def _extras(selection: Selection, run_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    rows = selection.runs.filter(pl.col("run_id").is_in(list(run_ids))).select("run_id", "extra").rows()
    return {run_id: json.loads(extra or "{}") for run_id, extra in rows}


def _samples(
    selection: Selection, parts: Sequence[_Part], write_sample: Callable[[str], str | None] | None
) -> list[dict[str, Any]]:
    """The text that the best run of each leading group wrote."""
    rows = [row for part in parts for row in part.leading(max(1, _MOST["samples"] // len(parts)))][: _MOST["samples"]]
    extras = _extras(selection, [row["best_run_id"] for row in rows])
    samples = []
    for row in rows:
        run_id = row["best_run_id"]
        if text := extras[run_id].get("sample") or (write_sample and write_sample(run_id)):
            lines = str(text)[: _MOST["characters"]].replace("\r\n", "\n").expandtabs(4).strip("\n").split("\n")
            samples.append({**row, "text": "\n".join(map(visible, lines))})
    return samples


def _failures(selection: Selection, groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The runs that did not complete, gathered by group and cause."""
    lost = [(group, run) for group in groups for run in group.runs if run.status != RunStatus.COMPLETED]
    extras = _extras(selection, [run.run_id for _, run in lost])
    found: dict[tuple[Group, str, str], dict[str, Any]] = {}
    for group, run in lost:
        error = (run.metrics["error"] or "")[:300] if run.status == RunStatus.FAILED else ""
        blank: dict[str, Any] = {"group": group, "status": run.status, "error": error, "seeds": [], "steps": []}
        entry = found.setdefault((group, run.status, error), blank)
        entry["seeds"].append(run.seed)
        if (step := extras.get(run.run_id, {}).get("diverged_at")) is not None:
            entry["steps"].append(step)
    return list(found.values())
