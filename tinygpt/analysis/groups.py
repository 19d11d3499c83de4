"""Sorting a selection's runs into groups, with each seed of a configuration counted once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl

from tinygpt.analysis.conditions import (
    Conditions,
    all_hold,
    as_text,
    full_key,
    nothing_matches,
    read_conditions,
    short_names,
)
from tinygpt.analysis.configurations import ConfigurationFacts, configurations, differing, edited_keys, varied_keys
from tinygpt.analysis.selection import Selection
from tinygpt.outcomes import STORED, RunStatus
from tinygpt.system.errors import InputError

METRICS = ("validation_loss", "bits_per_byte", "best_validation_loss", "training_loss", "seconds")
BLOWN_UP = 10
"""A completed run has blown up if its validation loss has grown this many times."""


class Run(NamedTuple):
    run_id: str
    seed: int
    status: str
    configuration: ConfigurationFacts
    metrics: Mapping[str, Any]
    """Its row of results: the metrics, `validation_loss_before`, `tokens_seen` and `error`."""


@dataclass(eq=False)
class Group:
    """The runs behind one row of a comparison: usually the seeds of one configuration."""

    corpus: str
    values: dict[str, Any]
    """Its value on each axis."""
    label: str = ""
    runs: list[Run] = field(default_factory=list)
    configurations: dict[ConfigurationFacts, None] = field(default_factory=dict)

    @cached_property
    def completed(self) -> list[Run]:
        return [run for run in self.runs if run.status == RunStatus.COMPLETED]

    @cached_property
    def diverged(self) -> int:
        return sum(run.status == RunStatus.DIVERGED for run in self.runs)

    @cached_property
    def blown_up(self) -> int:
        ends = ((run.metrics["validation_loss_before"], run.metrics["validation_loss"]) for run in self.completed)
        return sum(bool(before and after and after > BLOWN_UP * before) for before, after in ends)

    @property
    def divergence_rate(self) -> float:
        return self.diverged / max(1, self.diverged + len(self.completed))

    @property
    def pools(self) -> bool:
        """Whether it mixes different configurations, because `by` left out a key on which they differ."""
        return len({configuration.experiment for configuration in self.configurations}) > 1

    def scored(self, metric: str) -> list[Run]:
        return [run for run in self.completed if run.metrics[metric] is not None]

    def by_seed(self, metric: str) -> dict[int, float]:
        """The metric's value for each seed. Runs of one seed are not independent, so pooled ones are averaged."""
        values: dict[int, list[float]] = {}
        for run in self.scored(metric):
            values.setdefault(run.configuration.effective_seed(run.seed), []).append(run.metrics[metric])
        return {seed: fmean(each) for seed, each in values.items()}

    def mix(self, keys: Sequence[str], metric: str) -> set[tuple[str, ...]]:
        """The combinations of these keys' values that the group's mean averages over."""
        scored = {run.configuration for run in self.scored(metric)}
        return {tuple(as_text(each.facts.get(key)) for key in keys) for each in scored}

    def shares_draws_with(self, other: "Group") -> bool:
        """Whether a seed gives both groups the same initial weights and batches, so that runs can be paired."""
        mine, theirs = ({each.draws for each in group.configurations if each.stored} for group in (self, other))
        return mine == theirs


@dataclass(frozen=True)
class Grouping:
    """A selection's groups, and the keys (`axes`) that tell them apart."""

    groups: list[Group]
    """Corpus by corpus, in planned order."""
    axes: list[str]
    edited: list[str]
    """The axes that no sweep varied, but on which the sweeps differ."""
    keys: list[str]
    """Every key that a condition may name."""
    repeats: int
    """How many stored runs were left out because another has their configuration and seed."""
    pooled: Sequence[str] = ()
    """The keys that differ between runs but that `by` left out, so that groups average over them."""
    latest_night: str | None = None
    """The id of the sweep submitted last, if all the sweeps are nightly ones."""

    def by_corpus(self) -> dict[str, list[Group]]:
        corpora: dict[str, list[Group]] = {}
        for group in self.groups:
            corpora.setdefault(group.corpus, []).append(group)
        return corpora

    def differences(self, *keys: str) -> list[str]:
        """Which of these keys have more than one value on some corpus."""
        corpora = [[each for group in groups for each in group.configurations] for groups in self.by_corpus().values()]
        return [key for key in keys if any(differing(corpus, [key]) for corpus in corpora)]

    @property
    def tokenizers_differ(self) -> bool:
        return bool(self.differences("data.tokenizer", "data.vocabulary", "data.tokenizer_sha256"))


