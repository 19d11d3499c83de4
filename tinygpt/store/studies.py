"""A study's record: the ideas that `tinygpt try` has judged, and the tests that they were given.

It is a log of numbered entries that never change. A writer reads the log, works out its entry, and writes that under
the next number if it is absent; if another writer came first, it starts over. So each entry was made in view of all
before it, and a process that is killed leaves a whole entry or none. Nothing could rebuild one, so each
is stored twice.
"""

import base64
from collections.abc import Callable
from datetime import datetime
from typing import Literal

from tinygpt.store.records import Configuration, Frozen, Record, Space
from tinygpt.store.store import Store
from tinygpt.system.errors import DamageError, InputError, did_you_mean
from tinygpt.system.store_paths import ideas_key, study_id_of
from tinygpt.system.version import RELEASE

FOLDER = "studies"
Decision = Literal["first", "kept", "discarded", "unsure", "identical"]


class Version(Frozen):
    """A study's files as they were tried."""

    folder: str
    """Where its sweep file was."""
    sweep_file: str
    files: dict[str, str]
    """Each file's bytes in base64, by its path from that folder."""
    overrides: list[str]
    """What `--set` added."""

    def contents(self) -> dict[str, bytes]:
        return {path: base64.b64decode(content) for path, content in self.files.items()}


class Entrant(Frozen):
    """An idea on one corpus, with all that is needed to train it again as the champion."""

    configuration: Configuration
    """If it was tuned, that of the winning trial."""
    space: Space
    budget: float
    """The FLOPs of a run, which its challengers get too."""


class Idea(Frozen):
    number: int = 0
    key: str
    """A hash of what it trains. An idea with the same key and champion is this one, tried again."""
    champion: int | None
    """The idea that it was judged against."""
    note: str
    decision: Decision
    reason: str = ""
    decided_at: datetime
    sweep_id: str
    metric: str
    asked_metric: str | None
    """The one that the sweep file names."""
    maximize: bool
    seeds: list[int]
    """Those that its difference is measured on: its test's, or else its screening's."""
    screened: int = 0
    level: float | None = None
    """Of its test, if it had one."""
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    means: dict[str, tuple[float, float]]
    """By metric: its own mean over those seeds, and the champion's."""
    fresh_means: dict[str, float]
    """By metric, if it became champion: its mean over seeds that did not choose it."""
    trained: int
    seconds: float
    """Of training those runs."""
    flops_ratio: float | None = None
    parameters_ratio: float | None = None
    entrants: list[Entrant]
    rivals: list[str]
    """The config_ids of the champion, as it was trained against this idea."""
    version: Version
    diff: str

    @property
    def configurations(self) -> list[Configuration]:
        return [it.configuration for it in self.entrants]

    @property
    def won(self) -> bool:
        return self.decision in ("first", "kept")

    @property
    def score(self) -> float | None:
        return self.means[self.metric][0] if self.metric in self.means else self.fresh_means.get(self.metric)


class Test(Frozen):
    """One idea's test: its share of the study's error rate. Its number picks its seeds."""

    number: int
    key: str
    """A hash of the first screening scores, so an idea that was only reworded gets the same test."""
    level: float


class Entry(Record):
    """It has a test or an idea. One with neither stands for an entry that was lost."""

    format = "tinygpt-study"

    release: str = RELEASE
    study: str
    test: Test | None = None
    idea: Idea | None = None
    """It replaces an earlier entry of the same idea."""


