"""Strategies: what a sweep adds to its plan after each round of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tinygpt.analysis.comparison import Comparison
from tinygpt.store.records import Plan


@dataclass(frozen=True)
class Variant:
    """A new configuration: one that the plan has, with some settings changed."""

    base: str
    """The config_id of the one that it starts from."""
    values: Mapping[str, Any]
    """The changed settings, by dotted key."""
    seeds: Sequence[int]


@dataclass(frozen=True)
class Extension:
    """What to add to a plan."""

    seeds: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Further seeds, by config_id."""
    variants: Sequence[Variant] = ()


class Strategy(Protocol):
    def next_round(self, plan: Plan, comparison: Comparison) -> Extension | None:
        """What to train next, given the comparison of the runs so far. None ends the sweep.

        The answer must depend on nothing but the arguments, so that a sweep that is submitted again goes on as before.
        """
