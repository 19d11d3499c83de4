"""Sorting a selection's runs into the groups that are compared.

Each plan records the `group_id` of its configurations, so runs with the same id are one group, whichever sweep or
engine trained them, and each seed counts once. `--by` makes coarser groups instead, by their values of some keys.
Either way no group spans two texts (`texts.py`). A group's label has its value on each axis: the keys that a sweep
varied, and those that were edited between sweeps (`edits.py`).
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from tinygpt.analysis.grouping.conditions import (
    Conditions,
    Keys,
    all_hold,
    as_list,
    as_text,
    nothing_matches,
    shown,
    tested,
)
from tinygpt.analysis.grouping.edits import edited_keys, varied_keys
from tinygpt.analysis.grouping.metrics import METRICS, SOLVED, chance_of, last_values, loss_growth, may_jump
from tinygpt.analysis.grouping.pairing import batches_of
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.grouping.texts import WINDOW_KEYS, default_metric, differences, name_texts, shared_validations
from tinygpt.outcomes import ACCURACIES, STORED, RunStatus
from tinygpt.store.records import Configuration, Search
from tinygpt.system.errors import InputError, is_rejection

BLOWN_UP = 10
"""A completed run has blown up if its validation loss has grown this many times."""


class Run(NamedTuple):
    run_id: str
    seed: int
    status: str
    configuration: Configuration
    metrics: Mapping[str, Any]
    """Its row of results: the metrics, `growth` (last loss over first), `chance`, `tokens_seen` and `error`."""
    logged: Mapping[str, float | None] = {}
    """The last values of the logged metrics that are asked for. Empty if it is from before metrics were stored."""

    def value(self, metric: str) -> Any:
        """A number, or None."""
        return self.metrics[metric] if metric in METRICS else self.logged.get(metric)

    @property
    def effective_seed(self) -> int:
        """The part of its seed that affects it: only the low 32 bits where `training.streams` is `single`."""
        return self.seed % 2**32 if self.configuration.values.get("training.streams") == "single" else self.seed


@dataclass(eq=False)
class Group:
    """The runs behind one row of a comparison."""

    scored_on: str
    """Names the text behind its scores. Groups are compared only if they agree on this."""
    metric: str
    values: dict[str, Any]
    """Its value on each axis."""
    pooled: Sequence[str]
    """The keys that differ between runs but that `by` left out, so that its mean is also over their values."""
    maximize: bool = False
    """Whether higher is better."""
    label: str = ""
    suffix: str = ""
    """What its label ends with, in brackets, if another group has the same values."""
    search: Search | None = None
    """The search that chose its settings."""
    superseded: bool = False
    """Whether it won a search, and a later submission has put another group in its place."""
    runs: list[Run] = field(default_factory=list)
    configurations: list[Configuration] = field(default_factory=list)

    @property
    def newest(self) -> Configuration:
        return self.configurations[-1]

    @cached_property
    def corpus(self) -> str:
        """What it trained on: one corpus, unless `by` has pooled several."""
        return ", ".join(dict.fromkeys(each.corpus for each in self.configurations))

    @property
    def pools(self) -> bool:
        """Whether it joins several of the plans' groups, because `by` left out a key on which they differ."""
        return len({each.group_id for each in self.configurations}) > 1

    @cached_property
    def completed(self) -> list[Run]:
        return [run for run in self.runs if run.status == RunStatus.COMPLETED]

    @cached_property
    def diverged(self) -> int:
        return sum(run.status == RunStatus.DIVERGED for run in self.runs)

    @cached_property
    def blown_up(self) -> int:
        return sum((run.metrics["growth"] or 0) > BLOWN_UP for run in self.completed)

    @cached_property
    def chance(self) -> float | None:
        """None unless its metric is one of the `ACCURACIES` of examples."""
        found = [run.metrics["chance"] for run in self.completed if run.metrics["chance"] is not None]
        return fmean(found) if found else None

    @property
    def solved(self) -> int | None:
        return None if self.chance is None else sum(it.value(self.metric) >= SOLVED for it in self.scored(self.metric))

    @property
    def may_jump(self) -> bool:
        return may_jump(self.metric, self.newest.values.get("data.kind"), self.scores.values())

    @cached_property
    def divergence_rate(self) -> float:
        """A run whose logged metric did not end finite counts too, since the mean leaves it out just the same."""
        lost = sum(self.metric in run.logged and run.logged[self.metric] is None for run in self.completed)
        return (self.diverged + lost) / max(1, self.diverged + len(self.completed))

    @property
    def is_unscorable(self) -> bool:
        """Whether its finished runs all lack the metric, so that more of them would not help."""
        return bool(self.completed or self.diverged or self.is_rejected) and not self.scores

    @property
    def is_rejected(self) -> bool:
        """Whether its model failed the checks after training, and no run has passed them."""
        return not self.completed and any(is_rejection(run.metrics["error"]) for run in self.runs)

    def scored(self, metric: str) -> list[Run]:
        return [run for run in self.completed if run.value(metric) is not None]

    def by_seed(self, metric: str) -> dict[int, float]:
        """A metric's value for each seed. Runs of one seed are not independent, so pooled ones are averaged."""
        values: dict[int, list[float]] = {}
        for run in self.scored(metric):
            values.setdefault(run.effective_seed, []).append(run.value(metric))
        return {seed: fmean(each) for seed, each in values.items()}

    @cached_property
    def scores(self) -> dict[int, float]:
        """What it is judged by, for each seed. Lower is better, so a metric to maximize is negated."""
        return {seed: -it if self.maximize else it for seed, it in self.by_seed(self.metric).items()}

    @cached_property
    def mix(self) -> dict[tuple[str, ...], Fraction]:
        """The weight that each combination of the pooled keys' values has in its mean."""
        runs = self.scored(self.metric) if self.pooled else []
        per_seed, weights = Counter(run.effective_seed for run in runs), dict[tuple[str, ...], Fraction]()
        for run in runs:
            values = tuple(as_text(run.configuration.facts.get(key)) for key in self.pooled)
            weights[values] = weights.get(values, 0) + Fraction(1, per_seed[run.effective_seed] * len(per_seed))
        return weights

    @cached_property
    def batches(self) -> set[str]:
        """Equal for groups whose runs of one seed share their batches, and so are paired."""
        return batches_of(run.configuration for run in self.runs)


