"""Corpora and their tokenized forms in the store. Each file's name is its hash."""

from pathlib import Path

from tinygpt.data.corpora import Corpus
from tinygpt.store.inputs import fetch_input, put_input
from tinygpt.store.store import Store, file_sha256


def put_corpus(store: Store, corpus: Corpus) -> None:
    put_input(store, "corpora", corpus.path, corpus.sha256)


def fetch_corpus(store: Store, sha256: str, scratch: Path, name: str = "corpus") -> Corpus:
    """The copy in `scratch`, downloaded if it is not there yet."""
    path = fetch_input(store, f"corpora/{sha256}", scratch / sha256)
    return Corpus(name, path, sha256, path.stat().st_size)


def put_tokens(store: Store, name: str, scratch: Path) -> None:
    put_input(store, f"tokens/{name}", scratch / name, file_sha256(scratch / name))


def fetch_tokens(store: Store, name: str, scratch: Path) -> Path:
    """The copy in `scratch`, downloaded if it is not there yet."""
    path = scratch / name
    if path.exists():
        return path
    stored = [key for key in store.files.list_under([f"tokens/{name}"]) if not key.endswith(".partial")]
    return fetch_input(store, min(stored, default=f"tokens/{name}/"), path)
