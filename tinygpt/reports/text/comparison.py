"""A comparison as text: for a terminal, or as Markdown, LaTeX, CSV or JSON.

The tables for people list the best first, with a column for each axis. Each text has two, its groups and its verdicts,
since one would be too wide.
"""

import json
from collections.abc import Iterator, Sequence

import polars as pl

from tinygpt.analysis.grouping.conditions import as_text, shown
from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.grouping.metrics import SOLVED
from tinygpt.analysis.verdicts.caveats import MOST_NAMED
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.analysis.verdicts.costs import cost_phrase, is_uneven, ratio_text
from tinygpt.analysis.verdicts.tuning import unsearched_rate
from tinygpt.reports.text.formatting import number_text, spreadsheet_text
from tinygpt.reports.text.parts import Part, Row, is_baseline, parts_of
from tinygpt.reports.text.terminal import Passage, Table, latex_page, markdown_page, terminal_page
from tinygpt.reports.text.verdict_sentences import who_leads

_WORDS = ("standing", "best run", "verdict", "paired")
_RATIO_HEADINGS = {"FLOPs": "flops_ratio", "params": "parameters_ratio"}
_PAIRING = {
    True: "Paired: the runs of a seed share their batches, and wins counts seeds.",
    False: "Unpaired: the batches or the seeds differ, and wins is over all pairs of runs.",
}


def _contents(comparison: Comparison) -> Iterator[Passage | Table]:
    parts = parts_of(comparison)
    yield from (Passage([headline]) for headline in comparison.headlines)
    yield from filter(None, map(who_leads, parts))
    yield from (table for part in parts for table in (results_table(part), verdicts_table(part)) if table.rows)
    yield from tuning_tables(comparison)
    yield Passage(bullets=comparison.notes)


def as_terminal(comparison: Comparison) -> str:
    return terminal_page(_contents(comparison))


def as_markdown(comparison: Comparison) -> str:
    return markdown_page(_contents(comparison))


def as_latex(comparison: Comparison) -> str:
    return latex_page(_contents(comparison))


def as_csv(comparison: Comparison) -> str:
    names = [
        pl.Series(key, [name and spreadsheet_text(name) for name in comparison.table[key]], pl.String)
        for key in ("group", "corpus", "baseline", "validation", "metric")
    ]
    return comparison.table.with_columns(names).write_csv().rstrip("\n")


def as_json(comparison: Comparison) -> str:
    """An array of the table's rows, with `varied` and `tuned` as objects."""
    rows = comparison.table.to_dicts()
    rows = [row | {key: json.loads(row[key] or "null") for key in ("varied", "tuned")} for row in rows]
    return json.dumps(rows, indent=2, allow_nan=False)


WRITERS = {"table": as_terminal, "markdown": as_markdown, "latex": as_latex, "csv": as_csv, "json": as_json}


def _axis_columns(comparison: Comparison, groups: Sequence[Group]) -> tuple[list[str], list[list[str]]]:
    """The headings, and each group's cells, of the columns that tell these groups apart."""
    keys = [key for key in comparison.short_names if any(it.values.get(key) is not None for it in groups)]
    columns = {comparison.short_names[key]: [shown(it.values.get(key), key) for it in groups] for key in keys}
    if any(it.suffix for it in groups) and keys:
        columns["id"] = [it.suffix for it in groups]
    columns = columns or {"group": [it.label for it in groups]}
    if len({it.scored_on for it in groups}) > 1:
        columns = {"corpus": []} | columns | {"corpus": [it.corpus for it in groups]}
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def _cells(row: Row) -> dict[str, str]:
    """A row's values as text, keyed by column heading."""
    signed = {key: number_text(row[key], signed=True) for key in ("difference", "difference_low", "difference_high")}
    wins = "-" if row["win_probability"] is None else f"{row['win_probability']:.0%}"
    if row["paired"]:  # Where every seed tied, "0 of 6" would read as six losses.
        wins = "-" if row["verdict"] == "identical" else f"{row['seed_wins']:,} of {row['paired_seeds']:,}"
    return {
        **{heading: f"×{ratio_text(row[key])}" if row[key] else "-" for heading, key in _RATIO_HEADINGS.items()},
        "paired": {True: "yes", False: "no", None: "-"}[row["paired"]],
        "standing": row["standing"],
        "completed": f"{row['completed']}/{row['planned']}",
        "solved": "-" if row["solved"] is None else f"{row['solved']}/{row['completed'] + row['diverged']}",
        "diverged": str(row["diverged"]),
        "mean": number_text(row["mean"]),
        "std": number_text(row["std"]),
        "±95%": number_text(
            None if row["mean_high"] is None else max(row["mean_high"] - row["mean"], row["mean"] - row["mean_low"])
        ),
        "best run": row["best_run_id"] or "-",
        "difference": signed["difference"],
        "interval": "-" if row["difference_low"] is None else "{difference_low} to {difference_high}".format(**signed),
        "wins": wins,
        "verdict": "blew up" if row["blown_up"] else row["verdict"] or "-",
        "more seeds": "-" if row["seeds_needed"] is None else f"~{row['seeds_needed']:,}",
    }


