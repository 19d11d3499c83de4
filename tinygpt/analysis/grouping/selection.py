"""The plans and rows of some sweeps: what every analysis starts from."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from tinygpt.data.reading.corpora import Corpus
from tinygpt.outcomes import FinalMetrics
from tinygpt.settings.identity import TUNING_SEEDS
from tinygpt.store.plans import find_plans
from tinygpt.store.records import Configuration, Plan, Search
from tinygpt.store.store import Store
from tinygpt.store.studies import Study
from tinygpt.store.tables.reader import SweepRows
from tinygpt.store.tables.schemas import final_metrics
from tinygpt.store.upgrade import replaced_configurations, with_groups
from tinygpt.system.errors import DamageError
from tinygpt.system.urls import without_secrets

_log = logging.getLogger(__name__)


class Scores(NamedTuple):
    """What runs scored on another text than the one that they validated on."""

    text: Corpus
    frame: pl.DataFrame
    """`run_id`, `loss`, `bits_per_byte`, the `ACCURACIES` and `extra`."""
    parts: Mapping[str, str] = {}
    """By run id, what part of the text a score is of, where that may differ enough to move a verdict."""


@dataclass(frozen=True)
class Selection:
    plans: Sequence[Plan]
    """Oldest first."""
    members: pl.DataFrame
    """Their rows of `members`, in planned order. Overlapping sweeps repeat a run_id."""
    runs: pl.DataFrame
    """The stored runs among them, each once, whichever sweep trained it."""
    read_rows: Callable[[str, Collection[str]], pl.DataFrame]
    """Fetches some runs' rows of `losses`, `metrics` or `audits`. Those tables are large, and comparing needs none."""
    commands: Sequence[str] = ()
    """Shell commands that reproduce them."""
    sweep_files: Sequence[str] = ()
    """The sweep files that they resolved to."""
    bits_notes: Sequence[str] = ()
    """What a reader should know if the metric is `bits_per_byte`."""
    own_text: Collection[str] = ()
    """The group_ids of the models of bytes whose `bits_per_byte` is not of the text that other tokenizers score."""
    detailed_sweeps: int | None = None
    """If set, those three cover only this many of the newest sweeps."""
    scores: Scores | None = None
    """If set, these take the place of the runs' own `validation_loss` and `bits_per_byte`."""
    studies: Sequence[Study] = ()
    """The records of the studies that these sweeps belong to."""

    @property
    def title(self) -> str:
        return ", ".join(dict.fromkeys(plan.sweep for plan in self.plans))

    @cached_property
    def configurations(self) -> dict[tuple[str, str], Configuration]:
        """By sweep_id and config_id, in planned order, with their `facts` filled in.

        Each text has one name among them. If a text was edited between sweeps, its later versions are `NAME@HASH`.
        """
        corpora, validations, parents, found = dict[str, str](), dict[str, str](), dict[str, str](), {}
        for plan in self.plans:
            sweep = {"sweep": plan.sweep, "sweep_id": plan.sweep_id, "night": plan.night and plan.night.isoformat()}
            for each in (it for it in plan.configurations if it.seeds):
                text = each.scored_on
                if self.scores:
                    other = self.scores.text
                    name = f"{other.name} ({other.split} split)" if other.split else other.name
                    text = text.model_copy(update={"validation": name, "part": "", "windows": ""})
                elif text.validation:
                    name = _unique_name(validations, each.values["data.validation_sha256"], text.validation)
                    text = text.model_copy(update={"validation": name})
                # Where a sweep continues another, each seed has its own parent. The first stands for them all.
                parent = each.parent and (each.parent.run_id or each.parent.fingerprint[:20])
                facts = each.values | each.varied | sweep | {"context": each.values["context"], "corpus": each.corpus}
                facts |= {"seed": None, "data.validation": text.validation}
                facts["parent"] = parent and parents.setdefault(each.group_id, parent)
                corpus = _unique_name(corpora, each.corpus_sha256, each.corpus)
                changes = {"corpus": corpus, "scored_on": text, "facts": facts}
                found[plan.sweep_id, each.config_id] = each.model_copy(update=changes)
        return found

    def search_of(self, configuration: Configuration) -> Search | None:
        """The search that one of `configurations` came from, if it was tuned."""
        facts = configuration.facts
        searches = self._searches.get((facts["sweep_id"], facts["corpus"]), ())
        return next((it for it in searches if it.varied == configuration.varied), None)

    @cached_property
    def _searches(self) -> dict[tuple[str, str], list[Search]]:
        found: dict[tuple[str, str], list[Search]] = {}
        for plan in self.plans:
            for search in plan.searches:
                found.setdefault((plan.sweep_id, search.corpus), []).append(search)
        return found

    @cached_property
    def judged(self) -> pl.DataFrame:
        """The members that count toward verdicts: all but tuning runs, and old ones that have been replaced."""
        is_replaced = pl.col("config_id").is_in(replaced_configurations(self.plans))
        return self.members.filter(~pl.col("seed").is_between(TUNING_SEEDS[0], TUNING_SEEDS[-1]), ~is_replaced)

    @cached_property
    def final_metrics(self) -> dict[str, FinalMetrics]:
        return final_metrics(self.runs)

    @cached_property
    def losses(self) -> pl.LazyFrame:
        return self.read_rows("losses", self._detailed_runs()).lazy()

    @cached_property
    def metrics(self) -> pl.LazyFrame:
        return self.read_rows("metrics", self._detailed_runs()).lazy()

    @cached_property
    def audits(self) -> pl.LazyFrame:
        return self.read_rows("audits", self._detailed_runs()).lazy()

    def _detailed_runs(self) -> list[str]:
        sweep_ids = [plan.sweep_id for plan in self.plans[-(self.detailed_sweeps or 0) :]]
        return self.judged.filter(pl.col("sweep_id").is_in(sweep_ids))["run_id"].to_list()


