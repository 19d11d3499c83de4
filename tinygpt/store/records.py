"""The store's JSON records. Each carries its format's version and a hash of itself."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from tinygpt.outcomes import LossPoint, MetricPoint, Metrics, RunStatus
from tinygpt.settings.identity import is_tuning_seed, run_id
from tinygpt.settings.layers import flatten
from tinygpt.system.errors import DamageError, InputError
from tinygpt.system.version import RELEASE

STORE_VERSION = 1


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _seal(fields: dict[str, Any]) -> str:
    return sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Record(Frozen):
    """A whole JSON file. Reading one checks its hash and its version."""

    format: ClassVar[str]
    version: ClassVar[int] = STORE_VERSION

    def to_bytes(self) -> bytes:
        fields = {"format": self.format, "version": self.version, **self.model_dump(mode="json")}
        return json.dumps(fields | {"sha256": _seal(fields)}, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes | None, key: str) -> Self:
        if content is None:
            raise DamageError(key, "is missing")
        try:
            fields = json.loads(content)
            intact = fields.pop("sha256") == _seal(fields) and fields["format"] == cls.format
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            intact = False
        if not intact:
            raise DamageError(key, "does not match its hash")
        if fields["version"] > cls.version:
            raise InputError(f"{key} has format version {fields['version']}, from a newer tinygpt. Upgrade tinygpt.")
        return cls.model_validate({"release": None} | fields)


class StoredFile(Frozen):
    name: str
    size: int
    sha256: str


class ParentFile(Frozen):
    """The checkpoint that a run starts from."""

    run_id: str | None
    """None for weights that no run of tinygpt wrote."""
    fingerprint: str
    """A hash of all that a run takes from it. It is part of the run's id."""
    sha256: str
    """The hash of the file, which the store has under `parents/`."""


class RunRecord(Record):
    """`run.json`: a run exists once this does."""

    format = "tinygpt-run"

    run_id: str
    config_id: str
    parent_run_id: str | None = None
    parent: ParentFile | None = None
    sweep: str
    sweep_id: str
    status: RunStatus
    corpus: str
    corpus_sha256: str
    tokens: str | None
    """The name of the tokenized corpus; None where tokens are bytes."""
    numerics_version: int
    settings: dict[str, Any]
    figures: Metrics
    extra: dict[str, Any]
    environment: dict[str, str]
    """What a `torch` run's bits depend on."""
    provenance: dict[str, str]
    finished_at: datetime
    files: dict[str, StoredFile]
    """By role: `checkpoint`, `curve`, `audit`, and any others."""


class Curve(Record):
    format = "tinygpt-curve"
    version = 2

    points: list[LossPoint]
    metrics: list[MetricPoint] = []
    """Version 1 has none."""


class Audit(Record):
    format = "tinygpt-audit"

    ranges: dict[str, tuple[float, float]]


class ScoredText(Frozen):
    """What a configuration's validation loss is measured on, in words."""

    validation: str | None = None
    """The name of its validation text. None if it validates on a part of its corpus."""
    part: str = ""
    """That part, such as `last 10%`."""
    unit: str = ""
    """Such as `per byte`."""
    windows: str = ""
    """Which windows are scored, unless they cover the whole text."""


class Configuration(Frozen):
    """The runs of a sweep that differ only in their seed."""

    config_id: str
    corpus: str
    corpus_sha256: str
    tokens: str | None
    numerics_version: int
    settings: dict[str, Any]
    varied: dict[str, Any]
    seeds: list[int]
    parent: ParentFile | None = None
    shared_share: float | None = None
    """How much of its validation text also occurs in its training text. None in a plan that did not record it."""
    group_id: str = ""
    """The same for all configurations whose runs are seeds of one group, in any sweep and on any engine."""
    scored_on: ScoredText = ScoredText()
    main_rate: str = "optimizer.learning_rate"
    """The key of the rate that most of its weights train at, embeddings aside."""
    facts: dict[str, Any] = Field(default={}, exclude=True)
    """What `--where` can test: its values, labels, sweep and parent. Not stored: a `Selection` fills it in."""

    @cached_property
    def values(self) -> dict[str, Any]:
        """Its settings by dotted key."""
        return flatten(self.settings)

    @property
    def only_tunes(self) -> bool:
        """Whether it is a trial, and none of its runs counts toward a verdict."""
        return bool(self.seeds) and all(map(is_tuning_seed, self.seeds))

    def run_ids(self) -> list[str]:
        return [run_id(self.config_id, seed) for seed in self.seeds]


class Range(Frozen):
    """The values from `low` to `high`, both included. They are whole numbers if the two ends are."""

    low: int | float
    high: int | float
    log: bool = False


Space = dict[str, Range | list[Any]]
"""What a search may try for each setting, by dotted key: a range, or a list of choices."""


