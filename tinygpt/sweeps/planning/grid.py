"""Expanding a sweep's arms and axes into its points."""

import logging
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve, value_of
from tinygpt.settings.run import Settings
from tinygpt.store.records import Space
from tinygpt.sweeps.planning.configurations import Configurer
from tinygpt.sweeps.planning.points import Point, why_ignored
from tinygpt.sweeps.planning.rungs import trials_per_rung
from tinygpt.sweeps.spec.axes import Axes
from tinygpt.sweeps.spec.seeds import MOST_RUNS
from tinygpt.sweeps.spec.starting_weights import Start
from tinygpt.sweeps.spec.sweep_file import SweepSpec
from tinygpt.sweeps.spec.tune_table import checked_examples, read_space
from tinygpt.system.errors import InputError, Problems

_log = logging.getLogger(__name__)


def check_size(spec: SweepSpec, seeds: int, starts: int = 1) -> None:
    """Refuse a sweep of too many runs. They are counted without expanding the grid."""
    tune = spec.tune.for_space(math.inf) if spec.tune else None
    trials = sum(trials_per_rung(tune.trials or 0, tune.rungs)) * tune.seeds_per_trial if tune else 0
    points = sum(math.prod(len(axis.values) for axis in axes.grid.values()) for axes in spec.arms.values())
    if (runs := (seeds + trials) * len(spec.corpora or [None]) * starts * points) > MOST_RUNS:
        raise InputError(f"the sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. Split it into several.")


def expand(spec: SweepSpec, configurer: Configurer, starts: Sequence[Start], problems: Problems) -> list[Point]:
    """The points, corpus by corpus and arm by arm, with the last axis changing fastest.

    An excluded point need not be valid. One that is not valid comes with its data settings, to check the corpus with.
    """
    corpora = configurer.corpora
    expansion = _Expansion(spec, problems)
    spaces = {arm: read_space(axes, problems) for arm, axes in spec.arms.items()}
    points: list[Point] = []
    origins: Sequence[Start | None] = starts or (None,)
    for corpus, start, (arm, axes) in product(corpora.by_name, origins, spec.arms.items()):
        # Unless the sweep names corpora, a stored run goes on with its own.
        if spec.corpora or not start or not start.corpus or start.corpus[0] == corpus:
            points += expansion.points(_Arm(arm, axes, spaces[arm], corpus, start, configurer))
    for warning in expansion.warnings:
        _log.warning("%s", warning)
    for rule in expansion.unused:
        values = ", ".join(f"{key} = {reprlib.repr(value)}" for key, value in rule.items())
        names = f"; the corpora are called {', '.join(corpora.by_name)}" if "corpus" in rule else ""
        _log.warning("no run has %s, so that [[exclude]] leaves nothing out%s", values, names)
    return points


@dataclass(frozen=True)
class _Arm:
    """An arm on one corpus, from one start."""

    name: str | None
    axes: Axes
    space: Space
    corpus: str
    start: Start | None
    configurer: Configurer

    def asked(self, layers: Sequence[Layer]) -> Settings:
        layers = [*layers, self.configurer.corpora.layer(self.corpus)]
        corpus = self.configurer.corpora.by_name[self.corpus]
        return self.start.settings_under(layers, corpus) if self.start else resolve(layers)

    def settings(self, values: Mapping[str, Any], tuned: Mapping[str, Any] = {}) -> Settings:
        return self.configurer.resolved(self.asked(self.axes.layers_at({**values, **tuned})), self.corpus, self.start)

    def data_settings(self, values: Mapping[str, Any]) -> Settings | None:
        layers = [
            replace(it, values={k: v for k, v in it.values.items() if k in ("recipe", "context") or "data." in k})
            for it in self.axes.layers_at(values)
        ]
        with suppress(InputError):
            return self.configurer.machines.resolve_auto(self.asked(layers))
        return None


