"""Expanding a sweep's axes into the settings of each configuration."""

import logging
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve, value_of
from tinygpt.settings.run import Settings
from tinygpt.sweeps.seeds import MOST_RUNS
from tinygpt.sweeps.sweep_file import SweepSpec
from tinygpt.system.errors import InputError, Problems
from tinygpt.training.auto import other_choices, resolve_auto

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Point:
    """One point of the grid, on one corpus."""

    corpus: str
    settings: Settings
    seeds: list[int]
    excluded_seeds: frozenset[int]
    layers: Sequence[Layer]
    """What its settings were resolved from."""
    other_choices: Sequence[Settings]
    """The other engines and precisions that `auto` allows."""


def check_size(spec: SweepSpec, seeds: int) -> None:
    """Refuse a sweep of too many runs. They are counted without expanding the grid."""
    runs = seeds * len(spec.corpora or [None]) * math.prod(len(axis.values) for axis in spec.axes.values())
    if runs > MOST_RUNS:
        raise InputError(f"the sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. Split it into several.")


def expand(spec: SweepSpec, corpora: Sequence[str], problems: Problems) -> Iterator[Point]:
    """The grid's points, corpus by corpus, with the last axis changing fastest. An excluded point need not be valid."""
    keys = sorted(spec.axes, key=lambda key: (key != "recipe", key != "context"))
    points = [dict(zip(keys, values, strict=True)) for values in product(*(spec.axes[k].values for k in keys))]
    resolved = [_resolve(spec.layers_at(point)) for point in points]
    unused, planned = list(spec.exclusions), set(spec.seeds or ())
    for corpus, (point, (settings, others, mistakes)) in product(corpora, zip(points, resolved, strict=True)):
        rules = [rule for rule in spec.exclusions if _matches(rule, point | {"corpus": corpus}, settings)]
        used = [rule for rule in rules if not planned or not planned.isdisjoint(rule.get("seed", planned))]
        unused = [rule for rule in unused if rule not in used]
        if any("seed" not in rule for rule in rules):
            continue
        problems.found.extend(mistakes)
        if settings:
            excluded = frozenset(seed for rule in rules for seed in rule["seed"])
            if seeds := [seed for seed in spec.seeds or [settings.seed] if seed not in excluded]:
                yield Point(corpus, settings, seeds, excluded, spec.layers_at(point), others)
    for rule in unused:
        values = ", ".join(f"{key} = {reprlib.repr(value)}" for key, value in rule.items())
        names = f"; the corpora are called {', '.join(corpora)}" if "corpus" in rule else ""
        _log.warning("no run has %s, so that [[exclude]] leaves nothing out%s", values, names)


def _resolve(layers: Sequence[Layer]) -> tuple[Settings | None, Sequence[Settings], Sequence[str]]:
    """The settings, `auto`'s other choices, and the mistakes.

    With mistakes only the data settings are kept, to check the corpus with.
    """
    try:
        settings = resolve_auto(asked := resolve(layers))
        return settings, other_choices(asked, settings), ()
    except InputError as error:
        mistakes = error.problems
    about_data = [
        replace(layer, values={k: v for k, v in layer.values.items() if k in ("recipe", "context") or "data." in k})
        for layer in layers
    ]
    with suppress(InputError):
        return resolve_auto(resolve(about_data)), (), mistakes
    return None, (), mistakes


def _matches(rule: Mapping[str, Any], point: Mapping[str, Any], settings: Settings | None) -> bool:
    def holds(key: str, wanted: Any) -> bool:
        actual = [point[key]] if key in point else []
        actual += [value_of(settings, key)] if settings and key != "corpus" else []
        return any(_plain(a) == _plain(w) for a in actual for w in (wanted if isinstance(wanted, list) else [wanted]))

    return all(holds(key, wanted) for key, wanted in rule.items() if key != "seed")


def _plain(value: Any) -> float | str:
    """So that "1e-3" equals 0.001, and " GELU" equals "gelu"."""
    text = str(value).strip().lower().removeprefix("builtin:")
    try:
        return float(text)
    except ValueError:
        return text