class Study:
    def __init__(self, store: Store, name: str) -> None:
        """Reads the record, which may be empty."""
        self.store, self.name, self.id = store, name, study_id_of(name)
        self._entries: list[Entry] = []
        self.read_new()

    def read_new(self) -> None:
        self._entries += _read_entries(self.store, self.id, len(self._entries))

    @property
    def ideas(self) -> list[Idea]:
        latest = {entry.idea.number: entry.idea for entry in self._entries if entry.idea}
        return [latest[number] for number in sorted(latest)]

    @property
    def tests(self) -> list[Test]:
        return [entry.test for entry in self._entries if entry.test]

    @property
    def champions(self) -> list[Idea]:
        """In the order in which they won."""
        return [idea for idea in self.ideas if idea.won]

    @property
    def champion(self) -> Idea | None:
        """The best so far."""
        return next(reversed(self.champions), None)

    def labels(self) -> dict[str, str]:
        """By config_id, the first idea that was trained so, such as `idea 3`."""
        found: dict[str, str] = {}
        for idea in self.ideas:
            rival = f"idea {idea.champion}" + " tuned" * any(it.space for it in idea.entrants)
            found = dict.fromkeys(idea.rivals, rival) | found
            found = {it.config_id: f"idea {idea.number}" for it in idea.configurations} | found
        return found

    def idea(self, number: int) -> Idea:
        if found := next((idea for idea in self.ideas if idea.number == number), None):
            return found
        raise InputError(f"{self.name} has no idea {number}. Its ideas are 0 to {self.ideas[-1].number}.")

    def append(self, make: Callable[[], Test | Idea | None]) -> None:
        """Add what `make` gives, if anything. It is called again whenever the log has grown meanwhile."""
        self.read_new()
        while (made := make()) is not None:
            entry = Entry(study=self.name, test=made) if isinstance(made, Test) else Entry(study=self.name, idea=made)
            key, copy = entry_keys(self.id, len(self._entries))
            if self.store.files.create(key, content := entry.to_bytes()):
                self.store.files.write(copy, content)
                self._entries.append(entry)
                return
            self.read_new()

    def make_missing_copies(self) -> None:
        listing = self.store.list_own([f"{FOLDER}/{self.id}"])
        for place, entry in enumerate(self._entries):
            if (keys := entry_keys(self.id, place))[0] in listing and keys[1] not in listing:
                self.store.files.write(keys[1], entry.to_bytes())


def entry_keys(study_id: str, place: int) -> tuple[str, str]:
    return f"{FOLDER}/{study_id}/{place:06}.json", f"{FOLDER}/{study_id}/{place:06}-copy.json"


def log_lengths(store: Store, folder: str = FOLDER) -> dict[str, int]:
    """How many entries each study has, by its id."""
    keys = sorted(key.split("/") for key in store.list_own([folder]) if key.endswith(".json"))
    return {study_id: int(name[:6]) + 1 for _, study_id, name in keys}


def _read_entries(store: Store, study_id: str, start: int) -> list[Entry]:
    keys = [
        entry_keys(study_id, it) for it in range(start, log_lengths(store, f"{FOLDER}/{study_id}").get(study_id, 0))
    ]
    found = store.read_intact(Entry, [key for key, _ in keys])
    found |= store.read_intact(Entry, [copy for key, copy in keys if key not in found])
    if lost := [key for key, copy in keys if key not in found and copy not in found]:
        raise DamageError(lost[0], "is missing or damaged, and so is its copy")
    return [found.get(key) or found[copy] for key, copy in keys]


def study_names(store: Store) -> list[str]:
    names = []
    for study_id, length in log_lengths(store).items():
        entries = (
            it for place in range(length) for it in store.read_intact(Entry, entry_keys(study_id, place)).values()
        )
        names += [entry.study] if (entry := next(entries, None)) else []
    return names


def find_study(store: Store, name: str | None) -> Study:
    """The study of this name. With none, that whose last idea is the newest."""
    studies = [it for each in ([name] if name else study_names(store)) if (it := Study(store, each)).ideas]
    if studies:
        return max(studies, key=lambda study: max(idea.decided_at for idea in study.ideas))
    if name and (names := study_names(store)):
        hint = did_you_mean(name, names) or f" It has: {', '.join(names[:5])}."
        raise InputError(f"there is no study {name!r} in {store.url}.{hint}")
    raise InputError(f"there is no study in {store.url}. Run `tinygpt try`, or name another store with --store.")


def delete_study(store: Store, study_id: str) -> None:
    """From the end, so that what is left at any moment is a whole log."""
    store.files.delete([ideas_key(study_id)])
    for place in reversed(range(log_lengths(store).get(study_id, 0))):
        store.files.delete(entry_keys(study_id, place))
