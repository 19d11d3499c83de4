"""What the configurations of a selection are scored on, and which metric is fair to them.

Groups are ranked and judged only among those whose text has one name. A name starts with the validation text, or with
the corpus that validates on a part of itself. Where configurations agree on that and were still scored on different
text, or in different units, the rest of the name says how.
"""

from collections.abc import Collection, Iterable, Sequence

import polars as pl

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.store.records import Configuration

WINDOW_KEYS = {"context", "evaluation.windows", "evaluation.overlap"}
"""These decide which windows of the validation text a loss is the mean of."""
TOKENIZER_KEYS = {"data.tokenizer", "data.vocabulary", "data.tokenizer_sha256", "data.fit_bytes"}
_FITTED_TOKENIZERS = ("seen-bytes", "characters", "wordpiece")


def default_metric(differing: Collection[str], *, has_bits: bool = True) -> str:
    """The metric for runs that differ in these settings. A loss is fair only for the same tokens in the same windows.

    Runs without `bits_per_byte` keep their loss if only their windows differ.
    """
    is_unfair = not TOKENIZER_KEYS.isdisjoint(differing) or (has_bits and not WINDOW_KEYS.isdisjoint(differing))
    return "bits_per_byte" if is_unfair else "validation_loss"


def differences(texts: Iterable[Sequence[Configuration]]) -> set[str]:
    """Which of the settings that bear on fairness differ among the configurations of any one text."""
    found = set()
    for its in texts:
        keys = (*WINDOW_KEYS, *TOKENIZER_KEYS, "precision")
        found |= {key for key in keys if len({it.values[key] for it in its if key in it.values}) > 1}
        if its[0].values.get("data.tokenizer") in _FITTED_TOKENIZERS and len({it.corpus for it in its}) > 1:
            found.add("data.tokenizer")
        if found.isdisjoint(TOKENIZER_KEYS) and len({it.scored_on.unit for it in its}) > 1:  # BPE of other texts.
            found.add("data.tokenizer")
    return found


def shared_validations(every: Iterable[Configuration]) -> set[str]:
    """The validation texts that several corpora have."""
    names = [text for text, _ in {(it.scored_on.validation, it.corpus) for it in every}]
    return {text for text in names if text and names.count(text) > 1}


def token_unit(each: Configuration) -> str:
    return each.scored_on.unit.replace("its corpus", each.corpus)


def name_texts(
    every: Sequence[Configuration], selection: Selection, metric: str | None, *, by_windows: bool = False
) -> list[str]:
    """The name of each one's text. Without a metric, it has only what holds for every metric.

    With `by_windows`, different samples of one validation text count as different texts.
    """
    shared, kind = shared_validations(every), "text" if selection.scores else "validation text"
    as_saved = selection.own_text if metric == "bits_per_byte" else ()
    parts = selection.scores.parts if selection.scores else {}
    partial = selection.runs.filter(pl.col("run_id").is_in(list(parts))).select("config_id", "run_id").rows()
    scored = {name: parts[run_id] for name, run_id in partial}
    rows = []
    for each in every:
        text = each.scored_on.validation
        start = f"the {kind} {text}" if text in shared else f"{text}, after training on " * bool(text) + each.corpus
        details = (
            each.scored_on.part,
            f"training text of {each.corpus}" if metric == "training_loss" else "",
            token_unit(each) if metric and (metric.endswith("_loss") or metric == "accuracy") else "",
            each.scored_on.windows if by_windows else "",
            "split as it was saved" if each.group_id in as_saved else scored.get(each.config_id, ""),
        )
        rows.append((start, *details))
    # A detail is named only where it differs among those that agree on all before it.
    words: dict[tuple[str, ...], set[str]] = {}
    for row in set(rows):
        for at in range(1, len(row)):
            words.setdefault(row[:at], set()).add(row[at])
    said = [", ".join(row[at] for at in range(1, len(row)) if row[at] and len(words[row[:at]]) > 1) for row in rows]
    return [f"{row[0]} ({its})" if its else row[0] for row, its in zip(rows, said, strict=True)]