def _unique_name(names: dict[str, str], sha256: str, name: str) -> str:
    return names.setdefault(sha256, f"{name}@{sha256[:8]}" if name in names.values() else name)


def select(store: Store, sweeps: str | Sequence[str] | None) -> Selection:
    """The sweeps with these names or ids; with none, the newest."""
    return select_plans(store, find_plans(store, sweeps))


def select_plans(store: Store, plans: Sequence[Plan]) -> Selection:
    rows = SweepRows(store, plans)
    commands = list(dict.fromkeys(without_secrets(plan.command) for plan in plans if plan.command))
    studies = {}
    for name in dict.fromkeys(plan.sweep for plan in plans if plan.study):
        try:
            studies[name] = Study(store, name)
        except DamageError as damage:
            _log.warning("the record of %s is left out: %s", name, damage)
    labels = {name: study.labels() for name, study in studies.items()}
    plans = [with_groups(_numbered(plan, labels.get(plan.sweep, {})) if plan.study else plan) for plan in plans]
    decided = [study for study in studies.values() if study.ideas]
    return Selection(plans, rows.members, rows.runs, rows.rows, commands, studies=decided)


def _numbered(plan: Plan, labels: Mapping[str, str]) -> Plan:
    """Rename a try's arms to labels such as `idea 3`, given by config_id. An idea has no number when it is planned."""
    known = (it for it in plan.configurations if it.config_id in labels and not it.only_tunes)
    names = {it.varied.get("arm"): labels[it.config_id] for it in known}

    def renamed(parts: Sequence[Configuration | Search]) -> list[Configuration | Search]:
        arms = (names.get(arm := it.varied.get("arm"), arm) for it in parts)
        return [it.model_copy(update={"varied": it.varied | {"arm": arm}}) for it, arm in zip(parts, arms, strict=True)]

    return plan.model_copy(update={"configurations": renamed(plan.configurations), "searches": renamed(plan.searches)})
