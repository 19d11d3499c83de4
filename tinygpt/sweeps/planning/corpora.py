"""A sweep's corpora: copying them to a scratch folder, naming them, and tokenizing each once."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tinygpt.data.datasets import Dataset, dataset_key, open_dataset, write_dataset
from tinygpt.data.reading.corpora import Corpus, default_name
from tinygpt.data.reading.sources import CorpusReader, CorpusSource, data_settings
from tinygpt.data.splits import held_out_by
from tinygpt.data.tokenizing.tokenizers import Tokenizer
from tinygpt.data.warnings import warn_of_data
from tinygpt.settings.data import READING_KEYS
from tinygpt.settings.layers import Layer
from tinygpt.settings.run import Settings
from tinygpt.store.inputs import fetch_corpus, fetch_tokens
from tinygpt.store.store import Store
from tinygpt.system.errors import DamageError, InputError, Problems
from tinygpt.system.urls import redacted
from tinygpt.training.schedules import passes

DEFAULT_CORPUS = "builtin:prose"

_log = logging.getLogger(__name__)


class SweepCorpora:
    """The scratch folder holds each text under its hash, and each tokenized corpus under its name."""

    def __init__(self, scratch: Path, store: Store | None) -> None:
        """A tokenized corpus that `store` already has is fetched instead of made again."""
        self.scratch, self._store = scratch, store
        self.by_name: dict[str, Corpus | None] = {}
        """A corpus that cannot be read is None, so that the settings that go with it are still checked."""
        self.summaries: Sequence[str] = ()
        """The lines that say what was read."""
        self._layers: dict[str, Layer] = {}
        self._read_with: dict[str, dict[str, object]] = {}
        self._runs: dict[str, list[tuple[Settings, Dataset]]] = {}
        self._shares: dict[str, dict[str, float]] = {}
        self._datasets: dict[tuple[str, str | None], Dataset | InputError] = {}

    def read(
        self,
        sources: Sequence[CorpusSource] | None,
        problems: Problems,
        layers: Sequence[Layer] = (),
        *,
        has_tokenizer: bool = False,
    ) -> None:
        """`layers` are the settings that all runs share. `has_tokenizer` is for runs that start from a checkpoint."""
        if sources is None and not problems.found:  # Otherwise the file that names them may not have been read.
            _log.warning("no corpus is given, so %s is used", DEFAULT_CORPUS)
            sources = [CorpusSource(DEFAULT_CORPUS)]
        sources = sources or []
        try:
            reader = CorpusReader(self.scratch, layers)
            sources = [reader.pinned(source) for source in sources]
            reader.check_list(sources)
        except InputError as error:  # Reading with other settings would report mistakes that are none.
            problems.found.extend(error.problems)
            self.by_name = dict.fromkeys(_names(sources)) or {"": None}
            return
        for source, name in zip(sources, _names(sources), strict=True):
            corpus = None
            with problems.gather():
                corpus = reader.read(replace(source, name=name))
            if corpus and (same := next((c for c in self.by_name.values() if c and _texts(c) == _texts(corpus)), None)):
                _log.warning("corpus %s has the same bytes as %s, so it is trained on once", name, same.name)
            elif name in self.by_name:
                problems.add(f'two corpora are called {name!r}. Name them: {{ name = "…", path = "…" }}.')
            else:
                self.by_name[name] = corpus
                if corpus:
                    self._layers[name] = reader.layer(source, corpus, has_tokenizer=has_tokenizer)
                    self._read_with[name] = _reading_values([*layers, self._layers[name]])
        self.by_name, self.summaries = self.by_name or {"": None}, reader.summaries

    def add_stored(self, name: str, sha256: str) -> None:
        """Add a corpus that the store has. The settings of its runs say which validation text goes with it."""
        assert self._store
        self.by_name[name] = fetch_corpus(self._store, sha256, self.scratch, name)

    def layer(self, name: str) -> Layer:
        """What reading this corpus found out. It goes after all other layers of its runs' settings."""
        return self._layers.get(name, Layer({}))

    def dataset(self, corpus: Corpus, settings: Settings, tokenizer: Tokenizer | None = None) -> Dataset:
        """The corpus as tokens. The result, or the error, is kept for the other runs that tokenize it alike.

        `tokenizer` is used instead of fitting one, as from a checkpoint.
        """
        for key, value in self._read_with.get(corpus.name, {}).items():
            if getattr(settings.data, key) != value:
                raise InputError(
                    f"data.{key} cannot vary, since a corpus is read once. List the corpus once for each, as in "
                    f'{{ name = "…", path = "…", {key} = "…" }}.'
                )
        name = dataset_key(corpus.sha256, settings, tokenizer)
        if (slot := (corpus.name, name or settings.data.model_dump_json())) not in self._datasets:
            try:
                prepared = self._tokenized(name, corpus, settings, tokenizer) if name else None
                self._datasets[slot] = open_dataset(corpus, settings, prepared)
            except InputError as error:
                self._datasets[slot] = error
        if isinstance(found := self._datasets[slot], InputError):
            raise found
        self._runs.setdefault(corpus.name, []).append((settings, found))
        return found

    def _tokenized(self, name: str, corpus: Corpus, settings: Settings, tokenizer: Tokenizer | None) -> Path:
        if self._store:
            with suppress(DamageError):
                return fetch_tokens(self._store, name, self.scratch)
            if (sha256 := settings.data.validation_sha256) and not corpus.validation:
                corpus = replace(corpus, validation=fetch_corpus(self._store, sha256, self.scratch, "validation text"))
        write_dataset(corpus, settings, self.scratch / name, tokenizer)
        return self.scratch / name

    def warn(self) -> None:
        """Warn where a corpus will mislead the runs that `dataset` was asked for. Call it once they are checked."""
        for name, runs in self._runs.items():
            counted = [(run, it, passes(run, it.training_tokens, it.tokenizer.vocabulary)) for run, it in runs]
            self._shares[name] = warn_of_data(counted)

    def shared_share(self, corpus: Corpus, settings: Settings) -> float | None:
        """How much of these runs' validation text `warn` found in their training text."""
        return self._shares.get(corpus.name, {}).get(held_out_by(settings.data))


def _texts(corpus: Corpus) -> tuple[str, str | None]:
    return corpus.sha256, corpus.validation.sha256 if corpus.validation else None


def _reading_values(layers: Sequence[Layer]) -> dict[str, object]:
    """The settings that decide what is read, as a run that does not vary them has them."""
    data = data_settings(layers)
    return {name: getattr(data, name) for name in (key.removeprefix("data.") for key in READING_KEYS)}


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
