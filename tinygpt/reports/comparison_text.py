"""A comparison as text: for a terminal, or as Markdown, CSV or JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from tinygpt.analysis.baselines import values_only
from tinygpt.analysis.comparison import Comparison
from tinygpt.reports.tables import Table
from tinygpt.reports.terminal import bullet, wrapped
from tinygpt.reports.text import markdown_text, number_text, spreadsheet_text
from tinygpt.reports.tuning_text import tuning_tables

Row = Mapping[str, Any]

_WORDS = ("best run", "verdict")


def rows_by_text(comparison: Comparison) -> dict[str, list[Row]]:
    """The rows that are compared with each other, by the text that they were scored on."""
    texts: dict[str, list[Row]] = {}
    for row, group in zip(comparison.table.iter_rows(named=True), comparison.groups, strict=True):
        texts.setdefault(group.scored_on, []).append(row)
    return texts


def is_baseline(row: Row) -> bool:
    return bool(row["group"] == row["baseline"])


def cells(row: Row) -> dict[str, str]:
    """A row's values as text, keyed by column heading."""
    signed = {key: number_text(row[key], signed=True) for key in ("difference", "difference_low", "difference_high")}
    bounded = row["mean_low"] is not None
    verdict = "blew up" if row["blown_up"] else "baseline" if is_baseline(row) else row["verdict"] or "-"
    return {
        "completed": f"{row['completed']}/{row['planned']}",
        "diverged": str(row["diverged"]),
        "mean": number_text(row["mean"]),
        "std": number_text(row["std"]),
        "±95%": number_text(row["mean_high"] - row["mean"] if bounded else None),
        "best run": row["best_run_id"] or "-",
        "difference": signed["difference"],
        "interval": "-" if row["difference_low"] is None else "{difference_low} to {difference_high}".format(**signed),
        "wins": "-" if row["win_probability"] is None else f"{row['win_probability']:.0%}",
        "verdict": verdict,
        "more seeds": "-" if row["seeds_needed"] is None else f"~{row['seeds_needed']:,}",
    }


def _tables(comparison: Comparison) -> Iterator[Table]:
    """The tables of tuning, and then two for each text, its groups and its verdicts: one would be too wide."""
    yield from tuning_tables(comparison.tunings)
    for text, rows in rows_by_text(comparison).items():
        caption = f"{comparison.metric} on {text} (lower is better)"
        headings = ["completed", "diverged", "mean", "std", "±95%", "best run"]
        yield _table(comparison, caption, rows, headings)._replace(remark=comparison.byte_pairs.get(text, ""))
        if judged := [row for row in rows if not is_baseline(row) and row["difference"] is not None]:
            caption = f"Against {rows[0]['baseline']} (equivalent within ±{comparison.margin:g})"
            waiting = ["more seeds"] if any(row["seeds_needed"] for row in judged) else []
            yield _table(comparison, caption, judged, ["difference", "interval", "wins", "verdict", *waiting])


def _table(comparison: Comparison, caption: str, rows: list[Row], headings: list[str]) -> Table:
    body = [[row["group"], *map(cells(row).__getitem__, headings)] for row in rows]
    varied = [json.loads(row["varied"]) for row in rows]
    brief = [", ".join(comparison.short_names[key] for key in varied[0]), *map(values_only, varied)]
    is_clear = varied[0] and len(set(brief[1:])) == len(rows)
    return Table(caption, ["group", *headings], body, set(headings) - set(_WORDS), brief if is_clear else [])


def as_terminal(comparison: Comparison) -> str:
    """Plain text within 80 columns."""
    lines = [line for headline in comparison.headlines for line in (*wrapped(headline), "")]
    for each in _tables(comparison):
        lines += [*each.as_terminal(), ""]
    lines += [line for note in comparison.notes for line in bullet(note)]
    return "\n".join(lines).rstrip()


def as_markdown(comparison: Comparison) -> str:
    lines = [line for headline in comparison.headlines for line in (f"**{markdown_text(headline)}**", "")]
    for each in _tables(comparison):
        lines += [*each.as_markdown(), ""]
    lines += [f"- {markdown_text(note)}" for note in comparison.notes]
    return "\n".join(lines).rstrip()


def as_csv(comparison: Comparison) -> str:
    names = [
        pl.Series(key, [name and spreadsheet_text(name) for name in comparison.table[key]], pl.String)
        for key in ("group", "corpus", "baseline", "validation")
    ]
    return comparison.table.with_columns(names).write_csv().rstrip("\n")


def as_json(comparison: Comparison) -> str:
    """An array of the table's rows, with `varied` and `tuned` as objects."""
    rows = comparison.table.to_dicts()
    rows = [row | {key: json.loads(row[key] or "null") for key in ("varied", "tuned")} for row in rows]
    return json.dumps(rows, indent=2, allow_nan=False)
