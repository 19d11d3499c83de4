"""The points of a scaling study, from a sweep's runs or from a table."""

import csv
import io
import json
import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from tinygpt.analysis.conditions import Conditions
from tinygpt.analysis.groups import BLOWN_UP, METRICS, Group, group_runs
from tinygpt.analysis.scaling import MOST_PASSES, Points
from tinygpt.analysis.selection import Selection
from tinygpt.store.run_sizes import run_size
from tinygpt.system.errors import InputError, Problems

COUNTS = ("all", "non-embedding")
LARGEST_TABLE = 32 * 2**20

_COLUMNS = ("parameters", "tokens", "loss")
_MOST_NAMED = 10


class _Row(NamedTuple):
    parameters: float
    tokens: float
    flops: float
    losses: list[float]


def _points(corpus: str | None, group: str, rows: Iterable[_Row], notes: Sequence[str] = ()) -> Points:
    ordered = sorted(rows)  # So that the order of a table's rows moves no interval.
    columns = np.array([(*row[:3], geometric_mean(row.losses)) for row in ordered], float).reshape(-1, 4).T
    parameters, tokens, flops, losses = columns
    return Points(corpus, group, parameters, tokens, flops, losses, sum(len(row.losses) for row in ordered), notes)


def sweep_points(
    selection: Selection, by: Sequence[str] = (), where: Conditions = (), metric: str | None = None, count: str = "all"
) -> tuple[list[Points], str]:
    """The points of each corpus and each value of `by`, and the metric that their losses are in."""
    if count not in COUNTS:
        raise InputError(f"--count is {count!r}, but must be one of: {', '.join(COUNTS)}.")
    if metric not in (None, *(losses := [it for it in METRICS if it != "seconds"])):
        raise InputError(f"--metric is {metric!r}, but must be one of: {', '.join(losses)}.")
    grouping = group_runs(selection, [*by, "corpus"], where)
    metric = metric or (
        "bits_per_byte" if grouping.tokenizers_differ or grouping.differences("context") else METRICS[0]
    )
    columns = selection.runs.select("run_id", "settings", "extra", "parameters", "tokens_seen")
    stored = {row["run_id"]: row for row in columns.iter_rows(named=True)}
    return [_of_group(it, it.label if it.values else "", stored, metric, count) for it in grouping.groups], metric


def _of_group(group: Group, label: str, stored: dict[str, dict[str, Any]], metric: str, count: str) -> Points:
    experiments: dict[str, _Row] = {}
    scored, passes = group.scored(metric), 0.0
    sound = [run for run in scored if (run.metrics["growth"] or 0) <= BLOWN_UP and run.metrics[metric] > 0]
    for run in sound:
        if (name := run.configuration.experiment) not in experiments:
            size = run_size(row := stored[run.run_id])
            parameters = row["parameters"] if count == "all" else max(1, size.non_embedding_parameters)
            experiments[name] = _Row(parameters, row["tokens_seen"], size.flops, [])
            passes = max(passes, json.loads(row["extra"]).get("passes", 0))
        experiments[name].losses.append(run.metrics[metric])
    worst_first = sorted(experiments.values(), key=lambda row: -geometric_mean(row.losses))
    best, notes = {row[:2]: row for row in worst_first}, []
    if len(best) < len(experiments):
        notes.append(
            "Several configurations have the same size and tokens, and the best of them is fitted. To fit and "
            "compare alternatives, use --by."
        )
    if lost := len(group.runs) - len(sound):
        notes.append(f"{lost:,} of {len(group.runs):,} runs diverged or have no result yet, and are left out.")
    if passes > MOST_PASSES:
        notes.append(f"Some runs read the corpus {passes:.1f} times, which bends the curve. Use more text.")
    return _points(group.scored_on, label, best.values(), notes)


def table_points(path: Path, by: Sequence[str] = ()) -> list[Points]:
    """The points of each value of the columns in `by`. Rows with the same size and tokens are averaged."""
    (_, header), *rows = _read_rows(path)
    names, by = [name.strip().lower() for name in header], [word.strip().lower() for it in by for word in it.split(",")]
    for name in (*_COLUMNS, *by):
        if names.count(name) != 1:
            raise InputError(
                f"{path} needs one column called {name}, and its first row has {reprlib.repr(', '.join(header))}. "
                f"A table has the columns {', '.join(_COLUMNS)}."
            )
    columns = [[row[at].strip() if at < len(row) else "" for _, row in rows] for at in map(names.index, _COLUMNS)]
    has_decimal_comma = any("," in cell for cell in columns[2]) and not any("." in cell for cell in columns[2])
    problems, groups = Problems(), dict[str, dict[tuple[float, float], _Row]]()
    for (line, row), cells in zip(rows, zip(*columns, strict=True), strict=True):
        with problems.gather(f"{path}, line {line}: "):
            if any(cell.strip() for cell in row[len(names) :]) or any(names.index(it) >= len(row) for it in by):
                raise InputError(f"it has {len(row)} cells, and the first row has {len(names)}")
            size, tokens, loss = (_number(*it, has_decimal_comma) for it in zip(_COLUMNS, cells, strict=True))
            group = groups.setdefault(", ".join(f"{it}={row[names.index(it)].strip()}" for it in by), {})
            group.setdefault((size, tokens), _Row(size, tokens, 6 * size * tokens, [])).losses.append(loss)
        if len(problems.found) == _MOST_NAMED:
            break
    problems.check()
    return [_points(None, label, points.values()) for label, points in groups.items()]


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_TABLE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(content) > LARGEST_TABLE:
        raise InputError(f"{path} is over 32 MiB, too large for a table of runs")
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save the table as CSV.")
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's note of the separator
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count)
    )
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
    if len(rows) < 2:
        raise InputError(
            f"{path} has no rows. It needs a first row of {', '.join(_COLUMNS)}, and then one for each run."
        )
    return rows


def _number(column: str, cell: str, has_decimal_comma: bool) -> float:
    """A spreadsheet may group digits. Whether a comma does that or marks the decimals, the losses tell."""
    grouping, decimal = ".," if has_decimal_comma else ",."
    text = cell
    if column != "loss" and re.fullmatch(rf"\d{{1,3}}([{grouping}'’\s]\d{{3}})+([{decimal}]\d*)?", cell):
        text = re.sub(rf"[{grouping}'’\s]", "", cell)
    try:
        value = float(text.replace(decimal, "."))
    except ValueError:
        value = math.nan
    if not 1e-30 < value < 1e30:
        raise InputError(f"{column} is {reprlib.repr(cell)}, but should be a positive number. Mend or remove the row.")
    return value
