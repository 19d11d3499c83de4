"""The files that runs are made from, besides their settings. `verify` checks them, and `prune` keeps those in use."""

from collections.abc import Iterable
from pathlib import Path

from tinygpt.data.reading.corpora import Corpus
from tinygpt.own_code.loading import allowed_snapshot, is_allowed
from tinygpt.own_code.snapshots import Snapshot
from tinygpt.settings.own_code import PIECES
from tinygpt.store.records import Configuration, RunRecord, sha256
from tinygpt.store.store import CHECKED_ON_SUBMISSION, Store
from tinygpt.system.errors import DamageError
from tinygpt.system.paths import file_sha256

INPUT_FOLDERS = ("corpora", "tokens", "parents", "code")
"""Every file in these is named by its hash."""


def inputs_of(user: Configuration | RunRecord) -> set[str]:
    """What a run needs in the store, each as the first two parts of a key."""
    keys = {f"corpora/{user.corpus_sha256}"}
    keys |= {f"tokens/{user.tokens}"} if user.tokens else set()
    keys |= {f"parents/{user.parent.sha256}"} if user.parent else set()
    keys |= {f"corpora/{sha256}"} if (sha256 := user.settings["data"].get("validation_sha256")) else set()
    return keys | {f"code/{sha256}" for sha256 in code_hashes([user])}


def put_input(store: Store, folder: str, path: Path, sha256: str | None = None) -> None:
    """Upload a file unless the store has it undamaged. Without `sha256`, the file's name is its hash."""
    key, size = f"{folder}/{sha256 or path.name}", path.stat().st_size
    if size > CHECKED_ON_SUBMISSION:
        entry = store.files.list_under([folder]).get(key)
        intact = entry is not None and entry.size == size
    else:
        intact = store.read(key) == path.read_bytes()
    if not intact:
        store.files.write(key, path)


def fetch_input(store: Store, key: str, target: Path) -> Path:
    """Download a file and check its hash, unless `target` is there already."""
    if target.exists():
        return target
    partial = target.with_name(target.name + ".partial")
    if not store.files.download(key, partial):
        raise DamageError(key, "is missing")
    if file_sha256(partial) != key.rpartition("/")[2]:
        partial.unlink()
        raise DamageError(key, "does not match its hash")
    return partial.replace(target)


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
    if not stored:
        raise DamageError(f"tokens/{name}", "is missing")
    return fetch_input(store, min(stored), path)


def code_hashes(users: Iterable[Configuration | RunRecord]) -> set[str]:
    return {code for each in users for it in PIECES.values() if (code := each.settings[it.table].get(it.code))}


def is_submitted(configuration: Configuration) -> bool:
    """Whether any code that a stored configuration needs is also in what the user has given this process."""
    return all(map(is_allowed, code_hashes([configuration])))


def put_code(store: Store, digest: str) -> None:
    """Upload a snapshot that this process took, unless the store has it undamaged."""
    if store.read(f"code/{digest}") != (content := allowed_snapshot(digest).to_bytes()):
        store.files.write(f"code/{digest}", content)


def fetch_code(store: Store, digest: str) -> Snapshot:
    if (content := store.read(key := f"code/{digest}")) is None:
        raise DamageError(key, "is missing")
    if sha256(content) != digest:
        raise DamageError(key, "does not match its hash")
    return Snapshot.from_bytes(content)