class _Expansion:
    def __init__(self, spec: SweepSpec, problems: Problems) -> None:
        self.spec, self.problems = spec, problems
        self.unused = list(spec.exclusions)
        self.warnings: dict[str, None] = {}

    def points(self, arm: _Arm) -> Iterator[Point]:
        keys = sorted(arm.axes.grid, key=lambda key: (key != "recipe", key != "context"))
        # Points that differ only on axes that they ignore are gathered, and trained once.
        alike: dict[str, list[tuple[dict[str, Any], dict[str, Any], Point]]] = {}
        for combination in product(*(arm.axes.grid[key].values for key in keys)):
            values = dict(zip(keys, combination, strict=True))
            if point := self._point(arm, values):
                heeded = {key: value for key, value in values.items() if not _ignores(point, key)}
                alike.setdefault(repr(heeded), []).append((values, heeded, point))
        for rows in alike.values():
            heeded, same = rows[0][1], [point for *_, point in rows]
            ignored = [key for key in keys if len({repr(values[key]) for values, *_ in rows}) > 1]
            yield from self._merged(arm, heeded, ignored, same) if ignored and not self.problems.found else same

    def _point(self, arm: _Arm, values: Mapping[str, Any]) -> Point | None:
        mistakes: Sequence[str] = ()
        settings_with, space, examples = partial(arm.settings, values), arm.space, list[Settings]()
        try:
            examples = checked_examples(space, settings_with)
            if unheeded := [key for key in space if all(why_ignored(it, key) for it in examples)]:
                self._warn(unheeded, examples[0], "is not tuned there")
                space = {key: entry for key, entry in space.items() if key not in unheeded}
                examples = checked_examples(space, settings_with)
            settings: Settings | None = examples[0] if examples else settings_with({})
        except InputError as error:
            settings, mistakes = arm.data_settings(values), error.problems

        labels = {"corpus": arm.corpus, "arm": arm.name}
        planned = self.spec.seeds or ()
        rules = [rule for rule in self.spec.exclusions if _matches(rule, {**values, **labels}, settings)]
        used = [rule for rule in rules if not planned or not set(planned).isdisjoint(rule.get("seed", planned))]
        self.unused = [rule for rule in self.unused if rule not in used]
        if any("seed" not in rule for rule in rules):
            return None
        self.problems.found.extend(mistakes)
        if settings is None:
            return None
        excluded = frozenset(seed for rule in rules for seed in rule["seed"])
        continued = list(arm.start.by_seed) if arm.start else []
        if not (seeds := [seed for seed in continued or planned or [settings.seed] if seed not in excluded]):
            return None
        varied = labels | {key: value_of(settings, key) for key in values}
        return Point(arm.corpus, settings, seeds, excluded, varied, settings_with, arm.start, space, examples)

    def _merged(self, arm: _Arm, heeded: Mapping[str, Any], ignored: list[str], same: Sequence[Point]) -> list[Point]:
        """One point that leaves the ignored axes out."""
        if (point := self._point(arm, heeded)) is None:
            return list(same)
        self._warn(ignored, point.settings, "makes no further runs there")
        merged = replace(
            point,
            seeds=list(dict.fromkeys(seed for each in same for seed in each.seeds)),
            excluded_seeds=frozenset.intersection(*(each.excluded_seeds for each in same)),
            varied={key: point.varied.get(key) for key in same[0].varied},
        )
        return [merged]

    def _warn(self, keys: Sequence[str], settings: Settings, consequence: str) -> None:
        for key in keys:
            cause = why_ignored(settings, key) or key
            value = value_of(settings, cause)
            self.warnings[f"{key} has no effect where {cause} is {value or 'not set'}, so it {consequence}"] = None


def _ignores(point: Point, key: str) -> bool:
    """Whether a setting has no effect on a point, whatever values its tuning finds."""
    return all(why_ignored(it, key) for it in point.examples or [point.settings])


def _matches(rule: Mapping[str, Any], point: Mapping[str, Any], settings: Settings | None) -> bool:
    def holds(key: str, wanted: Any) -> bool:
        actual = [point[key]] if key in point else []
        actual += [value_of(settings, key)] if settings and key not in ("corpus", "arm") else []
        return any(_plain(a) == _plain(w) for a in actual for w in (wanted if isinstance(wanted, list) else [wanted]))

    return all(holds(key, wanted) for key, wanted in rule.items() if key != "seed")


def _plain(value: Any) -> float | str:
    """So that "1e-3" equals 0.001, and " GELU" equals "gelu"."""
    text = str(value).strip().lower().removeprefix("builtin:")
    try:
        return float(text)
    except ValueError:
        return text
