"""Whether runs were trained on some of the text that they are scored on."""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tinygpt.analysis.grouping.groups import Group
from tinygpt.data.examples import trained_share
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.splits import Span, Split, held_out_by, split, whole_split
from tinygpt.data.warnings import roughly, shared_share
from tinygpt.settings.data import DataSettings
from tinygpt.store.inputs import fetch_corpus
from tinygpt.store.store import Store
from tinygpt.system.paths import scratch_folder

LARGEST_SEARCHED = 64 * 2**20
"""A larger corpus is not read from the store, and is recognized only by its hash."""

_log = logging.getLogger(__name__)


class StoredTexts:
    """Reads parts of a store's corpora. One that is not there is empty."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {key.removeprefix("corpora/"): it.size for key, it in self._store.list_own(["corpora"]).items()}

    def spans(self, sha256: str, data: DataSettings) -> Split:
        """Those for training are of the corpus, and the others of the validation text if there is one."""
        size = self.sizes.get(sha256, 0)
        if data.validation_sha256:
            return whole_split(size, self.sizes.get(data.validation_sha256, 0))
        return split(size, data)

    def read(self, sha256: str, spans: Sequence[Span]) -> list[bytes]:
        wanted = [(start, end) for start, end in spans if start < end]
        return self._store.files.read_spans(f"corpora/{sha256}", wanted) if wanted else []

    def searchable(self, sha256: str, spans: Sequence[Span], *, as_saved: bool = False) -> NDArray[np.uint8]:
        content = b"".join(self.read(sha256, spans)) if self.sizes.get(sha256, 0) <= LARGEST_SEARCHED else b""
        return np.frombuffer(content if as_saved else content.replace(b"\r\n", b"\n"), np.uint8)


def overlap_notes(store: Store, groups: Sequence[Group]) -> Iterator[str]:
    """A note for each validation text of which some also occurs in a group's training text."""
    texts = StoredTexts(store)
    examples = {(it.scored_on, run.configuration.corpus): run.configuration for it in groups for run in it.completed}
    for (text, corpus), each in examples.items():
        if (share := each.shared_share) is None:  # Its plan did not record it.
            sha256, data = each.corpus_sha256, DataSettings(**each.settings["data"])
            spans = texts.spans(sha256, data)
            validation = texts.searchable(data.validation_sha256 or sha256, sorted(spans.stretch + spans.rest))
            share = shared_share(texts.searchable(sha256, spans.training), validation)
        if share:
            source = "" if text.startswith(corpus) else f" of {corpus}"
            yield (
                f"On {text}, {roughly(share)} of the scored text also occurs in the training text{source}, which "
                "favours groups that memorize. Confirm the result on other text with `tinygpt evaluate`."
            )


def warn_of_overlap(store: Store, runs: pl.DataFrame, text: Corpus) -> None:
    """One warning for each corpus of these rows of `runs` whose training split has some of the text."""
    texts, shares = StoredTexts(store), dict[str, float]()
    splits: dict[tuple[str, str], tuple[str, DataSettings]] = {}
    for row in runs.unique("config_id", maintain_order=True).iter_rows(named=True):
        data = DataSettings(**json.loads(row["settings"])["data"])
        splits.setdefault((row["corpus_sha256"], held_out_by(data)), (row["corpus"], data))
    for (sha256, _), (name, data) in splits.items():
        if "task" in (data.kind, text.kind):  # A task is scored on examples that it holds out.
            continue
        if data.kind == text.kind == "examples" and sha256 in texts.sizes:
            with scratch_folder() as scratch:
                share = trained_share(text, fetch_corpus(store, sha256, scratch, name), data)
        else:
            training = texts.searchable(sha256, texts.spans(sha256, data).training, as_saved=text.holds_ids)
            share = shared_share(training, text.array()) or float(sha256 == text.sha256)
        shares[name] = max(share, shares.get(name, 0))
    for name, share in shares.items():
        if share:
            _log.warning(
                "%s of %s also occurs in the training text of %s, so its scores reward memorizing",
                *(roughly(share), text.name, name),
            )
