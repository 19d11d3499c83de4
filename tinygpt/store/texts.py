"""Corpora and their tokenized forms in the store. Each file's name is its hash."""

from pathlib import Path

from tinygpt.data.corpora import Corpus
from tinygpt.store.store import CHECKED_ON_SUBMISSION, Store, file_sha256
from tinygpt.system.errors import DamageError


def _fetch(store: Store, key: str, target: Path) -> Path:
    partial = target.with_name(target.name + ".partial")
    if not store.files.download(key, partial):
        raise DamageError(key, "is missing")
    if file_sha256(partial) != key.rpartition("/")[2]:
        partial.unlink()
        raise DamageError(key, "does not match its hash")
    return partial.replace(target)


def _put(store: Store, folder: str, path: Path, digest: str) -> None:
    """Upload a file unless the store has it undamaged."""
    key, size = f"{folder}/{digest}", path.stat().st_size
    if size > CHECKED_ON_SUBMISSION:
        entry = store.files.list_under([folder]).get(key)
        intact = entry is not None and entry.size == size
    else:
        intact = store.read(key) == path.read_bytes()
    if not intact:
        store.files.write(key, path)


def put_corpus(store: Store, corpus: Corpus) -> None:
    _put(store, "corpora", corpus.path, corpus.sha256)


def fetch_corpus(store: Store, sha256: str, scratch: Path, name: str = "corpus") -> Corpus:
    """The copy in `scratch`, downloaded if it is not there yet."""
    path = scratch / sha256
    if not path.exists():
        _fetch(store, f"corpora/{sha256}", path)
    return Corpus(name, path, sha256, path.stat().st_size)


def put_tokens(store: Store, name: str, scratch: Path) -> None:
    _put(store, f"tokens/{name}", scratch / name, file_sha256(scratch / name))


def fetch_tokens(store: Store, name: str, scratch: Path) -> Path:
    """The copy in `scratch`, downloaded if it is not there yet."""
    path = scratch / name
    if path.exists():
        return path
    stored = [key for key in store.files.list_under([f"tokens/{name}"]) if not key.endswith(".partial")]
    return _fetch(store, min(stored, default=f"tokens/{name}/"), path)
