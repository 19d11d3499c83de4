"""`tinygpt audit`: checking a checkpoint against its own weights, or summarizing a sweep's activation ranges."""

import os
import re
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from tinygpt.analysis.best_run import resolve_best
from tinygpt.cli.compare import WhereOption
from tinygpt.cli.options import JsonOption, StoreOption, TrustCodeOption
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.paths import scratch_folder
from tinygpt.system.store_paths import slug, slug_of


def audit(
    target: Annotated[
        str | None,
        Argument(
            metavar="CHECKPOINT|SWEEP",
            help="A file, URL or run id; or a sweep's name or id. Default: the newest sweep.",
        ),
    ] = None,
    corpus: Annotated[
        str | None, Option("--corpus", metavar="C", help="What a checkpoint was trained on, if the store lacks it.")
    ] = None,
    validation: Annotated[
        str | None, Option("--validation", metavar="C", help="Its validation text, if it had one of its own.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="How to read them, such as data.column=body.")
    ] = None,
    where: WhereOption = None,
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Recompute a checkpoint's losses and activation ranges and check its record, or show a sweep's ranges.

    Example: tinygpt audit model.json --corpus tiny-shakespeare
    """
    if target is None or names_a_sweep(target, store):
        if flag := "--corpus" if corpus else "--validation" if validation else "--set" if assignments else None:
            raise InputError(f"{flag} is for a checkpoint. To narrow a sweep, use --where corpus=NAME.")
        _audit_sweep([target] if target else [], where or [], store, as_json)
    elif target.lower().endswith(".toml"):
        raise InputError(f"{target} is not a checkpoint. To audit its sweep, give the sweep's name.")
    elif where:
        raise InputError("--where is for a sweep, and this is a checkpoint. Leave it out.")
    else:
        _audit_checkpoint(target, corpus, _reading(corpus, validation, assignments or []), store, trust_code, as_json)


def names_a_sweep(target: str, store: str | None) -> bool:
    """Whether `target` means a sweep and not a checkpoint.

    A file wins over a sweep, and a sweep over a folder or a run id. Anything else is taken for a sweep unless it looks
    like a path or a run id.
    """
    if "://" in target or target.endswith(":best") or os.path.isfile(target):  # noqa: PTH113 - pathlib's raises for a long name
        return False
    from tinygpt.store.plans import read_plans
    from tinygpt.store.store import Store

    opened = Store(store)
    if not opened.check():
        return False
    if any(target in (plan.sweep, plan.sweep_id) for plan in read_plans(opened, {slug(target), slug_of(target)})):
        return True
    return not (os.path.lexists(target) or re.search(r"[./]|^\s*[0-9a-fA-F]*\s*$", target))


def _audit_sweep(sweeps: list[str], where: list[str], store: str | None, as_json: bool) -> None:
    from tinygpt.analysis.envelope import envelope
    from tinygpt.analysis.grouping.groups import group_runs
    from tinygpt.analysis.grouping.selection import select
    from tinygpt.reports.text import envelope as envelope_text
    from tinygpt.store.store import Store

    selection = select(Store.existing(store), sweeps)
    found = envelope(selection, group_runs(selection, where=where).groups)
    if not found.runs:
        raise InputError(f"{selection.title} has no completed run to audit. `tinygpt runs` shows their status.")
    print(envelope_text.as_json(found) if as_json else envelope_text.as_terminal(found))


def _reading(corpus: str | None, validation: str | None, assignments: list[str]) -> dict[str, Any]:
    """The settings that say how to read `--corpus`. A checkpoint does not record them."""
    from tinygpt.settings.data import READING_KEYS
    from tinygpt.settings.layers import parse_assignments

    values = {**parse_assignments(assignments).values, **({"data.validation": validation} if validation else {})}
    if other := values.keys() - set(READING_KEYS):
        raise InputError(f"an audit takes {min(other)} from the checkpoint. --set takes {', '.join(READING_KEYS)}.")
    if values and corpus is None:
        raise InputError("--validation and --set go with --corpus. Give that too.")
    return values


def _audit_checkpoint(
    source: str, corpus_source: str | None, reading: dict[str, Any], store: str | None, trust_code: bool, as_json: bool
) -> None:
    from tinygpt.data.reading.corpora import Corpus
    from tinygpt.data.reading.sources import read_for_run
    from tinygpt.data.reading.tasks import Task
    from tinygpt.reports.text import checkpoint_audit as checkpoint_audit_text
    from tinygpt.settings.layers import Layer
    from tinygpt.store.lookup import corpus_of
    from tinygpt.training.checkpoint_audit import audit_checkpoint
    from tinygpt.training.sources import fetch

    checkpoint = fetch(resolve_best(source, store), store, trust_code=trust_code)
    data = checkpoint.settings.data
    corpus: Corpus | None
    with scratch_folder() as scratch:
        if corpus_source is not None:
            layer = Layer({"data.encoding": data.encoding} | reading)
            corpus, _ = read_for_run(corpus_source, [layer], scratch, has_tokenizer=True)
        else:
            corpus = corpus_of(checkpoint.corpus_sha256 or "", store, scratch)
            if corpus and corpus.kind == "task" and Task.from_file(corpus.path).code:  # Stored code is not run.
                corpus = None
            if corpus and data.validation_sha256:
                held_out = corpus_of(data.validation_sha256, store, scratch)
                corpus = held_out and replace(corpus, validation=held_out)
        rows = audit_checkpoint(checkpoint, corpus)
    write = checkpoint_audit_text.as_json if as_json else checkpoint_audit_text.as_terminal
    print(write(rows, had_corpus=corpus is not None))
    if wrong := checkpoint_audit_text.mismatched(rows):
        raise TinyGPTError(
            f"the checkpoint's weights do not give what it records for {wrong[0]}"
            f"{f' and {len(wrong) - 1} more' if wrong[1:] else ''}. It was changed or damaged after training."
        )