@dataclass(frozen=True)
class Grouping:
    """A selection's groups, and the keys (`axes`) that tell them apart."""

    by_text: dict[str, list[Group]]
    """The groups that can be compared with each other, by `scored_on`, in planned order."""
    metric: str
    axes: list[str]
    edited: list[str]
    """The axes that no sweep varied, but on which the sweeps differ."""
    pooled: Sequence[str]
    keys: Keys
    """Every key that a condition may name."""
    repeats: int
    """How many stored runs were left out because another has their group and seed."""
    latest_night: str | None
    """The id of the sweep submitted last, if all the sweeps are nightly ones."""

    @cached_property
    def groups(self) -> list[Group]:
        return [group for groups in self.by_text.values() for group in groups]

    @cached_property
    def differences(self) -> set[str]:
        return differences([each for it in groups for each in it.configurations] for groups in self.by_text.values())


def group_runs(
    selection: Selection,
    by: str | Sequence[str] = (),
    where: Conditions = (),
    metric: str | None = None,
    *,
    maximize: bool = False,
) -> Grouping:
    """The groups of the runs that meet `where`, to be compared by `metric` or the default. Tuning runs are left out."""
    every = [it for it in selection.configurations.values() if not it.only_tunes]
    if not every:
        return Grouping({}, metric or default_metric(()), [], [], [], Keys([]), 0, None)
    varied, edited = varied_keys(every), edited_keys(selection)
    keys = Keys((each.facts for each in every), [*varied, *edited])
    asked = [keys.full(word, "--by") for text in as_list(by) for word in text.split(",")]
    if "seed" in asked:
        raise InputError("--by seed would leave no spread to judge by. `tinygpt runs` lists each seed's results.")
    axes = [key for key in dict.fromkeys(asked or [*varied, *edited]) if key != "corpus"]
    # Among corpora that share a validation text, the corpus is an axis too.
    shared = shared_validations(every)
    pools_corpora = bool(shared and asked and "corpus" not in asked)
    pooled = [key for key in (*varied, *edited) if key not in (*axes, "engine")] + ["corpus"] * pools_corpora
    runs = _matching(_runs(selection, metric), where, keys)
    metric, texts = _metric_and_texts(every, runs, selection, metric)
    # Arms of one sweep that differ only in their engine have one group_id, but are meant to be compared.
    arms = {(each.group_id, each.facts["sweep_id"], each.facts.get("arm")) for each in every}
    twins = {group_id for (group_id, _), count in Counter(it[:2] for it in arms).items() if count > 1}

    groups: dict[tuple[str, ...], Group] = {}
    group_of: dict[int, Group] = {}
    for each, text in texts:
        values = {key: each.facts.get(key) for key in axes}
        if each.scored_on.validation in shared and not pools_corpora:
            values = {"corpus": each.corpus} | values
        arm = each.facts.get("arm") if each.group_id in twins else None
        identity = map(as_text, values.values() if asked else [each.group_id, values.get("engine"), arm])
        group = group_of[id(each)] = groups.setdefault((text, *identity), Group(text, metric, values, pooled, maximize))
        group.configurations.append(each)
        if values.get("arm"):  # An arm that was renamed goes by its newest name.
            group.values["arm"] = values["arm"]

    chosen: dict[tuple[Group, str, int], Run] = {}
    repeats = set()
    for run in runs:
        slot = (group_of[id(run.configuration)], run.configuration.group_id, run.effective_seed)
        if slot not in chosen or _replaces(run, chosen[slot]):
            chosen[slot] = run
        elif run.status in STORED and run.run_id != chosen[slot].run_id:
            repeats.add(run.run_id)
    for (group, _, _), run in chosen.items():
        group.runs.append(run)

    by_text: dict[str, list[Group]] = {}
    for group in groups.values():
        group.search = None if group.pools else selection.search_of(group.newest)
        by_text.setdefault(group.scored_on, []).append(group)
    planned = {group: place for place, group in enumerate(group_of.values())}
    _label([it for its in by_text.values() for it in its], {key: keys.short(key) for key in ("corpus", *axes)}, planned)
    latest_night = every[-1].facts["sweep_id"] if all(each.facts["night"] for each in every) else None
    return Grouping(
        by_text, metric, axes, [it for it in edited if it in axes], pooled, keys, len(repeats), latest_night
    )


