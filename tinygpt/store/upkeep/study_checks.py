"""Checking and mending the studies' records, and the table `ideas`."""

from collections.abc import Collection, Iterator

from tinygpt.store.store import Store
from tinygpt.store.studies import Entry, Study, entry_keys, log_lengths
from tinygpt.store.tables.ideas import ideas_frame, write_ideas
from tinygpt.store.tables.schemas import read_table
from tinygpt.system.errors import DamageError
from tinygpt.system.store_paths import ideas_key

Faults = Iterator[tuple[DamageError, str]]
"""Each with its remedy."""


def verify_studies(store: Store, busy: Collection[str], *, repair: bool) -> Faults:
    """The tables of the studies that are named in `busy` may lag."""
    for study_id, length in log_lengths(store).items():
        pairs = [entry_keys(study_id, place) for place in range(length)]
        intact = store.read_intact(Entry, [key for pair in pairs for key in pair])
        name = next((entry.study for entry in intact.values()), None)
        listing = store.list_own([f"studies/{study_id}"])
        for key, copy in pairs:
            if key in intact and copy not in listing:  # Its writer was killed between the two, or is there now.
                continue
            good = intact.get(key) or intact.get(copy)
            for each in (it for it in (key, copy) if it not in intact):
                fault = DamageError(each, "does not match its hash" if each in listing else "is missing")
                yield fault, "restored from the other copy" if good else "left out; try any idea that is lost again"
                if repair:
                    _set_aside(store, each)
                    if name:
                        store.files.write(each, (good or Entry(study=name)).to_bytes())
        if name and (repair or all(key in intact or copy in intact for key, copy in pairs)):
            yield from _verify_table(Study(store, name), may_lag=name in busy, repair=repair)
    for key in store.list_own(["tables/ideas"]).keys() - map(ideas_key, log_lengths(store)):
        if key.endswith(".parquet"):
            yield DamageError(key, "is all that is left of its study's record"), "set aside"
            if repair:
                _set_aside(store, key)


def _verify_table(study: Study, *, may_lag: bool, repair: bool) -> Faults:
    content = study.store.read(key := ideas_key(study.id))
    try:
        if not may_lag and (study.ideas or content) and not read_table(content, key, "").equals(ideas_frame(study)):
            raise DamageError(key, "does not match its study's record")
    except DamageError as damage:
        yield damage, "rebuilt"
    if repair:
        write_ideas(study)


def _set_aside(store: Store, key: str) -> None:
    store.files.move(key, f"damaged/{key.replace('/', '-')}")
