"""The report: one HTML file with nothing to fetch and no scripts. report.html lays it out."""

import json
import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import polars as pl
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from tinygpt.analysis.envelope import envelope
from tinygpt.analysis.grouping.conditions import as_text
from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.caveats import names_in_sentences
from tinygpt.analysis.verdicts.comparison import Comparison, compare
from tinygpt.analysis.verdicts.tuning import importances
from tinygpt.outcomes import STORED, RunStatus
from tinygpt.reports.html import charts, row_charts
from tinygpt.reports.html.renderer import Renderer
from tinygpt.reports.html.scaling_charts import scaling_section
from tinygpt.reports.html.series_chart import series_figure
from tinygpt.reports.text.comparison import results_table, tuning_tables, verdicts_table
from tinygpt.reports.text.envelope import findings, range_tables
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.ideas import record_table
from tinygpt.reports.text.parts import GREY, PALETTE, Part, is_baseline, parts_of
from tinygpt.reports.text.terminal import Table
from tinygpt.reports.text.verdict_sentences import overview, verdict_sentences, who_leads
from tinygpt.store.records import Search
from tinygpt.system.errors import counted

# What a page can show and stay readable. The tables hold every group.
_MOST = {"texts": 8, "searches": 8, "sentences": 3, "rows": 40, "open rows": 16, "samples": 6, "failures": 50}
_MOST |= {"metrics": 16, "characters": 1500, "commands": 5, "dots": row_charts.MOST_DOTS, "nights": charts.MOST_NIGHTS}
_SETUP = {
    "recipe": "recipe {}",
    "parameters": "{} parameters",
    "steps": "{} steps",
    "batch_size": "batch {}",
    "learning_rate": "rate {}",
    "engine": "{} engine",
    "precision": "{}",
}


def render_report(
    selection: Selection,
    renderer: Renderer,
    comparison: Comparison | None = None,
    write_sample: Callable[[str], str | None] | None = None,
) -> str:
    """Render the report as HTML. Pass the comparison if it was made with options; the default is `compare(selection)`.

    `write_sample` gives text from a run id, for runs that kept none. That takes PyTorch, so it is not the default.
    """
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "counted": counted}
    environment.filters["with_code"] = _with_code
    environment.filters["breakable"] = lambda text: Markup("_<wbr>").join(text.split("_"))
    environment.filters["svg"] = lambda chart: Markup(renderer.draw(chart) or "")
    template = environment.from_string(_resource("report_parts.html") + _resource("report.html"))
    return template.render(page_contents(selection, comparison or compare(selection), write_sample))


def page_contents(
    selection: Selection, comparison: Comparison, write_sample: Callable[[str], str | None] | None = None
) -> dict[str, Any]:
    """All that the template shows, with its charts not yet drawn."""
    parts = parts_of(comparison)
    drawn = [part for part in parts if part.charted][: _MOST["texts"]]
    sound = [group for group in comparison.groups if group.completed and not group.blown_up]
    ranges = envelope(selection, sound or comparison.groups)
    colours = {row["runs"]: part.colour(row) for part in parts for row in part.rows}
    sweeps = len(selection.plans)
    detailed = min(sweeps, selection.detailed_sweeps or sweeps)
    return dict(
        style=Markup(_resource("report.css")),
        comparison=comparison,
        totals=comparison.table.select(pl.col("completed", "diverged", "planned").sum()).row(0, named=True),
        setup=_setup(selection, comparison.groups),
        finished=selection.runs["finished_at"].max(),
        dates=selection.members["night"].drop_nulls().unique().sort().to_list(),
        verdicts=[_verdicts(part, draw=any(part is it for it in drawn)) for part in parts],
        ideas=[series_figure(study) | {"table": record_table(study)} for study in selection.studies],
        tuning_tables=list(tuning_tables(comparison)),
        searches=[
            (it.name, importance_sentence(it.search), charts.trial_charts(it, colours[it.group]))
            for it in comparison.winners[: _MOST["searches"]]
        ],
        scaling=scaling_section(selection),
        **_figures(selection, drawn),
        ranges=ranges,
        range_findings=findings(ranges)
        + ["Groups that blew up are left out."] * bool(sound and comparison.table["blown_up"].sum()),
        ranges_chart=row_charts.ranges_chart(ranges, _MOST["rows"]),
        range_tables=range_tables(ranges, _MOST["failures"]),
        samples=_samples(selection, parts, write_sample),
        failures=_failures(selection, comparison.groups),
        commands=list(dict.fromkeys(selection.commands))[-(selection.detailed_sweeps or 0) :],
        sweep_files=list(dict.fromkeys(selection.sweep_files))[-_MOST["commands"] :],
        only_recent=f"Of the latest {detailed} nights; tinygpt report shows them all." if detailed < sweeps else "",
        is_crowded=any(len(group.completed) > _MOST["dots"] for group in comparison.groups),
        settings=_settings(comparison.groups),
        most=_MOST,
    )


