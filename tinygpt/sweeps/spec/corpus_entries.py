"""Reading the entries of a sweep file's `corpora`: a path, a table that says how to read it, a mixture or a task."""

import json
import math
import os
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, get_args

from tinygpt.data.reading.corpora import default_name, locate
from tinygpt.data.reading.sources import CorpusSource
from tinygpt.data.reading.tasks import TASK, locate_task
from tinygpt.settings.data import Columns, Format
from tinygpt.system.errors import InputError, did_you_mean

_LONGEST_NAME = 200
_READING_KEYS = ("column", "prompt", "answer", "config", "format")
_FILE_KEYS = ("path", *_READING_KEYS, "sha256")
_MIXTURE = 'mix = [{ path = "a.txt", weight = 0.7 }, { path = "b.txt", weight = 0.3 }]'


def read_entry(entry: Any, folder: Path) -> list[CorpusSource]:
    """The corpora that one entry stands for: several if it is a mixture with lists of weights."""
    if isinstance(entry, Mapping) and "task" in entry:
        return [_task(_table(entry, "a task", ["task", "options", "validation", "name", "sha256"]), folder)]
    table = _table(entry, "a corpus", [*_FILE_KEYS, "name", "validation", "mix", "task"])
    name = checked_name(table["name"]) if "name" in table else None
    shared = {key: table[key] for key in _READING_KEYS if key in table}
    validation = None
    if "validation" in table:
        inherited = {key: value for key, value in shared.items() if key != "format"}
        validation = _file(inherited | _table(table["validation"], "a validation text", _FILE_KEYS), folder)
    if "mix" not in table:
        return [replace(_file(table, folder), name=name, validation=validation)]

    if table.keys() & {"path", "sha256"} or not isinstance(table["mix"], list | tuple) or not table["mix"]:
        raise InputError(f"a mixture has no path or sha256, and lists its corpora, as in {_MIXTURE}")
    tables = [shared | _table(it, "a mixture's corpus", [*_FILE_KEYS, "weight"]) for it in table["mix"]]
    parts, weights = [_file(it, folder) for it in tables], [it.get("weight") for it in tables]
    name = name or "+".join(default_name(part.location) for part in parts)
    is_swept = any(isinstance(weight, list | tuple) for weight in weights)
    return [
        CorpusSource(
            "",
            "-".join([name, *(f"{weight:g}" for weight in each)]) if is_swept else name,
            validation=validation,
            mix=tuple(zip(parts, each, strict=True)),
        )
        for each in _weight_sets(weights)
    ]


def in_place_of(earlier: Sequence[CorpusSource] | None, sources: Sequence[CorpusSource]) -> list[CorpusSource]:
    """The corpora that replace `earlier` ones. If all of those had hashes, as a bundle's do, the hashes still hold."""
    pinned = tuple(dict.fromkeys(it for source in earlier or () for it in source.stands_for or [source]))
    if not all(it.sha256 for it in pinned):
        return list(sources)
    return [source if source.sha256 else replace(source, stands_for=pinned) for source in sources]


def located_entry(entry: Any, folder: Path) -> Any:
    """A valid entry with its paths made absolute, so that it means the same in any folder."""
    if isinstance(entry, list | tuple):
        return [located_entry(it, folder) for it in entry]
    if isinstance(entry, Mapping) and "task" in entry:
        return {**entry, "task": locate_task(str(entry["task"]).removeprefix(TASK), folder).removeprefix(TASK)}
    if isinstance(entry, Mapping):
        return {k: located_entry(v, folder) if k in ("path", "validation", "mix") else v for k, v in entry.items()}
    return locate(os.fspath(entry), folder)


def _table(entry: Any, what: str, keys: Sequence[str]) -> dict[str, Any]:
    table = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    for key in table.keys() - set(keys):
        hint = did_you_mean(str(key), keys) or f" Its keys are {', '.join(keys)}."
        raise InputError(f"{what} has no key {key!r}.{hint}")
    return table


def _file(table: Mapping[str, Any], folder: Path) -> CorpusSource:
    if not isinstance(table.get("path"), str | os.PathLike):
        raise InputError('a corpus is a path in quotes, or { name = "poems", path = "poems.txt" }')
    formats, asked = get_args(Format), str(table.get("format", "")).strip().lower()
    if "format" in table and asked not in formats:
        raise InputError(f"format is {reprlib.repr(table['format'])}, but should be one of {', '.join(formats)}")
    return CorpusSource(
        locate(os.fspath(table["path"]), folder),
        column=_columns(table, "column"),
        prompt=_columns(table, "prompt"),
        answer=str(table["answer"]) if "answer" in table else None,
        config=str(table["config"]) if "config" in table else None,
        format=next((it for it in formats if it == asked), None),
        sha256=_sha256(table),
    )


def _columns(table: Mapping[str, Any], key: str) -> Columns | None:
    if isinstance(names := table.get(key), list | tuple):
        return tuple(map(str, names))
    return None if names is None else str(names)


def _sha256(table: Mapping[str, Any]) -> str | None:
    return str(table["sha256"]).strip().lower() if "sha256" in table else None


def _task(table: Mapping[str, Any], folder: Path) -> CorpusSource:
    """By default it is named after its options too, so that a sweep can list one task several times."""
    location = locate_task(str(table["task"]).removeprefix(TASK), folder)
    held_out = _table(table.get("validation", {}), "a task's validation", ["options"])
    options = [it.get("options", {}) for it in (table, held_out)]
    try:
        text = json.dumps([{**it} for it in options], sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("a task's options are a table of plain values, as in options = { pairs = 4 }") from None
    name = "-".join([default_name(location), *(f"{key}-{value}" for key, value in options[0].items())])
    name = checked_name(table.get("name", name[:_LONGEST_NAME]))
    return CorpusSource(location, name, task_options=text, sha256=_sha256(table))


def _weight_sets(weights: Sequence[Any]) -> list[list[float]]:
    """Lists of weights are read side by side. Corpora without a weight share what the others leave of 1."""
    lengths = {len(weight) for weight in weights if isinstance(weight, list | tuple)} or {1}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError("a mixture's lists of weights are read side by side. Give each the same number of weights.")
    sets = []
    for index in range(lengths.pop()):
        given = [_weight(weight[index] if isinstance(weight, list | tuple) else weight) for weight in weights]
        left = round(1 - sum(filter(None, given)), 12)
        if None in given and left < 0:
            raise InputError(
                "a corpus without a weight gets what the others leave of 1, and none is left. Give it one."
            )
        sets.append([left / given.count(None) if weight is None else weight for weight in given])
        if not any(sets[-1]):
            raise InputError("all of a mixture's weights are 0. Raise one.")
    return sets


def _weight(value: Any) -> float | None:
    if value is None:
        return None
    try:
        weight = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if weight != 0 and not 1e-6 <= weight <= 1e9:
        raise InputError(f"a weight is {reprlib.repr(value)}, but should be 0 or a positive number, such as 0.3")
    return weight


def checked_name(value: Any) -> str:
    """The name that a sweep file gives to a corpus, an arm or the sweep."""
    name = unicodedata.normalize("NFC", str(value).strip())
    is_one_line = {"Cc", "Cs", "Zl", "Zp"}.isdisjoint(map(unicodedata.category, name))
    if not isinstance(value, str | int | date) or not name or len(name) > _LONGEST_NAME or not is_one_line:
        raise InputError(f"a name is one line of 1 to {_LONGEST_NAME} characters, not {reprlib.repr(value)}")
    return name
