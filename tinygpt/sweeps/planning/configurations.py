"""Checking the settings of a sweep's point, and making them into configurations of its plan."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from tinygpt.data.datasets import Dataset, dataset_key
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.tokenizing.tokenizers import Tokenizer
from tinygpt.engines.registry import numerics_version
from tinygpt.execution.cluster import Machines
from tinygpt.execution.placement import MemoryNeed, memory_need
from tinygpt.outcomes import ACCURACIES
from tinygpt.own_code.inputs import hash_inputs
from tinygpt.own_code.sizes import sizes_of
from tinygpt.settings.run import Settings
from tinygpt.store.groups import group_id_of, scored_text_of
from tinygpt.store.records import Configuration, ParentFile
from tinygpt.sweeps.planning.corpora import SweepCorpora
from tinygpt.sweeps.planning.points import Point
from tinygpt.sweeps.spec.starting_weights import Start
from tinygpt.system.errors import Problems
from tinygpt.training.checks import check_dataset, with_fallback
from tinygpt.training.naming import name_configuration
from tinygpt.training.own_code import identified
from tinygpt.training.parents import check_unseen


@dataclass(frozen=True)
class Configurer:
    corpora: SweepCorpora
    machines: Machines
    _hashed: Callable[[tuple[str, ...]], dict[str, str]] = field(default_factory=lambda: cache(hash_inputs))
    """Hashes the data that users' code reads, as it was when this sweep first looked."""

    def resolved(self, asked: Settings, corpus_name: str, start: Start | None) -> Settings:
        """The settings with no `auto` left. Whether a user's model can be traced depends on the vocabulary."""
        if not (corpus := self.corpora.by_name[corpus_name]):
            return self.machines.resolve_auto(asked)
        tokenizer = start.checkpoint.tokenizer if start else None
        return with_fallback(
            asked,
            lambda it: self.corpora.dataset(corpus, it, tokenizer).tokenizer.vocabulary,
            self.machines.resolve_auto,
        )

    def check(self, point: Point, settings: Settings) -> MemoryNeed:
        """Check that a run can be trained, and return the memory that it needs."""
        problems, needed = Problems(), MemoryNeed()
        with problems.gather():
            self.machines.check_device(settings)
        with problems.gather():
            if self.corpora.by_name[point.corpus]:
                dataset = self.checked_dataset(point, settings)
                self.machines.check_memory(settings, dataset)
                needed = memory_need(settings, dataset.tokenizer.vocabulary)
        problems.check()
        return needed

    def checked_dataset(self, point: Point, settings: Settings) -> Dataset:
        if point.start:
            check_unseen(point.start.checkpoint, settings, self._corpus(point))
        dataset = self._dataset(point, settings)
        check_dataset(settings, dataset, point.corpus)
        return dataset

    def logged_metrics(self, point: Point) -> set[str]:
        """The names of the metrics that a point's runs log, with any of the settings that were checked."""
        own = [it for it in point.examples or [point.settings] if it.model.is_own]
        sizes = (sizes_of(it.model.factory, self._dataset(point, it).tokenizer.vocabulary, it.context) for it in own)
        return {name for it in sizes for name in it.metrics}.union(ACCURACIES * point.settings.data.has_examples)

    def identified(self, point: Point, settings: Settings) -> Settings:
        """The settings with the data that a user's code reads made part of that code's hash."""
        return identified(settings, self._dataset(point, settings).tokenizer.vocabulary, self._hashed)

    def configurations(self, point: Point, settings: Settings, seeds: Sequence[int]) -> list[Configuration]:
        """One configuration, or one for each parent where the seeds start from different ones."""
        by_parent: dict[ParentFile | None, list[int]] = {}
        for seed in seeds:
            by_parent.setdefault(point.start.parent_of(seed) if point.start else None, []).append(seed)
        settings = self.identified(point, settings)
        corpus, version = self._corpus(point), numerics_version(settings)
        dataset = self._dataset(point, settings)
        return [
            Configuration(
                config_id=name_configuration(settings, dataset, parent.fingerprint if parent else None),
                corpus=corpus.name,
                corpus_sha256=corpus.sha256,
                tokens=dataset_key(corpus.sha256, settings, _tokenizer(point)),
                numerics_version=version,
                settings=settings.model_dump(mode="json", exclude={"seed"}),
                varied=point.varied,
                seeds=its_seeds,
                parent=parent,
                shared_share=self.corpora.shared_share(corpus, settings),
                group_id=group_id_of(settings, corpus.sha256, version, point.start.origin if point.start else None),
                scored_on=scored_text_of(settings, dataset),
                main_rate=_main_rate(settings, dataset.tokenizer.vocabulary),
            )
            for parent, its_seeds in by_parent.items()
        ]

    def _dataset(self, point: Point, settings: Settings) -> Dataset:
        return self.corpora.dataset(self._corpus(point), settings, _tokenizer(point))

    def _corpus(self, point: Point) -> Corpus:
        corpus = self.corpora.by_name[point.corpus]
        assert corpus
        return corpus


def _main_rate(settings: Settings, vocabulary: int) -> str:
    """Muon takes the hidden matrices. A built-in model is mostly those, but a user's may have few or none."""
    is_muon = settings.optimizer.kind == "muon"
    if is_muon and settings.model.is_own:
        sizes, weights = sizes_of(settings.model.factory, vocabulary, settings.context), Counter[str]()
        for name, role in sizes.roles.items():
            weights[role] += math.prod(sizes.shapes.get(name, ()))
        is_muon = weights["matrix"] > weights["other"]
    return "optimizer.muon_learning_rate" if is_muon else "optimizer.learning_rate"


def _tokenizer(point: Point) -> Tokenizer | None:
    return point.start.checkpoint.tokenizer if point.start else None