def _with_code(text: str) -> Markup:
    """Set the commands in a sentence as code. Other backticks are a user's."""
    parts = re.split("`((?:tinygpt|sweep) [^`]+)`", text)
    return Markup().join(Markup("<code>%s</code>") % it if place % 2 else it for place, it in enumerate(parts))


def _resource(name: str) -> str:
    return files("tinygpt.reports.html").joinpath(name).read_text(encoding="utf-8")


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
    stored = [run.configuration for group in groups for run in group.runs if run.status in STORED]
    values: dict[str, dict[str, None]] = {}
    for each in {each.config_id: each for each in stored}.values():
        values.setdefault(f"SHA-256 of {each.corpus}", {})[as_text(each.corpus_sha256)] = None
        for key, value in each.facts.items():
            if value is not None and key not in ("corpus", "sweep", "sweep_id", "night"):
                values.setdefault(key, {})[as_text(value)] = None
    return [visible(f"{key} = {' | '.join(texts)}") for key, texts in sorted(values.items())]


def _figure(part: Part, chart: object, most: int) -> dict[str, Any]:
    """What the template needs to show a chart of up to `most` groups, with a caption if it leaves any out."""
    cut = []
    if most < len(part.charted):
        cut.append(f"Showing {most} of {len(part.rows):,} groups: the best, and the baseline.")
    if wild := sum(bool(row["rank"]) for row in part.rows) - len(part.charted):
        cut.append(f"Left out: {counted(wild, 'group')} whose loss grew far beyond the others'.")
    legend = [(row["group"], part.colour(row)) for row in part.leading(len(PALETTE))]
    return {"text": part.text, "chart": chart, "cut": " ".join(cut), "legend": legend}


def _verdicts(part: Part, *, draw: bool) -> dict[str, Any]:
    """One text's results for the template: sentences, tables and, with `draw`, the chart of differences."""
    others = [row for row in part.rows if not is_baseline(row)]
    base = "the baseline" if len(others) > 1 else part.rows[0]["baseline"]
    baseline = next(filter(is_baseline, part.rows), None)
    chart = row_charts.differences_chart(part, part.leading(_MOST["open rows"])) if draw else None
    sentences = [
        (
            "worse" if row["blown_up"] else row["verdict"] or "none",
            *verdict_sentences(row, part.comparison.margin, base, baseline),
        )
        for row in (others if len(others) <= _MOST["sentences"] else ())
    ]
    return _figure(part, chart, _MOST["open rows"]) | {
        "leader": who_leads(part),
        "overview": overview(part.rows) if len(part.rows) != 2 or len(others) != 1 else "",
        "sentences": sentences,
        "results": results_table(part),
        "against": verdicts_table(part),
    }


