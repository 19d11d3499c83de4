"""A point of a sweep: one group of runs, before it has become a configuration of the plan."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinygpt.analysis.grouping.conditions import shown
from tinygpt.settings.identity import digest, identifying_settings
from tinygpt.settings.layers import flatten
from tinygpt.settings.own_code import TABLES
from tinygpt.settings.resolve import is_of_task, is_setting, value_of
from tinygpt.settings.run import Settings
from tinygpt.store.records import Configuration, Search, Space
from tinygpt.sweeps.spec.starting_weights import Start
from tinygpt.system.urls import redacted_values


@dataclass(frozen=True)
class Point:
    """One arm at one point of its grid, on one corpus."""

    corpus: str
    settings: Settings
    """If it is tuned, those of an example from its space."""
    seeds: list[int]
    excluded_seeds: frozenset[int]
    varied: dict[str, Any]
    """What tells it from the other points: its corpus, its arm and its value on each axis."""
    settings_with: Callable[[Mapping[str, Any]], Settings]
    """Gives its settings with these values of the tuned ones. Raises InputError if they do not go together."""
    start: Start | None = None
    space: Space = field(default_factory=dict)
    examples: Sequence[Settings] = ()
    """Settings at the edges of its space."""


def group_of(it: Point | Configuration | Search) -> str:
    """A key that a point shares with the search and the configurations that come from it."""
    return repr([it.corpus, it.varied])


_FALLING = ("cosine", "linear")

# Each row: the settings, when they are ignored, and the setting that decides it.
_RULES: Sequence[tuple[Sequence[str], Callable[[Settings], bool], str]] = (
    (
        ["optimizer.muon_learning_rate", "optimizer.muon_momentum"],
        lambda it: it.optimizer.kind != "muon",
        "optimizer.kind",
    ),
    (
        ["optimizer.hold_share", "optimizer.final_share"],
        lambda it: it.optimizer.schedule not in _FALLING,
        "optimizer.schedule",
    ),
    (["optimizer.decay_steps"], lambda it: it.optimizer.schedule not in (*_FALLING, "step"), "optimizer.schedule"),
    (["optimizer.gamma"], lambda it: it.optimizer.schedule not in ("exponential", "step"), "optimizer.schedule"),
    (["optimizer.warmup_steps"], lambda it: it.optimizer.has_own_schedule, "optimizer.schedule"),
    (["optimizer.decayed"], lambda it: not it.optimizer.weight_decay, "optimizer.weight_decay"),
    (["model.rotary_base"], lambda it: it.model.kind == "gpt" and it.model.positions != "rotary", "model.positions"),
    (["model.position_std"], lambda it: it.model.positions == "rotary", "model.positions"),
    (["model.activation"], lambda it: it.model.feedforward != "mlp", "model.feedforward"),
    (["model.feedforward_ratio"], lambda it: it.model.feedforward == "linear", "model.feedforward"),
    (["model.dropout_on"], lambda it: not it.model.dropout, "model.dropout"),
    (["model.init_scale"], lambda it: it.model.init == "lecun", "model.init"),
    (["model.neuron_block"], lambda it: not it.model.active_neuron_blocks, "model.active_neuron_blocks"),
    (["data.vocabulary", "data.fit_bytes"], lambda it: it.data.tokenizer not in ("bpe", "wordpiece"), "data.tokenizer"),
    (["data.split", "data.stripes"], lambda it: it.data.has_examples, "data.kind"),
    (["data.stripes"], lambda it: it.data.split != "interleaved", "data.split"),
)


def why_ignored(settings: Settings, key: str) -> str | None:
    """The key of the setting that leaves `key` without effect. None if it has an effect."""
    table, _, name = key.partition(".")
    if table in TABLES and getattr(settings, table).ignores(name):
        return f"{table}.kind"
    if is_of_task(key) and settings.data.kind != "task":
        return "data.kind"
    if key.startswith("optimizer.groups.") and key.endswith(".muon") and settings.optimizer.kind != "muon":
        return "optimizer.kind"
    return next((cause for keys, applies, cause in _RULES if key in keys and applies(settings)), None)


def effect_of(settings: Settings) -> str:
    """A hash that is equal for settings that differ only in what they ignore."""
    values = flatten(identifying_settings(settings))
    return digest({key: value for key, value in values.items() if not why_ignored(settings, key)})


_FIRST_KEYS = ("corpus", "arm", "recipe", "context")

_log = logging.getLogger(__name__)


def distinct_points(points: Sequence[Point], *, warn: bool) -> list[Point]:
    """Points that come to the same runs count once. In `varied`, each keeps the keys that have more than one value."""
    first: dict[str, Point] = {}
    repeats, same_arms = 0, dict[tuple[str, str], Point]()
    for point in points:
        same = first.setdefault(
            repr([point.corpus, effect_of(point.settings), point.space, point.start and point.start.first]), point
        )
        if same.varied["arm"] != point.varied["arm"]:
            same_arms.setdefault((same.varied["arm"], point.varied["arm"]), point)
        elif same is not point:
            repeats += 1
    for (kept, _), point in same_arms.items() if warn else ():
        _log.warning(
            "%s would train the same runs as arm %s, so it is left out", label_of(point.corpus, point.varied), kept
        )
    if repeats and warn:
        _log.warning("the grid repeats its own settings at %d of its points, which make no runs", repeats)

    distinct = list(first.values())
    rows = [
        inherited | {key: value for key, value in point.varied.items() if value is not None or key not in inherited}
        for inherited, point in zip(_inherited(distinct), distinct, strict=True)
    ]
    keys = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: [key != it for it in _FIRST_KEYS])
    for point, row in zip(distinct, rows, strict=True):
        if "context" in keys and "context" not in point.space:  # Every run has one, whichever arm varies it.
            row["context"] = point.settings.context
    # An arm keeps its name even if it is the only one, so that arms that are added later join it.
    keys = [key for key in keys if len({repr(row.get(key)) for row in rows}) > 1 or (key == "arm" and rows[0][key])]
    return [
        replace(point, varied=redacted_values({key: row.get(key) for key in keys}))
        for point, row in zip(distinct, rows, strict=True)
    ]


def _inherited(points: Sequence[Point]) -> list[dict[str, Any]]:
    """The labels that each point has from the sweep that it continues. A key that it overrides becomes `parent.KEY`."""
    rows = [{"corpus": it.start.corpus[0], **it.start.varied} if it.start and it.start.corpus else {} for it in points]

    def is_overridden(key: str, point: Point, value: Any) -> bool:
        if key == "corpus":
            return bool(point.corpus != value)
        if key in point.space or point.varied.get(key) is not None:
            return True
        return is_setting(key) and value is not None and repr(value_of(point.settings, key)) != repr(value)

    pairs = zip(points, rows, strict=True)
    overridden = {key for point, row in pairs for key, value in row.items() if is_overridden(key, point, value)}
    return [{f"parent.{key}" if key in overridden else key: value for key, value in row.items()} for row in rows]


def label_of(corpus: str, values: Mapping[str, Any]) -> str:
    """Such as `prose arm=muon learning_rate=0.003`."""
    words = [corpus]
    for key, value in values.items():
        if key != "corpus" and value is not None:
            name = key if key.startswith("parent.") else key.rpartition(".")[2]
            words.append(f"{name}={shown(value, key) if isinstance(value, float) else value}")
    return " ".join(words)
