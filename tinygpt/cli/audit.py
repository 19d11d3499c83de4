"""`tinygpt audit`: checking a checkpoint against its own weights, or summarizing a sweep's activation ranges."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinygpt.cli.compare import WhereOption
from tinygpt.cli.options import JsonOption, StoreOption
from tinygpt.system.errors import InputError, TinyGPTError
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
    where: WhereOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Recompute a checkpoint's losses and activation ranges and check its record, or show a sweep's ranges.

    Example: tinygpt audit model.json --corpus tiny-shakespeare
    """
    if target is None or _names_a_sweep(target, store):
        if corpus:
            raise InputError("--corpus is for a checkpoint. To narrow a sweep, use --where corpus=NAME.")
        _audit_sweep([target] if target else [], where or [], store, as_json)
    elif target.lower().endswith(".toml"):
        raise InputError(f"{target} is not a checkpoint. To audit its sweep, give the sweep's name.")
    elif where:
        raise InputError("--where is for a sweep, and this is a checkpoint. Leave it out.")
    else:
        _audit_checkpoint(target, corpus, store, as_json)


def _names_a_sweep(target: str, store: str | None) -> bool:
    """Whether `target` means a sweep and not a checkpoint.

    A file wins over a sweep, and a sweep over a folder or a run id. Anything else is taken for a sweep unless it looks
    like a path or a run id.
    """
    if "://" in target or os.path.isfile(target):  # noqa: PTH113 - pathlib's raises for a long name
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
    from tinygpt.analysis.groups import group_runs
    from tinygpt.analysis.selection import select
    from tinygpt.reports import envelope_text
    from tinygpt.store.store import Store

    selection = select(Store.existing(store), sweeps)
    found = envelope(selection, group_runs(selection, where=where).groups)
    if not found.runs:
        raise InputError(f"{selection.title} has no completed run to audit. `tinygpt runs` shows their status.")
    print(envelope_text.as_json(found) if as_json else envelope_text.as_terminal(found))


def _audit_checkpoint(source: str, corpus_source: str | None, store: str | None, as_json: bool) -> None:
    from tinygpt.data.corpora import Corpus, locate, read_corpus
    from tinygpt.reports import checkpoint_audit_text
    from tinygpt.store.lookup import corpus_of
    from tinygpt.training.checkpoint_audit import audit_checkpoint
    from tinygpt.training.sources import fetch

    checkpoint = fetch(source, store)
    corpus: Corpus | None
    with tempfile.TemporaryDirectory(prefix="tinygpt-") as scratch:
        if corpus_source is not None:
            corpus = read_corpus(locate(corpus_source, Path.cwd()), Path(scratch))
        else:
            corpus = corpus_of(checkpoint.corpus_sha256 or "", store, Path(scratch))
        rows = audit_checkpoint(checkpoint, corpus)
    write = checkpoint_audit_text.as_json if as_json else checkpoint_audit_text.as_terminal
    print(write(rows, had_corpus=corpus is not None))
    if wrong := checkpoint_audit_text.mismatched(rows):
        raise TinyGPTError(
            f"the checkpoint's weights do not give what it records for {wrong[0]}"
            f"{f' and {len(wrong) - 1} more' if wrong[1:] else ''}. It was changed or damaged after training."
        )
