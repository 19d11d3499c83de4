"""The commit protocol: a run's files go up whole under their hashes, then `run.json` is written if absent."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tinygpt.store.files import Entry
from tinygpt.store.records import Audit, Curve, RunRecord, StoredFile, sha256
from tinygpt.store.store import Store
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import is_resume_state, record_key

_HASH_IN_NAME = 16
_STATES_KEPT = 2
_READ_TOGETHER = 64 * 2**20


def upload(store: Store, run_id: str, files: Mapping[str, bytes]) -> dict[str, StoredFile]:
    """Upload a run's files, and describe each under its role: `checkpoint.json` has the role `checkpoint`."""
    stored = {}
    for name, content in files.items():
        path, digest = PurePosixPath(name), sha256(content)
        file = StoredFile(name=f"{path.stem}-{digest[:_HASH_IN_NAME]}{path.suffix}", size=len(content), sha256=digest)
        store.files.write(f"runs/{run_id}/{file.name}", content)
        stored[path.stem] = file
    return stored


def commit(store: Store, record: RunRecord) -> RunRecord:
    """Make the run exist. Returns the record that stands, which is another writer's if that came first."""
    key = record_key(record.run_id)
    if store.files.create(key, record.to_bytes()):
        return record
    winner = RunRecord.from_bytes(store.read(key), key)
    unused = {file.name for file in record.files.values()} - {file.name for file in winner.files.values()}
    store.files.delete(f"runs/{record.run_id}/{name}" for name in unused)
    return winner


def read_file(store: Store, record: RunRecord, role: str) -> bytes:
    key = f"runs/{record.run_id}/{record.files[role].name}"
    return _checked(store.read(key), record.files[role], key)


def _checked(content: bytes | None, file: StoredFile, key: str) -> bytes:
    if content is None:
        raise DamageError(key, "is missing")
    if sha256(content) != file.sha256:
        raise DamageError(key, "does not match its hash")
    return content


@dataclass(frozen=True)
class StoredRun:
    record: RunRecord
    curve: Curve
    audit: Audit


def read_runs(
    store: Store, run_ids: Sequence[str], listing: Mapping[str, Entry], largest: float
) -> Iterator[tuple[str, StoredRun | DamageError]]:
    """Read runs and check their files' hashes. A file over `largest` bytes is trusted if `listing` has its size."""
    keys = [record_key(run_id) for run_id in run_ids]
    wanted: dict[str, list[tuple[str, str]]] = {}
    records, size = [], 0
    for run_id, key, content in zip(run_ids, keys, store.files.read_many(keys), strict=True):
        try:
            record = RunRecord.from_bytes(content, key)
            if record.run_id != run_id:
                raise DamageError(key, "belongs to another run")
        except DamageError as damage:
            yield run_id, damage
            continue
        wanted[run_id] = []
        for role, file in record.files.items():
            file_key = f"runs/{run_id}/{file.name}"
            trusted = file.size > largest and file_key in listing and listing[file_key].size == file.size
            if role in ("curve", "audit") or not trusted:
                wanted[run_id].append((role, file_key))
                size += file.size
        records.append(record)
        if size > _READ_TOGETHER:
            yield from _read_files(store, records, wanted)
            records, size = [], 0
    yield from _read_files(store, records, wanted)


def _read_files(
    store: Store, records: Sequence[RunRecord], wanted: Mapping[str, list[tuple[str, str]]]
) -> Iterator[tuple[str, StoredRun | DamageError]]:
    keys = [key for record in records for _, key in wanted[record.run_id]]
    contents = dict(zip(keys, store.files.read_many(keys), strict=True))
    for record in records:
        try:
            files = {role: _checked(contents[key], record.files[role], key) for role, key in wanted[record.run_id]}
            curve, audit = Curve.from_bytes(files["curve"], "curve"), Audit.from_bytes(files["audit"], "audit")
        except DamageError as damage:
            yield record.run_id, damage
        else:
            yield record.run_id, StoredRun(record, curve, audit)


def set_aside(store: Store, run_id: str) -> None:
    """Move a damaged run to `damaged/`, so that it is trained again."""
    keys = store.files.list_under([f"runs/{run_id}"])
    folder = f"damaged/{run_id}-{time.time_ns()}"
    for key in sorted(keys, key=lambda key: key != record_key(run_id)):
        store.files.move(key, f"{folder}/{key.rpartition('/')[2]}")


class ResumeStates:
    """The saved states of an unfinished run. The one before the newest is kept, in case that is damaged."""

    def __init__(self, store: Store, run_id: str, keys: Iterable[str]) -> None:
        self._store, self._run_id = store, run_id
        self._keys = sorted(key for key in keys if is_resume_state(key))

    def newest_first(self) -> Iterator[tuple[str, bytes]]:
        """The key and content of each undamaged state."""
        for key in self._keys[::-1]:
            content = self._store.read(key)
            if content is not None and state_is_intact(key, content):
                yield key, content

    def save(self, state: bytes) -> None:
        key = f"runs/{self._run_id}/resume-{time.time_ns()}-{sha256(state)[:_HASH_IN_NAME]}.safetensors"
        self._store.files.write(key, state)
        self._keys.append(key)
        self._store.files.delete(self._keys[:-_STATES_KEPT])
        del self._keys[:-_STATES_KEPT]

    def clear(self) -> None:
        if self._keys:
            self._store.files.delete(self._keys)


def state_is_intact(key: str, content: bytes) -> bool:
    return PurePosixPath(key).stem.endswith(sha256(content)[:_HASH_IN_NAME])
