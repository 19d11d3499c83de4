"""`tinygpt evaluate`."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tinygpt.analysis.best_run import resolve_best
from tinygpt.cli.audit import names_a_sweep
from tinygpt.cli.compare import BaselineOption, ByOption, MarginOption, WhereOption
from tinygpt.cli.options import JsonOption, StoreOption, TrustCodeOption
from tinygpt.outcomes import ACCURACIES
from tinygpt.reports.text.formatting import number_text, visible
from tinygpt.reports.text.terminal import print_table, terminal_page
from tinygpt.system.errors import InputError, Problems, counted
from tinygpt.system.paths import scratch_folder

if TYPE_CHECKING:
    import polars as pl

    from tinygpt.data.reading.corpora import Corpus
    from tinygpt.store.store import Store

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_METRICS = {"loss": "validation_loss", "validation_loss": "validation_loss", "bits_per_byte": "bits_per_byte"}
_METRICS |= {it: it for it in ACCURACIES}
_JSON_COLUMNS = ("run_id", "corpus", "loss", "bits_per_byte", "tokens", "unknown_characters")


def evaluate(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A checkpoint's file or URL, a run id, SWEEP:best, or a sweep's name or id."),
    ],
    corpora: Annotated[
        list[str],
        Option("--corpus", metavar="C", help="The text: a file, folder, glob, URL, name or task. Repeatable."),
    ],
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="How to read it, as with data.column, or a task's data.options.",
        ),
    ] = None,
    where: WhereOption = None,
    by: ByOption = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="M",
            help="For a sweep: loss, bits_per_byte, accuracy or exact_match. Default: as in compare.",
        ),
    ] = None,
    baseline: BaselineOption = None,
    margin: MarginOption = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, max=1024, help="Runs at once. Default: one per usable core.")
    ] = None,
    trust_code: TrustCodeOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a checkpoint, a run or a whole sweep on any text.

    A stored run's score is kept, and never computed twice. A sweep ends with its comparison on that text, and a
    study with how much of each champion's gain holds there.

    \b
    Example:
      tinygpt evaluate contexts --corpus test.txt
    """
    from tinygpt.analysis.grouping.selection import select
    from tinygpt.analysis.verdicts.stored_sweeps import select_and_compare
    from tinygpt.analysis.verdicts.transfer import champions_runs, transfer
    from tinygpt.api import evaluate as api
    from tinygpt.reports.text.comparison import as_terminal
    from tinygpt.reports.text.ideas import transfer_table
    from tinygpt.store.store import Store
    from tinygpt.store.studies import Study
    from tinygpt.system.limits import usable_cores
    from tinygpt.training.sources import fetch

    if metric is not None and metric not in _METRICS:
        raise InputError(f"--metric is {metric!r}, but must be loss, bits_per_byte, accuracy or exact_match.")
    judging = {"--by": by, "--where": where, "--metric": metric, "--baseline": baseline, "--margin": margin}
    given = [flag for flag, value in judging.items() if value is not None]
    workers, compare = workers or usable_cores(), None
    score: Callable[[Corpus], pl.DataFrame]
    study = None
    if names_a_sweep(source, store):
        opened = Store.existing(store)
        if not given and (record := Study(opened, source)).champions:
            study = record
            runs = api.runs_to_score(select(opened, [idea.sweep_id for idea in study.champions]), [])
            runs = runs.filter(runs["run_id"].is_in(champions_runs(study)))
        else:
            runs, asked = api.runs_to_score(select(opened, [source]), where or []), _METRICS.get(metric or "")
            compare = partial(select_and_compare, opened, source, by, where, asked, baseline, margin)
        score = partial(_score_runs, opened, runs, workers, trust_code)
    elif source.lower().endswith(".toml"):
        raise InputError(f"{source} is not a checkpoint. To score its sweep, give the sweep's name.")
    elif given:
        raise InputError(f"{given[0]} is for a sweep, and {source} is none. Leave it out.")
    else:
        source = resolve_best(source, store)
        checkpoint = fetch(source, store, trust_code=trust_code)
        score = partial(api.evaluate_checkpoint, checkpoint, threads=workers)
        if "://" not in source and not os.path.lexists(os.path.expanduser(source)):  # noqa: PTH111
            opened = Store.existing(store)
            score = partial(_score_runs, opened, api.stored_run(opened, source), workers, trust_code)

    with scratch_folder() as scratch:
        texts, found = _read_texts(corpora, assignments or [], scratch), list[dict[str, Any]]()
        if metric in ACCURACIES and (plain := [it.name for it in texts if it.kind == "text"]):
            raise InputError(f"{plain[0]} is a text, which has no {metric}. Give examples, or another --metric.")
        if compare and given:  # A mistake in these is reported before the runs are scored.
            compare(scores=api.stand_in_scores(runs, texts[0]))
        for text in texts:
            rows = score(text)
            for note in api.left_out_notes(rows, text):
                _log.warning("%s", note)
            if study:
                champions = transfer(study, runs, api.comparable_scores(rows, text))
                if not as_json:
                    print("\n" * bool(found) + terminal_page([transfer_table(study, champions)]), flush=True)
                found += champions
                continue
            if compare and not as_json:
                _, comparison = compare(scores=api.comparable_scores(rows, text))
                print("\n" * bool(found) + as_terminal(comparison), flush=True)
            found += api.with_accuracies(rows).select(*_JSON_COLUMNS, *ACCURACIES * (text.kind != "text")).to_dicts()
    if as_json:
        print(json.dumps(found))
    elif not compare and not study:
        _print_scores(found)


