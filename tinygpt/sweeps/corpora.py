"""A sweep's corpora: copying them to a scratch folder, naming them, and tokenizing each once."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tinygpt.data.corpora import Corpus, default_name, read_corpus
from tinygpt.data.datasets import Dataset, dataset_key, open_dataset, write_dataset
from tinygpt.settings.run import Settings
from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_tokens
from tinygpt.sweeps.sweep_file import CorpusSource
from tinygpt.system.errors import DamageError, InputError, Problems
from tinygpt.system.urls import redacted

DEFAULT_CORPUS = "builtin:prose"

_log = logging.getLogger(__name__)


class SweepCorpora:
    """The scratch folder holds each corpus under its hash, and each tokenized corpus under its name."""

    def __init__(self, scratch: Path, store: Store | None) -> None:
        """A tokenized corpus that `store` already has is fetched instead of made again."""
        self.scratch, self._store = scratch, store
        self.by_name: dict[str, Corpus | None] = {}
        """A corpus that cannot be read is None, so that the settings that go with it are still checked."""
        self._datasets: dict[tuple[str, str], Dataset | InputError] = {}

    def read(self, sources: Sequence[CorpusSource] | None, problems: Problems) -> None:
        if sources is None:
            if not problems.found:
                _log.warning("no corpus is given, so %s is used", DEFAULT_CORPUS)
            sources = [CorpusSource(DEFAULT_CORPUS, None)]
        for source, name in zip(sources, _names(sources), strict=True):
            corpus = None
            with problems.gather():
                corpus = read_corpus(source.location, self.scratch, name)
            if corpus and (same := next((c for c in self.by_name.values() if c and c.sha256 == corpus.sha256), None)):
                _log.warning("corpus %s has the same bytes as %s, so it is trained on once", name, same.name)
            elif name in self.by_name:
                problems.add(f'two corpora are called {name!r}. Name them: {{ name = "…", path = "…" }}.')
            else:
                self.by_name[name] = corpus
        self.by_name = self.by_name or {"": None}

    def dataset(self, corpus: Corpus, settings: Settings) -> Dataset:
        """The corpus as tokens. The result, or the error, is kept for the other runs with the same `[data]`."""
        key = corpus.sha256, settings.data.model_dump_json()
        if key not in self._datasets:
            try:
                self._datasets[key] = open_dataset(corpus, settings, self._tokenized(corpus, settings))
            except InputError as error:
                self._datasets[key] = error
        if isinstance(found := self._datasets[key], InputError):
            raise found
        return found

    def _tokenized(self, corpus: Corpus, settings: Settings) -> Path | None:
        if (name := dataset_key(corpus.sha256, settings)) is None:
            return None
        if self._store:
            with suppress(DamageError):
                return fetch_tokens(self._store, name, self.scratch)
        write_dataset(corpus, settings, self.scratch / name)
        return self.scratch / name


def _names(sources: Sequence[CorpusSource]) -> list[str]:
    """Where two corpora would have the same name by default, each also gets its folder's or its own extension."""
    names = [source.name or default_name(source.location) for source in sources]
    for parts in (1, 2, 3):
        counts = Counter(name for name, _ in set(zip(names, sources, strict=True)))
        names = [
            "/".join(PurePosixPath(redacted(source.location)).parts[-parts:])
            if counts[name] > 1 and not source.name
            else name
            for name, source in zip(names, sources, strict=True)
        ]
    return names