def _table(part: Part, caption: str, rows: Sequence[Row], headings: Sequence[str], optional: Sequence[str]) -> Table:
    axes, names = _axis_columns(part.comparison, [row["runs"] for row in rows])
    body = [[*name, *map(_cells(row).__getitem__, headings)] for name, row in zip(names, rows, strict=True)]
    colours = [part.colours.get(row["group"], "") for row in rows]
    dropped = [heading for heading in optional if heading in headings]
    return Table(caption, [*axes, *headings], body, len(axes), _WORDS, dropped, colours=colours)


def results_table(part: Part) -> Table:
    standing = ["standing"] * (len(part.rows) > 1)
    diverged = ["diverged"] * any(row["diverged"] for row in part.rows)
    headings = [
        *standing,
        "mean",
        "std",
        "±95%",
        *["solved"] * (part.chance is not None),
        "completed",
        *diverged,
        "best run",
    ]
    caption = f"{part.comparison.metric} on {part.text} ({'higher' if part.comparison.maximize else 'lower'} is better)"
    table = _table(part, caption, part.rows, headings, ["best run", "±95%", "diverged"])
    if part.chance is not None:
        return table._replace(remark=f"Chance is {number_text(part.chance)}. Solved: at least {SOLVED}.")
    return table._replace(remark=part.comparison.byte_pairs.get(part.text, ""))


def verdicts_table(part: Part) -> Table:
    rows = [row for row in part.rows if not is_baseline(row) and row["difference"] is not None]
    waiting = ["more seeds"] * any(row["seeds_needed"] for row in rows)
    caption = f"Against {part.rows[0]['baseline']} (equivalent within ±{part.comparison.margin:g})"
    costs = [heading for heading, key in _RATIO_HEADINGS.items() if any(is_uneven(row[key]) for row in rows)]
    pairing = [words for is_paired, words in _PAIRING.items() if any(row["paired"] is is_paired for row in rows)]
    headings = ["verdict", "difference", "interval", *["paired"] * (len(pairing) > 1), "wins", *waiting, *costs]
    # A note repeats the ratios of the first few groups.
    is_noted = sum(bool(cost_phrase(row)) for row in part.comparison.table.iter_rows(named=True)) <= MOST_NAMED
    table = _table(part, caption, rows, headings, ["params", "paired", "FLOPs", "wins"])
    return table._replace(remark=" ".join(pairing), kept=["wins", *([] if is_noted else costs)])


def tuning_tables(comparison: Comparison) -> Iterator[Table]:
    """The chosen values, and each winner's score in tuning beside its mean on fresh seeds."""
    if not (winners := comparison.winners):
        return
    axes, names = _axis_columns(comparison, [it.group for it in winners])
    values = [
        [*name, key, as_text(it.trial.values[key]) if key in it.search.space else "not searched"]
        for name, it in zip(names, winners, strict=True)
        for key in filter(None, [*it.search.space, unsearched_rate(it.group, comparison.groups)])
    ]
    yield Table("Chosen by tuning", [*axes, "setting", "value"], values, len(axes) + 2)
    header = [*axes, "trials", "in tuning", "on fresh seeds", "flattered by"]
    for metric in dict.fromkeys(it.search.metric for it in winners if it.judged is not None):
        scores = [
            [
                *name,
                f"{len(it.search.trials):,}",
                *map(number_text, (it.score, it.judged)),
                number_text(it.flattery, signed=True),
            ]
            for name, it in zip(names, winners, strict=True)
            if it.search.metric == metric
        ]
        yield Table(f"The winners' {metric}", header, scores, len(axes), optional=["trials"])
