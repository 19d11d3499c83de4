"""What `tinygpt evaluate` does: score a checkpoint, or those of some stored runs that have no score on the text yet."""

import json
import logging
import reprlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

import polars as pl

from tinygpt.analysis.grouping.groups import group_runs
from tinygpt.analysis.grouping.selection import Scores, Selection
from tinygpt.analysis.verdicts.overlap import warn_of_overlap
from tinygpt.checkpoints.checkpoint import Checkpoint, weights_sha256
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.tokenizing.encoder import MOST_LOST
from tinygpt.execution.placement import MemoryNeed, memory_need, place
from tinygpt.execution.scorer import Scoring, score_runs
from tinygpt.outcomes import ACCURACIES, RunStatus
from tinygpt.store.lookup import record_of
from tinygpt.store.runs import read_runs
from tinygpt.store.store import Store
from tinygpt.store.tables.evaluations import SCHEMA, add_scores, models_of, read_scores
from tinygpt.store.tables.schemas import run_frames
from tinygpt.system.errors import DamageError, InputError, StoreError
from tinygpt.system.limits import available_memory
from tinygpt.training.scoring import Score, score_checkpoint, scoring_settings
from tinygpt.training.sources import fetch

_log = logging.getLogger(__name__)
_MOST_OVERLOOKED = 0.0005
"""Leaving out this share of a text's bytes, even at 20 bits each, moves a score by no more than the default margin."""
_SAVE_SECONDS = 10


def _row(model: dict[str, Any], text: Corpus, score: Score) -> dict[str, Any]:
    fields = asdict(score)
    extra = json.dumps({"unknown": fields.pop("unknown"), **fields.pop("of_examples")}, ensure_ascii=False)
    return model | {"corpus": text.name, "corpus_sha256": text.sha256, "extra": extra} | fields


def _warn_of_foreign_ids(text: Corpus, tokenizers: Iterable[str]) -> None:
    """Nothing tells which tokenizer made ids, and a model that fitted its own to a text is unlikely to share it."""
    if text.holds_ids and (kinds := sorted(set(tokenizers) - {"ids", "file"})):
        _log.warning(
            "%s holds token ids, but the model was trained on text (tokenizer %s). The score means nothing unless the "
            "ids are that tokenizer's own. If in doubt, give the text.",
            *(text.name, ", ".join(kinds)),
        )


def evaluate_checkpoint(checkpoint: Checkpoint, text: Corpus, threads: int) -> pl.DataFrame:
    """One row like those of the table `evaluations`, which is not stored."""
    _warn_of_foreign_ids(text, [checkpoint.tokenizer.kind])
    if checkpoint.corpus_sha256 == text.sha256 and text.kind != "task":  # A task is scored on what it holds out.
        _log.warning("the model was trained on %s, so its score there rewards memorizing", text.name)
    model = {"run_id": checkpoint.run_id, "sweep_id": None, "weights_sha256": weights_sha256(checkpoint.weights)}
    return pl.DataFrame([_row(model, text, score_checkpoint(checkpoint, text, threads))], schema=SCHEMA)


def runs_to_score(selection: Selection, where: Sequence[str]) -> pl.DataFrame:
    """The completed runs that count toward the sweeps' verdicts, as rows of `runs` in planned order."""
    wanted = selection.judged.select("run_id").unique(maintain_order=True)
    if where:
        groups = group_runs(selection, where=where).groups
        wanted = wanted.filter(pl.col("run_id").is_in([run.run_id for group in groups for run in group.runs]))
    runs = wanted.join(selection.runs.filter(status=RunStatus.COMPLETED), on="run_id", maintain_order="left")
    if runs.is_empty():
        raise InputError(f"{selection.title} has no completed run to score. `tinygpt runs` shows their status.")
    return runs


def stored_run(store: Store, run_id: str) -> pl.DataFrame:
    """One run's row of `runs`."""
    [(_, run)] = read_runs(store, [record_of(run_id, store).run_id], is_trusted=lambda key, file: True)
    if isinstance(run, DamageError):
        raise run
    return run_frames([run], store.url)["runs"]