def _figures(selection: Selection, parts: Sequence[Part]) -> dict[str, list[dict[str, Any]]]:
    few, many = len(PALETTE), _MOST["rows"]
    figures = {
        "axes": _axes_figures(parts),
        "curves": [_figure(part, charts.curve_charts(selection, part), few) for part in parts],
        "metrics": [_metrics_figure(selection, part, _MOST["metrics"] // len(parts)) for part in parts],
        "seeds": [_figure(part, row_charts.seeds_chart(part, part.leading(many)), many) for part in parts],
        "nights": [_figure(part, charts.nights_charts(part), few) for part in parts],
    }
    return {name: [figure for figure in each if figure["chart"]] for name, each in figures.items()}


def _axes_figures(parts: Sequence[Part]) -> list[dict[str, Any]]:
    """Accuracies on different examples of a task are not ranked together, but they share a scale, and so a chart."""
    figures, by_corpus = [], dict[object, list[Part]]()
    for part in parts:
        by_corpus.setdefault(id(part) if part.chance is None else part.rows[0]["corpus"], []).append(part)
    for first, *others in by_corpus.values():
        comparison, rows = first.comparison, [row for part in (first, *others) for row in part.charted]
        remark = " The dashed line is chance." * (first.chance is not None)
        if not others:
            panels = [
                it
                for key in comparison.short_names
                for it in charts.axis_chart(comparison, key, rows, list(map(first.colour, rows)))
            ]
            figure = _figure(first, panels, len(first.rows))
            figures.append(figure | {"cut": figure["cut"] + remark})
            continue
        rows.sort(key=lambda row: row["mean"], reverse=comparison.maximize)  # The first is on the dark line.
        for key in comparison.short_names:
            labels = [charts.line_label(row, comparison, key) for row in rows]
            colours = dict(zip(dict.fromkeys(labels), PALETTE, strict=False))
            panels = charts.axis_chart(comparison, key, rows, [colours.get(it, GREY) for it in labels])
            legend = [it for it in colours.items() if it[0]]
            figures.append({"text": rows[0]["corpus"], "chart": panels, "cut": remark, "legend": legend})
    return figures


def _metrics_figure(selection: Selection, part: Part, most: int) -> dict[str, Any]:
    panels, names = charts.metric_charts(selection, part, most)
    figure = _figure(part, panels, len(PALETTE))
    more = f" Showing {most} of {names:,} metrics. The table metrics has them all." * (names > most)
    chance = " The dashed line is chance." * (part.rows[0]["runs"].newest.values.get("data.kind", "text") != "text")
    return figure | {"cut": figure["cut"] + more + chance}


def _extras(selection: Selection, run_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    rows = selection.runs.filter(pl.col("run_id").is_in(list(run_ids))).select("run_id", "extra").rows()
    return {run_id: json.loads(extra or "{}") for run_id, extra in rows}


def _samples(
    selection: Selection, parts: Sequence[Part], write_sample: Callable[[str], str | None] | None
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


def _failures(selection: Selection, groups: Sequence[Group]) -> Table:
    """The runs that did not complete, gathered by group and cause."""
    lost = [(group, run) for group in groups for run in group.runs if run.status != RunStatus.COMPLETED]
    extras = _extras(selection, [run.run_id for _, run in lost])
    found: dict[tuple[Group, str, str], dict[str, list[int]]] = {}
    for group, run in lost:
        error = (run.metrics["error"] or "")[:300] if run.status == RunStatus.FAILED else ""
        entry = found.setdefault((group, run.status, error), {"seeds": [], "steps": []})
        entry["seeds"].append(run.seed)
        if (step := extras.get(run.run_id, {}).get("diverged_at")) is not None:
            entry["steps"].append(step)
    names, rows = names_in_sentences(groups), []
    for (group, status, error), entry in list(found.items())[: _MOST["failures"]]:
        seeds, steps = entry["seeds"], sorted({min(entry["steps"]), max(entry["steps"])}) if entry["steps"] else []
        what = status + f" at step {' to '.join(map(str, steps))}" * bool(steps) + f": {error}" * bool(error)
        rows.append([names[group], str(len(seeds)), ", ".join(map(str, seeds[:8])) + ", …" * bool(seeds[8:]), what])
    more = f"And {len(found) - len(rows):,} more. `tinygpt runs` lists every run." * (len(rows) < len(found))
    return Table("", ["group", "runs", "seeds", "what happened"], rows, words=["seeds", "what happened"], remark=more)


def importance_sentence(search: Search) -> str:
    """Say which setting mattered most."""
    ranked = importances(search)
    if not ranked:
        return "The trials are too few, or too alike, to say which setting mattered most."
    first, shares = ranked[0], ", ".join(f"{it.key} {it.share:.0%}" for it in ranked)
    if len(ranked) == 1:
        effect = "mattered" if first.is_clear else "made no clear difference in this range"
        return f"{first.key} {effect}: it explains {first.share:.0%} of the variation in the trials' ranks."
    if first.is_clear:
        finding = f"{first.key} mattered most."
    elif first.share:
        finding = f"{first.key} seems to have mattered most, but with so few trials that may be chance."
    else:
        return "No setting made a clear difference on its own."
    return f"{finding} Share of the variation in the trials' ranks that each explains alone: {shares}."
