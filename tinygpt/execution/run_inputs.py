"""Fetching what a run trains on from the store."""

from pathlib import Path

from tinygpt.data.datasets import Dataset, open_dataset
from tinygpt.execution.messages import RunRequest
from tinygpt.settings.run import Settings
from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_corpus, fetch_tokens


def fetch_dataset(request: RunRequest, settings: Settings, store: Store, scratch: Path) -> Dataset:
    folder = Path(request.scratch) if request.scratch else scratch
    corpus = fetch_corpus(store, request.corpus_sha256, folder, request.corpus)
    return open_dataset(corpus, settings, fetch_tokens(store, request.tokens, folder) if request.tokens else None)