def _metric_and_texts(
    every: Sequence[Configuration], runs: Sequence[Run], selection: Selection, metric: str | None
) -> tuple[str, list[tuple[Configuration, str]]]:
    """The metric, and each configuration that has any of these runs with the name of its text."""
    used = {id(run.configuration) for run in runs}

    def named(metric: str | None, *, by_windows: bool = False) -> list[tuple[Configuration, str]]:
        names = name_texts(every, selection, metric, by_windows=by_windows)
        return [(each, name) for each, name in zip(every, names, strict=True) if id(each) in used]

    if not metric:
        texts: dict[str, list[Configuration]] = {}
        for each, name in named(None):
            texts.setdefault(name, []).append(each)
        bits = [run.metrics["bits_per_byte"] is not None for run in runs if run.status == RunStatus.COMPLETED]
        metric = default_metric(unlike := differences(texts.values()), has_bits=not bits or any(bits))
        if metric != "bits_per_byte":
            return metric, named(None, by_windows=bool(unlike & WINDOW_KEYS))
    return metric, named(metric)


def _replaces(run: Run, earlier: Run) -> bool:
    """Of two runs with one seed the first counts, unless it is not stored, or is too old to have what the other has."""
    if earlier.status == RunStatus.COMPLETED and run.logged and not earlier.logged:
        return True
    lacks_bits = earlier.status == RunStatus.COMPLETED and earlier.metrics["bits_per_byte"] is None
    return earlier.status not in STORED or (lacks_bits and run.metrics["bits_per_byte"] is not None)


def _runs(selection: Selection, metric: str | None) -> list[Run]:
    """Every planned run, with its stored status if it has one."""
    chance, growth = chance_of(metric), loss_growth(metric)
    stored = selection.runs.select("run_id", "tokens_seen", *METRICS, chance, stored="status", growth=growth)
    if selection.scores:
        scores = selection.scores.frame.select("run_id", "bits_per_byte", chance, validation_loss="loss")
        stored = stored.drop(scores.columns[1:]).join(scores.unique("run_id"), on="run_id", how="left")
    rows = selection.judged.join(stored, on="run_id", how="left", maintain_order="left").iter_rows(named=True)
    known, logged = selection.configurations, dict[str, dict[str, float | None]]()
    asked = [metric, *(search.metric for plan in selection.plans for search in plan.searches)]
    for name in {it for it in asked if it and it not in METRICS}:
        values = last_values(selection.final_metrics, name)
        if selection.scores and name in ACCURACIES:
            values = dict(selection.scores.frame.select("run_id", name).rows())
        for run_id, value in values.items():
            logged.setdefault(run_id, {})[name] = value
    return [
        Run(
            row["run_id"],
            row["seed"],
            row["stored"] or row["status"],
            known[row["sweep_id"], row["config_id"]],
            row,
            logged.get(row["run_id"], {}),
        )
        for row in rows
    ]


def _matching(runs: list[Run], where: Conditions, keys: Keys) -> list[Run]:
    if not (conditions := keys.conditions(where, "--where")):
        return runs
    facts = [tested(conditions, run.configuration) | {"seed": run.seed} for run in runs]
    if kept := [run for run, its in zip(runs, facts, strict=True) if all_hold(conditions, its)]:
        return kept
    raise nothing_matches("--where", conditions, facts)


def _label(groups: Sequence[Group], names: Mapping[str, str], planned: Mapping[Group, int]) -> None:
    """Name each group by its values. `names` has the short form of each key, and `planned` grows with newness."""
    namesakes: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        parts = [f"{names[key]}={shown(value, key)}" for key, value in group.values.items() if value is not None]
        unset = [f"{names[key]}=none" for key in group.values]
        contexts = {configuration.facts["context"] for configuration in group.configurations}
        unnamed = f"context={min(contexts)}" if len(contexts) == 1 else "all runs"
        group.label = ", ".join(parts or unset[:1]) or unnamed
        namesakes.setdefault((group.corpus, group.label), []).append(group)
    for alike in namesakes.values():
        # Tuned settings are not in labels, so the winners of two submissions can share one. It goes to the newest.
        is_tuned = any(group.search for group in alike)
        holder = max(alike, key=planned.__getitem__) if is_tuned else alike[0]
        for group in alike:
            if group is not holder:
                group.superseded = is_tuned
                group.suffix = "earlier, " * is_tuned + group.configurations[0].config_id[:8]
                group.label += f" ({group.suffix})"