class Attempt(Frozen):
    """A trial's runs at one rung."""

    config_id: str | None
    """None where the trial's values do not go together, so that nothing could be trained."""
    scores: list[float | None] | None = None
    """For each of the search's seeds the metric, or None for a run that diverged. None until all are trained."""

    @property
    def score(self) -> float | None:
        """The mean over the seeds, if every one has a score."""
        known = [it for it in self.scores or () if it is not None]
        return fmean(known) if known and known == self.scores else None

    def cost(self, maximize: bool) -> float:
        """What a search lowers: the score, negated if higher is better. It is infinite where there is none."""
        return math.inf if (score := self.score) is None else -score if maximize else score


class Trial(Frozen):
    values: dict[str, Any]
    attempts: list[Attempt]
    """One for each rung that it has reached."""


class Search(Frozen):
    """The tuning of one group."""

    search_id: str
    """The same wherever the same settings are searched in the same way, whatever the number of trials."""
    group: str
    """A label, such as `prose arm=muon`."""
    corpus: str
    varied: dict[str, Any]
    """As in the group's configurations."""
    space: Space
    sampler: str = "tpe"
    metric: str
    maximize: bool = False
    rungs: list[float]
    """Shares of the run's length. The last is 1."""
    seeds: list[int]
    budget: int
    """The number of trials to make."""
    trials: list[Trial] = []
    chosen: int | None = None
    """The index of the winning trial, once the search has ended."""

    @property
    def progress(self) -> tuple[bool, int, int]:
        """Of two states of one search, the later has the greater value."""
        attempts = [attempt for trial in self.trials for attempt in trial.attempts]
        return self.chosen is not None, len(attempts), sum(it.scores is not None for it in attempts)


class Plan(Record):
    """`plan.json`: what a sweep is to train."""

    format = "tinygpt-plan"

    release: str | None = RELEASE
    """The release that planned the sweep. None where the file does not say, as before 0.3.0."""
    sweep: str
    sweep_id: str
    night: date | None
    submitted_at: datetime
    command: str
    rule: dict[str, Any] | None = None
    """How the sweep is judged, and up to how many seeds it adds until every verdict is in."""
    pruned: bool = False
    """The sweep is gone, but runs that it trained are kept for other sweeps."""
    study: bool = False
    """Whether it is a try, whose decision goes into the record of the study that has its name."""
    configurations: list[Configuration]
    searches: list[Search] = []

    @property
    def rebuilt(self) -> bool:
        """Whether `verify --repair` made it from the sweep's runs, because it was lost. Then its rule is unknown."""
        return not self.command

    def run_ids(self) -> list[str]:
        return [name for configuration in self.configurations for name in configuration.run_ids()]

    def shares_runs_with(self, other: "Plan") -> bool:
        seeds = {it.config_id: set(it.seeds) for it in self.configurations}
        return any(not seeds.get(it.config_id, set()).isdisjoint(it.seeds) for it in other.configurations)

    def including(self, more: Iterable[Configuration]) -> Self:
        """A copy that also has these configurations' runs. If they vary a new setting, every configuration shows it."""
        merged = {it.config_id: it for it in self.configurations}
        for new in more:
            old = merged.get(new.config_id, new)
            # Two groups may try the same settings. They belong to the group that is judged with them.
            first = new if old.only_tunes and not new.only_tunes else old
            merged[new.config_id] = first.model_copy(update={"seeds": list(dict.fromkeys([*old.seeds, *new.seeds]))})
        keys = dict.fromkeys(key for it in merged.values() for key in it.varied)
        configurations = []
        for each in merged.values():
            if each.varied.keys() != keys.keys():
                values = each.values | {"corpus": each.corpus}
                each = each.model_copy(update={"varied": {key: values.get(key) for key in keys}})
            configurations.append(each)
        return self.model_copy(update={"configurations": configurations})

    def merged_with(self, other: "Plan") -> Self:
        """A copy with the runs of another plan of the same sweep, and with the later state of each search."""
        pairs = zip(self.searches, other.searches or self.searches, strict=True)
        searches = [max(pair, key=lambda search: search.progress) for pair in pairs]
        return self.including(other.configurations).model_copy(update={"searches": searches})

    def with_seeds(self, seeds: Mapping[str, list[int]]) -> Self:
        """A copy in which some configurations, by config_id, have other seeds."""
        groups = [it.model_copy(update={"seeds": seeds.get(it.config_id, it.seeds)}) for it in self.configurations]
        return self.model_copy(update={"configurations": groups})


class RunEntry(Frozen):
    """What is known of one planned run."""

    status: RunStatus = RunStatus.PENDING
    error: str | None = None
    owner: str | None = None
    """The sweep that trained it."""
    fingerprint: str | None = None
    """A hash of its files' names, sizes and times when their contents were last checked. None unless it is stored."""


class Outcomes(Record):
    """`outcomes.json`: why each planned run is not stored, or what it looked like when its rows were made."""

    format = "tinygpt-outcomes"

    runs: dict[str, RunEntry]
    tables: dict[str, str]
    """The hash of each table file that was written from these entries."""
