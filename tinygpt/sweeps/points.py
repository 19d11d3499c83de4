"""A point of a sweep: one group of runs, before it has become a configuration of the plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygpt.settings.run import Settings
from tinygpt.store.records import Configuration, Search, Space
from tinygpt.sweeps.starting_weights import Start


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
    substitutes: Sequence[Settings] = ()
    """Other settings whose stored runs may stand in for its own."""


def group_of(it: Point | Configuration | Search) -> str:
    """A key that a point shares with the search and the configurations that come from it."""
    return repr([it.corpus, it.varied])
