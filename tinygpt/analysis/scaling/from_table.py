"""The points of a scaling study, from a CSV file."""

import csv
import io
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median_low

from tinygpt.analysis.scaling.points import Observation, Points, gathered
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.system.errors import InputError, Problems, counted

LARGEST_TABLE = 32 * 2**20

_LETTERS = {"parameters": "N", "tokens": "D", "flops": "C", "loss": "L"}
_NEEDED = "the column loss, and two of parameters, tokens and flops (or N, D and C)"
_DIVERGED = ("", "nan", "inf", "infinity", "diverged")
_MOST_NAMED = 10
_SMALL_COUNT = 10_000


def table_points(path: Path, by: Sequence[str] = ()) -> list[Points]:
    """The points of each value of the columns in `by`. Rows with the same size and tokens are averaged."""
    (_, header), *rows = _read_rows(path)
    # Letters keep their case if any is a capital, since beside N or D a d is the width.
    cased = str if {*map(str.strip, header)} & {"N", "D", "C"} else str.upper
    names, by = (
        [cased(it) if len(it) == 1 else it.lower() for it in map(str.strip, words)]
        for words in (header, [word for each in by for word in each.split(",")])
    )
    places = _places(path, header, names, by)
    cells = [{key: "".join(row[at : at + 1]).strip() for key, at in places.items()} for _, row in rows]
    has_decimal_comma = any("," in it["loss"] for it in cells) and not any("." in it["loss"] for it in cells)
    problems, groups, diverged = Problems(), dict[str, dict[tuple[float, float], Observation]](), []
    last = max([*places.values(), *map(names.index, by)])
    for (line, row), its in zip(rows, cells, strict=True):
        with problems.gather(f"{path}, line {line}: "):
            if any(cell.strip() for cell in row[len(names) :]) or last >= len(row):
                raise InputError(f"it has {len(row)} cells, and the first row has {len(names)}")
            if its["loss"].lower().lstrip("+-") in _DIVERGED:
                diverged.append(str(line))
                continue
            numbers = {key: _number(key, cell, has_decimal_comma) for key, cell in its.items()}
            size, tokens, flops = _sizes(numbers)
            group = groups.setdefault(", ".join(f"{it}={row[names.index(it)].strip()}" for it in by), {})
            group.setdefault((size, tokens), Observation(size, tokens, flops, {})).losses[line] = numbers["loss"]
        if len(problems.found) == _MOST_NAMED:
            break
    problems.check()
    if not groups:
        raise InputError(f"no row of {path} has a loss. Check that column.")
    others = {name: at for at, name in enumerate(names) if name and at not in places.values() and name not in by}
    notes = [*_pooled_columns([row for _, row in rows], others, sum(map(len, groups.values())), len(diverged))]
    notes += _small_counts([pair for points in groups.values() for pair in points])
    if diverged:
        lines = f"line{'s' * (len(diverged) > 1)} {listed(diverged)}"
        notes.append(f"Skipped {counted(len(diverged), 'row')} that diverged or gave no loss: {lines}.")
    return [gathered(None, label, points.values(), notes) for label, points in groups.items()]


def _places(path: Path, header: Sequence[str], names: Sequence[str], by: Sequence[str]) -> dict[str, int]:
    """Where each quantity is. A C beside parameters and tokens is something else, and an L may be layers."""
    letters = {key: it for key, it in _LETTERS.items() if key != "flops" or not {"parameters", "tokens"} <= {*names}}
    if {*names} - {*_LETTERS, *_LETTERS.values(), *by, "seed", ""}:  # One of these others may be the loss.
        del letters["loss"]
    chosen = {key: key if key in names else letters.get(key, key) for key in _LETTERS}
    found = {key: name for key, name in chosen.items() if name in names}
    first_row = f"its first row has {reprlib.repr(', '.join(header))}"
    if "loss" not in found or len(found) < 3:
        raise InputError(f"{path} needs {_NEEDED}, and {first_row}.")
    for name in (*found.values(), *by):
        if names.count(name) != 1:
            raise InputError(f"{path} needs one column called {name}, and {first_row}.")
    return {key: names.index(name) for key, name in found.items()}


def _sizes(given: Mapping[str, float]) -> tuple[float, float, float]:
    """The parameters, tokens and FLOPs. One that is missing follows from C = 6ND."""
    size = given.get("parameters") or given["flops"] / (6 * given["tokens"])
    tokens = given.get("tokens") or given["flops"] / (6 * size)
    flops = given.get("flops", 6 * size * tokens)
    if min(size, tokens) < 1 or not 1e-3 < flops / (6 * size * tokens) < 1e3:
        raise InputError(
            f"{flops:g} FLOPs do not fit its size or tokens, since C is about 6ND. Write each as a plain count, "
            "such as 6e15, or remove that column."
        )
    return size, tokens, flops


def _small_counts(pairs: Sequence[tuple[float, float]]) -> Iterator[str]:
    """A table in whole millions fits just as well, but every budget and prediction is then off by that factor."""
    for name, counts in zip(_LETTERS, zip(*pairs, strict=True), strict=False):
        if (middle := median_low(counts)) < _SMALL_COUNT:
            yield (
                f"A typical row has only {middle:,.0f} {name}. If that means millions or billions, write them out, "
                f"as in {middle:.0f}e6, or the budgets and predictions are wrong."
            )


def _pooled_columns(
    rows: Sequence[Sequence[str]], others: Mapping[str, int], points: int, skipped: int
) -> Iterator[str]:
    """Rows that share a point count as its seeds, which is wrong if another column makes them alternatives."""
    counts = {name: len({cell.strip() for row in rows for cell in row[at : at + 1]}) for name, at in others.items()}
    names = [name for name, count in counts.items() if 1 < count < points and not name.endswith("seed")]
    if names and points < len(rows) - skipped:
        yield (
            f"Rows with the same size and tokens are averaged, whatever their {', '.join(names[:3])}. To fit and "
            f"compare alternatives, use --by {names[0]}."
        )


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_TABLE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(content) > LARGEST_TABLE:
        raise InputError(f"{path} is over 32 MiB, too large for a table of runs")
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file in UTF-8. Save the table as CSV.")
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's note of the separator
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count)
    )
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
    if len(rows) < 2:
        raise InputError(f"{path} has no rows. It needs a first row with {_NEEDED}, and then one for each run.")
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
    if column != "loss" and value < 100 and not value.is_integer():
        raise InputError(f"{column} is {cell}, but should be a count: {cell}e6 for millions, {cell}e9 for billions")
    return value