def _print_scores(rows: Sequence[dict[str, Any]]) -> None:
    shares = [it for it in ACCURACIES if any(it in row for row in rows)]
    header, lines = ["corpus", "loss", "bits per byte", *shares, "tokens", "unknown characters"], []
    for row in rows:
        scores = (number_text(row.get(it)) for it in ("loss", "bits_per_byte", *shares))
        lines.append([row["corpus"], *scores, f"{row['tokens']:,}", f"{row['unknown_characters']:,}"])
    print_table(header, lines, right=header[1:])


def _read_texts(corpora: Sequence[str], assignments: Sequence[str], scratch: Path) -> list["Corpus"]:
    from tinygpt.data.reading.corpora import locate
    from tinygpt.data.reading.sources import CorpusReader
    from tinygpt.data.reading.tasks import TASK
    from tinygpt.settings.data import READING_KEYS
    from tinygpt.settings.layers import parse_assignments
    from tinygpt.sweeps.spec.corpus_entries import read_entry

    layer, keys = parse_assignments(assignments), sorted({*READING_KEYS, "data.encoding"} - {"data.validation"})
    options = {key.removeprefix("data.options."): it for key, it in layer.values.items() if "data.options." in key}
    if others := sorted(layer.values.keys() - {*keys, *(f"data.options.{it}" for it in options)}):
        raise InputError(
            f"--set takes only {', '.join(keys)} and data.options here. The model has its own {others[0]}."
        )
    reader, problems, texts = CorpusReader(scratch, [layer]), Problems(), []
    for corpus in dict.fromkeys(corpora):
        with problems.gather():
            is_task = locate(corpus, Path.cwd()).startswith(TASK)
            [source] = read_entry({"task": corpus, "options": options} if is_task else corpus, Path.cwd())
            texts.append(reader.read_held_out(source, "test"))
    problems.check()
    if options and all(it.kind != "task" for it in texts):
        raise InputError("data.options apply only to a task. Leave them out.")
    return texts


def _score_runs(store: "Store", runs: "pl.DataFrame", workers: int, trust_code: bool, text: "Corpus") -> "pl.DataFrame":
    """Score the runs, and say on stderr how far that is."""
    from tinygpt.api.evaluate import evaluate_runs

    said_at = time.monotonic()

    def say(scored: int, missing: int) -> None:
        nonlocal said_at
        if not missing:
            print(visible(f"Every score on {text.name} is already in the store"), file=sys.stderr)
        elif not scored:
            kept = f"; {runs.height - missing} already scored" if missing < runs.height else ""
            print(visible(f"Scoring {counted(missing, 'run')} on {text.name}{kept}"), file=sys.stderr)
        elif time.monotonic() - said_at > _PROGRESS_SECONDS:
            said_at = time.monotonic()
            print(f"[{scored}/{missing}]", file=sys.stderr)

    return evaluate_runs(store, runs, text, workers, trust_code, say)
