"""Finding the trained weights that `sweep --from` starts from: one checkpoint, or each run of a stored sweep."""

import logging
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tinygpt.analysis.best_run import resolve_best
from tinygpt.analysis.grouping.conditions import as_list
from tinygpt.analysis.grouping.groups import group_runs
from tinygpt.analysis.grouping.selection import select
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.checkpoints.formats import checkpoint_bytes
from tinygpt.data.reading.corpora import Corpus
from tinygpt.outcomes import STORED, RunStatus
from tinygpt.settings.layers import Layer, flatten
from tinygpt.settings.run import Settings
from tinygpt.store.lookup import record_of
from tinygpt.store.plans import read_plans
from tinygpt.store.records import ParentFile, sha256
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError, counted, did_you_mean
from tinygpt.training.parents import check_fit, fingerprint, inherit
from tinygpt.training.sources import fetch_parent

START_KEYS = ("start_from", "where", "trust_code")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartOptions:
    """The values given for `START_KEYS`."""

    source: str | None = None
    where: Sequence[str] = ()
    trust_code: bool = False

    def with_key(self, key: str, value: Any, layer: Layer) -> Self:
        if key == "trust_code":
            if not isinstance(value, bool):
                raise InputError(f"trust_code is {reprlib.repr(value)}, but should be true or false")
            return replace(self, trust_code=value)
        if key == "start_from":
            if not isinstance(value, str | os.PathLike) or not (source := os.fspath(value).strip()):
                raise InputError("start_from is a checkpoint, a run id or a sweep's name, in quotes")
            return replace(self, source=None if source.lower() == "none" else locate_source(source, layer.folder))
        table = {name.removeprefix("where."): it for name, it in layer.values.items() if name.startswith("where.")}
        named = flatten(value) if isinstance(value, Mapping) else table
        where = as_list(named) or value
        return replace(self, where=[str(it) for it in (where if isinstance(where, list | tuple) else [where])])


def locate_source(source: str, folder: Path) -> str:
    """A path that exists is made absolute. Anything else is a URL, or a name in the store."""
    path = folder / os.path.expanduser(source)  # noqa: PTH111
    return os.path.normpath(path.absolute()) if "\0" not in source and os.path.lexists(path) else source


@dataclass(frozen=True)
class Start:
    """Where one group's runs start."""

    checkpoint: Checkpoint
    """The first parent. Any others have the same settings and tokenizer."""
    first: ParentFile
    origin: str
    """Names the group that is continued, whichever of its seeds are: the fingerprint of its first run."""
    by_seed: Mapping[int, ParentFile] = field(default_factory=dict)
    """If a sweep is continued, the run that each seed continues."""
    varied: Mapping[str, Any] = field(default_factory=dict)
    """The group's values in that sweep."""
    corpus: tuple[str, str] | None = None
    """The name and the hash of the parent's corpus, if the parent is in the store."""
    _fitted: set[str] = field(default_factory=set)

    def settings_under(self, layers: Sequence[Layer], corpus: Corpus | None) -> Settings:
        """The parent's settings under these layers. Raises InputError unless its weights fit them."""
        settings = inherit(self.checkpoint, layers, corpus)
        if (shape := repr([settings.model, settings.context])) not in self._fitted:  # So that it warns only once.
            check_fit(self.checkpoint, settings)
            self._fitted.add(shape)
        return settings

    def parent_of(self, seed: int) -> ParentFile:
        return self.by_seed.get(seed, self.first)


def find_starts(
    options: StartOptions, layers: Sequence[Layer], seeds: Sequence[int] | None, store: Store, scratch: Path
) -> list[Start]:
    """Read the parents, and copy each to `scratch` under its hash. `seeds` picks among a sweep's runs."""

    def read(source: str) -> tuple[Checkpoint, ParentFile]:
        checkpoint = fetch_parent(source, store.url, layers, trust_code=options.trust_code)
        content = checkpoint_bytes(checkpoint)
        (scratch / sha256(content)).write_bytes(content)
        file = ParentFile(run_id=checkpoint.run_id, fingerprint=fingerprint(checkpoint), sha256=sha256(content))
        return checkpoint, file

    if (source := options.source) is None:
        if options.where:
            raise InputError("where picks among the runs of a sweep to continue. Name that sweep with --from.")
        return []
    source = resolve_best(source, store.url)
    is_name = "://" not in source and not os.path.lexists(source)
    plans = [plan for plan in read_plans(store) if not plan.pruned] if is_name and store.check() else []
    names = [name for plan in plans for name in (plan.sweep, plan.sweep_id)]
    if source not in names:
        is_run = is_name and re.fullmatch("[0-9a-fA-F]{4,}", source)
        if is_name and not is_run:
            hint = did_you_mean(source, names) or " Give a checkpoint, a run id, or a sweep's name."
            raise InputError(f"--from {source} is neither a file nor a run or sweep in {store.url}.{hint}")
        if options.where:
            raise InputError(f"where picks among a sweep's runs, and --from {source} is one checkpoint. Leave it out.")
        checkpoint, file = read(source)
        record = record_of(checkpoint.run_id or source, store) if is_run else None
        return [
            Start(checkpoint, file, file.fingerprint, corpus=(record.corpus, record.corpus_sha256) if record else None)
        ]

    groups, starts = group_runs(select(store, source), where=options.where).groups, []
    if earlier := [group.label for group in groups if group.superseded]:
        _log.warning("tuned again since, so not continued: %s. Give that sweep's id to continue it", listed(earlier))
        groups = [group for group in groups if not group.superseded]
    if rejected := [group.label for group in groups if group.is_rejected]:
        _log.warning("rejected after training, so not continued: %s", listed(rejected))
        groups = [group for group in groups if not group.is_rejected]
    picked = {group: [run for run in group.runs if seeds is None or run.seed in seeds] for group in groups}
    if unfinished := sum(run.status not in STORED for runs in picked.values() for run in runs):
        failed = [group.label for group, runs in picked.items() if any(it.status == RunStatus.FAILED for it in runs)]
        raise InputError(
            f"sweep {source} has {counted(unfinished, 'run')} not trained yet. Submit it again first"
            + (f", or use --where to leave out the groups whose runs failed: {listed(failed)}." if failed else ".")
        )
    for group, runs in picked.items():
        completed = [run for run in runs if run in group.completed]
        if diverged := len(runs) - len(completed):
            _log.warning("%d runs of %s diverged, so they are not continued", diverged, group.label)
        if completed:
            checkpoint, first = read(completed[0].run_id)
            by_seed = {completed[0].seed: first} | {run.seed: read(run.run_id)[1] for run in completed[1:]}
            origin = by_seed.get(group.completed[0].seed) or read(group.completed[0].run_id)[1]
            corpus = group.corpus, group.newest.corpus_sha256
            starts.append(Start(checkpoint, first, origin.fingerprint, by_seed, group.values, corpus))
    if not starts:
        which = "with these seeds. Leave the seeds out to continue all." if seeds else "to continue."
        raise InputError(f"sweep {source} has no completed run {which}")
    if lacking := sorted(set(seeds or ()) - {run.seed for runs in picked.values() for run in runs}):
        _log.warning(
            "sweep %s has no run to continue with %d of the seeds, such as %d", source, len(lacking), lacking[0]
        )
    return starts