def group_runs(selection: Selection, by: str | Sequence[str] = (), where: Conditions = ()) -> Grouping:
    """Group by the keys in `by`, or else by whatever differs. Groups never span corpora."""
    known = configurations(selection)
    if not known:
        return Grouping([], [], [], [], 0)
    keys = list(dict.fromkeys(key for configuration in known.values() for key in configuration.facts))
    varied = varied_keys(known.values())
    edited = edited_keys(known.values(), varied) if selection.members["sweep_id"].n_unique() > 1 else []
    asked = [full_key(word, keys, "--by") for text in ([by] if isinstance(by, str) else by) for word in text.split(",")]
    if "seed" in asked:
        raise InputError("--by seed would leave no spread to judge by. `tinygpt runs` lists each seed's results.")
    axes = [key for key in dict.fromkeys(asked or [*varied, *edited]) if key != "corpus"]

    groups: dict[tuple[str, ...], Group] = {}
    group_of: dict[ConfigurationFacts, Group] = {}
    chosen: dict[tuple[Group, str, int], Run] = {}
    left_out = set()
    for run in _matching(_runs(selection, known), where, keys):
        configuration = run.configuration
        if configuration not in group_of:
            values = {key: configuration.facts.get(key) for key in axes}
            identity = map(as_text, values.values() if asked else [configuration.experiment, values.get("engine")])
            group_of[configuration] = groups.setdefault(
                (configuration.corpus, *identity), Group(configuration.corpus, values)
            )
            group_of[configuration].configurations[configuration] = None
        # Keep one run for each configuration and seed of a group, and prefer a stored run to a planned one.
        slot = (group_of[configuration], configuration.experiment, configuration.effective_seed(run.seed))
        if slot not in chosen or not _is_stored(chosen[slot]):
            chosen[slot] = run
        elif _is_stored(run) and run.run_id != chosen[slot].run_id:
            left_out.add(run.run_id)
    for (group, _, _), run in chosen.items():
        group.runs.append(run)

    corpora = {name: place for place, name in enumerate(dict.fromkeys(group.corpus for group in groups.values()))}
    ordered = sorted(groups.values(), key=lambda group: corpora[group.corpus])
    _label(ordered, axes)
    pooled = [key for key in (*varied, *edited) if key not in (*axes, "engine")]
    nights = list(known.values()) if all(each.facts["night"] for each in known.values()) else []
    latest_night = nights[-1].facts["sweep_id"] if nights else None
    return Grouping(ordered, axes, [key for key in edited if key in axes], keys, len(left_out), pooled, latest_night)


def _is_stored(run: Run) -> bool:
    return run.status in STORED


def _runs(selection: Selection, known: Mapping[tuple[str, str], ConfigurationFacts]) -> list[Run]:
    """Every planned run, with its stored status if it has one.

    One that is listed as finished but is not stored is pending.
    """
    stored = selection.runs.select("run_id", "tokens_seen", "validation_loss_before", *METRICS, stored="status")
    planned = pl.col("status").replace(STORED, RunStatus.PENDING)
    rows = (
        selection.members.join(stored, on="run_id", how="left", maintain_order="left")
        .with_columns(status=pl.coalesce("stored", planned))
        .iter_rows(named=True)
    )
    return [
        Run(row["run_id"], row["seed"], row["status"], known[row["sweep_id"], row["config_id"]], row) for row in rows
    ]


def _matching(runs: list[Run], where: Conditions, keys: Sequence[str]) -> list[Run]:
    conditions = read_conditions(where, keys, "--where")
    if not conditions:
        return runs
    named = {condition.key for condition in conditions}
    facts = [{key: run.configuration.facts.get(key) for key in named} | {"seed": run.seed} for run in runs]
    for run, its in zip(runs, facts, strict=True):  # An edited corpus also goes by the name that it is shown with.
        if any(it.key == "corpus" and it.text == run.configuration.corpus for it in conditions):
            its["corpus"] = run.configuration.corpus
    if kept := [run for run, its in zip(runs, facts, strict=True) if all_hold(conditions, its)]:
        return kept
    raise nothing_matches("--where", conditions, facts)


def _label(groups: Sequence[Group], axes: Sequence[str]) -> None:
    """Name each group by its values, with keys shortened where that leaves them clear."""
    names = short_names(axes)
    seen = set()
    for group in groups:
        first = next(iter(group.configurations))
        parts = [f"{names[key]}={as_text(value)}" for key, value in group.values.items() if value is not None]
        contexts = {configuration.facts["context"] for configuration in group.configurations}
        unnamed = f"context={first.facts['context']}" if len(contexts) == 1 else "all runs"
        group.label = ", ".join(parts) or (f"{names[axes[0]]}=none" if axes else unnamed)
        if (group.corpus, group.label) in seen:
            group.label += f" ({first.config_id[:8]})"
        seen.add((group.corpus, group.label))
