"""The rows that belong to some sweeps: what every analysis starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Selection:
    title: str
    """The sweeps' names or ids, as asked for."""
    members: pl.DataFrame
    """Their rows of `members`, oldest sweep first and in planned order. Overlapping sweeps repeat a run_id."""
    runs: pl.DataFrame
    """The stored runs among them, each once, whichever sweep trained it."""
    losses: pl.LazyFrame
    audits: pl.LazyFrame
    commands: Sequence[str] = ()
    """Shell commands that reproduce them."""
