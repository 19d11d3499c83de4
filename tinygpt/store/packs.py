"""Packs: copies of many small files in one, so that reading a year of sweeps from S3 takes a few requests.

A pack is only a cache. A copy is used while a fresh listing shows its original unchanged, and otherwise the original is
read. So a pack that is old, damaged or deleted costs time, and never gives a wrong result.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

import polars as pl

from tinygpt.store.files import Entry
from tinygpt.store.folder import FolderFiles
from tinygpt.store.store import Store
from tinygpt.store.tables import checked_parquet, to_parquet
from tinygpt.system.errors import DamageError

_SCHEMA = pl.Schema({"key": pl.String(), "stamp": pl.String(), "content": pl.Binary()})
MOST_UNPACKED = 4
"""Up to this many files are read one by one. Beyond that, a process that writes to the store packs them."""


def read_packed(
    store: Store, pack: str, listing: Mapping[str, Entry], wanted: Collection[str]
) -> dict[str, bytes | None]:
    """The contents of the `wanted` files. `listing` has all the files that belong in the pack with this name."""
    if isinstance(store.files, FolderFiles) or len(wanted) <= MOST_UNPACKED:
        return dict(zip(wanted, store.files.read_many(list(wanted)), strict=True))
    key = f"packs/{pack}.pack"
    if pack not in store.packed:
        store.packed[pack] = _unpack(store.read(key), key)
    stamps = {name: f"{entry.etag} {entry.size} {entry.modified}" for name, entry in listing.items()}
    copies = {name: copy for name, copy in store.packed[pack].items() if copy[0] == stamps.get(name)}
    unread = [name for name in wanted if name in stamps and name not in copies]
    for name, content in zip(unread, store.files.read_many(unread), strict=True):
        if content is not None:
            copies[name] = stamps[name], content
    store.packed[pack] = copies
    if store.is_writing and len(unread) > MOST_UNPACKED:
        rows = [(name, *copy) for name, copy in copies.items()]
        store.files.write(key, to_parquet(pl.DataFrame(rows, schema=_SCHEMA, orient="row")))
    return {name: copies[name][1] if name in copies else None for name in wanted}


def _unpack(content: bytes | None, key: str) -> dict[str, tuple[str, bytes]]:
    with suppress(DamageError):
        return {name: (stamp, copy) for name, stamp, copy in pl.read_parquet(checked_parquet(content, key)).iter_rows()}
    return {}
