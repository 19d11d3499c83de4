"""A comparison as text: for a terminal, or as Markdown, CSV or JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
from rich.cells import cell_len

from tinygpt.analysis.comparison import Comparison
from tinygpt.analysis.conditions import as_text, short_names
from tinygpt.reports.terminal import WIDTH, bullet, room_for_names, table, wrapped
from tinygpt.reports.text import markdown_text, number_text, spreadsheet_text

Row = Mapping[str, Any]

_WORDS = ("best run", "verdict")


def rows_by_corpus(comparison: Comparison) -> dict[str, list[Row]]:
    corpora: dict[str, list[Row]] = {}
    for row in comparison.table.iter_rows(named=True):
        corpora.setdefault(row["corpus"], []).append(row)
    return corpora


def is_baseline(row: Row) -> bool:
    return bool(row["group"] == row["baseline"])


def cells(row: Row) -> dict[str, str]:
    """A row's values as text, keyed by column heading."""
    signed = {key: number_text(row[key], signed=True) for key in ("difference", "difference_low", "difference_high")}
    bounded = row["mean_low"] is not None
    verdict = "baseline" if is_baseline(row) else row["verdict"] or "-"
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


def _tables(comparison: Comparison) -> Iterator[tuple[str, list[Row], list[str]]]:
    """Yield (caption, rows, headings) for two tables per corpus, its groups and its verdicts: one would be too wide."""
    for corpus, rows in rows_by_corpus(comparison).items():
        caption = f"{comparison.metric} on {corpus} (lower is better)"
        yield caption, rows, ["completed", "diverged", "mean", "std", "±95%", "best run"]
        if judged := [row for row in rows if not is_baseline(row) and row["difference"] is not None]:
            caption = f"Against {rows[0]['baseline']} (equivalent within ±{comparison.margin:g})"
            waiting = ["more seeds"] if any(row["seeds_needed"] for row in judged) else []
            yield caption, judged, ["difference", "interval", "wins", "verdict", *waiting]


def as_terminal(comparison: Comparison) -> str:
    """Plain text within 80 columns."""
    lines = []
    for caption, rows, headings in _tables(comparison):
        lines += [*wrapped(caption), *_columns(rows, headings), ""]
    lines += [line for note in comparison.notes for line in bullet(note)]
    return "\n".join(lines).rstrip()


def _columns(rows: list[Row], headings: list[str]) -> list[str]:
    numbers = [list(map(cells(row).__getitem__, headings)) for row in rows]
    title, names = "group", [row["group"] for row in rows]
    if max(map(cell_len, names)) > room_for_names(headings, numbers):
        # The keys move to the heading, which leaves room for the values.
        varied = [json.loads(row["varied"]) for row in rows]
        values = [", ".join(map(as_text, each.values())) for each in varied]
        if varied[0] and len(set(values)) == len(values):
            title, names = ", ".join(short_names(varied[0]).values()), values
    body = [[name, *each] for name, each in zip(names, numbers, strict=True)]
    return table([title, *headings], body, right=set(headings) - set(_WORDS), width=WIDTH)


def as_markdown(comparison: Comparison) -> str:
    lines = []
    for caption, rows, headings in _tables(comparison):
        rules = "".join("---|" if heading in _WORDS else "--:|" for heading in headings)
        lines += [markdown_text(caption), "", f"| group | {' | '.join(headings)} |", f"|---|{rules}"]
        for row in rows:
            texts = [markdown_text(row["group"]), *map(cells(row).__getitem__, headings)]
            lines.append(f"| {' | '.join(texts)} |")
        lines.append("")
    lines += [f"- {markdown_text(note)}" for note in comparison.notes]
    return "\n".join(lines).rstrip()


def as_csv(comparison: Comparison) -> str:
    names = [
        pl.Series(key, [name and spreadsheet_text(name) for name in comparison.table[key]], pl.String)
        for key in ("group", "corpus", "baseline")
    ]
    return comparison.table.with_columns(names).write_csv().rstrip("\n")


def as_json(comparison: Comparison) -> str:
    """An array of the table's rows, with `varied` as an object."""
    rows = [row | {"varied": json.loads(row["varied"])} for row in comparison.table.iter_rows(named=True)]
    return json.dumps(rows, indent=2, allow_nan=False)