def evaluate_runs(
    store: Store,
    runs: pl.DataFrame,
    text: Corpus,
    workers: int,
    trust_code: bool,
    on_progress: Callable[[int, int], None],
) -> pl.DataFrame:
    """The rows of `evaluations` for these rows of `runs`, in their order. What was scored is kept however this ends.

    `on_progress` is told how many runs have been scored, and how many needed it.
    """
    _warn_of_foreign_ids(text, runs["tokenizer"])
    warn_of_overlap(store, runs, text)
    models = models_of(runs)
    known = read_scores(store, models, text.sha256)
    missing = {it["run_id"]: it for it in models.join(known, on="run_id", how="anti").iter_rows(named=True)}
    scoring = Scoring(store.url, text, trust_code)
    if len(missing) > 1:
        workers = _affordable_workers(scoring, runs.filter(pl.col("run_id").is_in(list(missing))), workers)
    on_progress(0, len(missing))
    rows: list[dict[str, Any]] = []
    saved, saved_at = 0, time.monotonic()
    try:
        with closing(score_runs(scoring, list(missing), workers)) as scores:
            for run_id, score in scores:
                rows.append(_row(missing[run_id], text, score))
                on_progress(len(rows), len(missing))
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    with suppress(StoreError):  # The last save tries again, and reports it.
                        add_scores(store, pl.DataFrame(rows[saved:], schema=SCHEMA))
                        saved = len(rows)
                    saved_at = time.monotonic()
    finally:
        try:
            add_scores(store, pl.DataFrame(rows[saved:], schema=SCHEMA))
        except StoreError as error:
            _log.warning("the scores could not be kept: %s", error)
    found = pl.concat([known, pl.DataFrame(rows, schema=SCHEMA)]).with_columns(corpus=pl.lit(text.name))
    return runs.select("run_id").join(found, on="run_id", maintain_order="left")


def _affordable_workers(scoring: Scoring, runs: pl.DataFrame, workers: int) -> int:
    """As many workers as the memory has room for. Untrusted code is refused here, before any run is scored."""
    has_own_code = pl.col("settings").str.json_path_match("$.model.code").is_not_null()
    needed = MemoryNeed()
    for run_id in {*runs.filter(has_own_code)["run_id"].head(1), runs.sort("parameters")["run_id"][-1]}:
        checkpoint = fetch(run_id, scoring.store, trust_code=scoring.trust_code)
        checkpoint.allow_code()
        needed = needed.covering(memory_need(scoring_settings(checkpoint), checkpoint.tokenizer.vocabulary))
    return len(place(workers, needed, available_memory()))


def comparable_scores(rows: pl.DataFrame, text: Corpus) -> Scores:
    """The scores to compare by. A model that lacks much of the text was scored on another text, and gets none."""
    is_comparable = pl.col("unknown_share") <= MOST_LOST
    frame = with_accuracies(rows).select(
        "run_id", "extra", *(pl.when(is_comparable).then(it) for it in ("loss", "bits_per_byte", *ACCURACIES))
    )
    lacking = rows.filter(is_comparable, pl.col("unknown_share") > _MOST_OVERLOOKED)
    parts = {name: f"less {it:,} unknown characters" for name, it in lacking["run_id", "unknown_characters"].rows()}
    return Scores(text, frame, parts | dict(rows.select("run_id", _of_extra("part")).drop_nulls().rows()))


def _of_extra(key: str) -> pl.Expr:
    return pl.col("extra").str.json_path_match(f"$.{key}").alias(key)


def with_accuracies(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(_of_extra(it).cast(pl.Float64) for it in ACCURACIES)


def stand_in_scores(runs: pl.DataFrame, text: Corpus) -> Scores:
    """Scores with which to check a comparison's options before the real ones are known."""
    ones = dict.fromkeys(("loss", "bits_per_byte", *ACCURACIES), 1.0)
    return Scores(text, runs.select("run_id", extra=pl.lit("{}"), **ones))


def left_out_notes(rows: pl.DataFrame, text: Corpus) -> list[str]:
    """A sentence for each set of characters that some of these rows' models lack, and for too long examples."""
    what = "ids" if text.holds_ids else "characters"
    notes = [
        f"{text.name}: {it}." for it in rows.select(_of_extra("left_out"))["left_out"].unique(maintain_order=True) if it
    ]
    lacking = rows.filter(pl.col("unknown_characters") > 0)
    keys = ("corpus", "unknown_characters", "unknown_share", "extra")
    for (name, count, share, extra), its in lacking.group_by(keys, maintain_order=True):
        unknown = json.loads(extra)["unknown"]
        examples = [f"{reprlib.repr(it)} × {times:,}" for it, times in unknown.items()]
        subject = "The model lacks" if rows.height == 1 else f"{its.height:,} of {rows.height:,} models lack"
        outcome = "The scores leave those out."
        if share > MOST_LOST:
            outcome = "The scores are of the rest, which is too little to compare by."
        notes.append(
            f"{subject} {count:,} of the {what} in {name}, {100 * share:.3g}% of its bytes: "
            f"{', '.join(examples[:8])}{', …' * (len(examples) > 8)}. {outcome}"
        )
    return notes
