"""The files that runs are made from, besides their settings. `verify` checks them, and `prune` keeps those in use."""

from pathlib import Path

from tinygpt.store.records import Configuration, RunRecord
from tinygpt.store.store import CHECKED_ON_SUBMISSION, Store, file_sha256
from tinygpt.system.errors import DamageError

INPUT_FOLDERS = ("corpora", "tokens", "parents", "code")
"""Every file in these is named by its hash."""


def inputs_of(user: Configuration | RunRecord) -> set[str]:
    """What a run needs in the store, each as the first two parts of a key."""
    keys = {f"corpora/{user.corpus_sha256}"}
    keys |= {f"tokens/{user.tokens}"} if user.tokens else set()
    keys |= {f"parents/{user.parent.sha256}"} if user.parent else set()
    keys |= {f"corpora/{sha256}"} if (sha256 := user.settings["data"].get("validation_sha256")) else set()
    keys |= {f"code/{sha256}" for table in ("model", "optimizer") if (sha256 := user.settings[table].get("code"))}
    return keys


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
