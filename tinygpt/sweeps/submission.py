"""A checked sweep: its plan, what training it needs, and how a strategy extends it."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tinygpt.data.corpora import Corpus
from tinygpt.data.datasets import dataset_key
from tinygpt.engines.registry import numerics_version, process_bytes
from tinygpt.execution.pool import PoolSpec, stop_pool
from tinygpt.settings.identity import config_id
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve, value_of
from tinygpt.settings.run import Settings
from tinygpt.store.plans import read_plan
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.store import Store
from tinygpt.sweeps.corpora import SweepCorpora
from tinygpt.sweeps.grid import Point
from tinygpt.sweeps.request import SweepRequest
from tinygpt.sweeps.strategy import Extension, Strategy
from tinygpt.sweeps.substitutes import Substitutes
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.urls import redacted_values
from tinygpt.training.auto import resolve_auto
from tinygpt.training.checks import check_dataset, check_device, check_memory


@dataclass
class Submission:
    request: SweepRequest
    store: Store
    plan: Plan
    """As the sweep file gives it, before any strategy has added to it."""
    corpora: SweepCorpora
    pool_spec: PoolSpec
    strategy: Strategy | None
    points: Mapping[str, Point]
    """By config_id."""
    substitutes: Substitutes
    _checked: set[str] = field(default_factory=set)
    """The config_ids beyond `points` that have been checked."""

    def extended(self, plan: Plan, extension: Extension) -> Plan:
        """The plan with more seeds and configurations. A new configuration is checked like one from the sweep file."""
        grown = [
            it.model_copy(update={"seeds": list(extension.seeds.get(it.config_id, ()))}) for it in plan.configurations
        ]
        for variant in extension.variants:
            base = next(it for it in plan.configurations if it.config_id == variant.base)
            settings = resolve_auto(resolve([*self._layers_of(base), Layer(variant.values)]))
            varied = {key: value_of(settings, key) for key in variant.values}
            self._make_room(settings, base.corpus)
            grown.append(configuration_of(self._corpus(base.corpus), settings, varied, list(variant.seeds)))
            self._checked.add(grown[-1].config_id)
        return plan.including(grown)

    def _layers_of(self, configuration: Configuration) -> Sequence[Layer]:
        """What a configuration's settings come from. For a variant: a point of the grid, and what it varies."""
        if point := self.points.get(configuration.config_id):
            return point.layers
        corpus, varied = self._corpus(configuration.corpus), configuration.varied
        for point in self.points.values():
            changed = {k: v for k, v in varied.items() if k != "corpus" and v != value_of(point.settings, k)}
            with suppress(InputError):
                settings = resolve_auto(resolve(layers := [*point.layers, Layer(changed)]))
                if configuration_of(corpus, settings, {}, []).config_id == configuration.config_id:
                    return layers
        raise ValueError(f"configuration {configuration.config_id} is no variant of the sweep file's")

    def as_stored(self, plan: Plan) -> Plan:
        """The plan to record: with what the strategy added in other submissions, and with substitutes for runs.

        A run that left its sweep's plan would lose its rows, so a plan only ever grows.
        """
        earlier = read_plan(self.store, plan.sweep_id)
        plan = self.substitutes.removed(plan)
        if earlier and self.strategy:
            plan = plan.including(self.substitutes.removed(earlier).configurations)
        plan = self.substitutes.applied(plan, earlier)
        for each in plan.configurations:
            if each.seeds and each.config_id not in self.points and each.config_id not in self._checked:
                self._make_room(Settings.model_validate(each.settings), each.corpus)
                self._checked.add(each.config_id)
        return plan

    def _make_room(self, settings: Settings, corpus: str) -> None:
        """Check a further configuration. A pool's size and devices are fixed, so a larger run needs a new pool."""
        needed = check_run(settings, self._corpus(corpus), self.corpora, here=not self.request.dask)
        memory, cuda = max(needed, self.pool_spec.memory), self.pool_spec.cuda or settings.device == "cuda"
        if (memory, cuda) != (self.pool_spec.memory, self.pool_spec.cuda):
            stop_pool(self.pool_spec)
            self.pool_spec = replace(self.pool_spec, pool_id=secrets.token_hex(8), memory=memory, cuda=cuda)

    def _corpus(self, name: str) -> Corpus:
        corpus = self.corpora.by_name[name]
        assert corpus
        return corpus


def check_run(settings: Settings, corpus: Corpus | None, corpora: SweepCorpora, *, here: bool) -> int:
    """Check that a run can be trained, and return the bytes of memory that it needs.

    With `here`, it must also suit this machine's devices and memory.
    """
    problems, needed = Problems(), 0
    with problems.gather():
        if here:
            check_device(settings)
    with problems.gather():
        if corpus:
            dataset = corpora.dataset(corpus, settings)
            check_dataset(settings, dataset, corpus.name)
            if here:
                check_memory(settings, dataset)
            needed = process_bytes(settings, dataset.tokenizer.vocabulary)
    problems.check()
    return needed


def configuration_of(corpus: Corpus, settings: Settings, varied: dict[str, Any], seeds: list[int]) -> Configuration:
    version = numerics_version(settings)
    return Configuration(
        config_id=config_id(settings, corpus.sha256, version),
        corpus=corpus.name,
        corpus_sha256=corpus.sha256,
        tokens=dataset_key(corpus.sha256, settings),
        numerics_version=version,
        settings=settings.model_dump(mode="json", exclude={"seed"}),
        varied=redacted_values(varied),
        seeds=seeds,
    )
