"""What each group cost, so that a verdict that was bought with more compute or more parameters says so."""

from collections.abc import Mapping, Sequence
from decimal import ROUND_DOWN, Context
from statistics import fmean
from typing import Any, NamedTuple

from tinygpt.analysis.grouping.frame import flops_per_token
from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.settings.resolve import LENGTHS

LENGTH_KEYS = {*LENGTHS, "training.max_steps"}
RATIOS = {"flops_ratio": "FLOPs", "parameters_ratio": "parameters"}
"""The columns, and what each is a ratio of."""


class Cost(NamedTuple):
    """The means over a group's completed runs."""

    flops: float
    parameters: float


def costs_of(selection: Selection, groups: Sequence[Group]) -> dict[Group, Cost]:
    """Groups without a completed run are left out."""
    rates, found = flops_per_token(selection.runs), {}
    sizes = dict(selection.runs.select("config_id", "parameters").drop_nulls().unique().rows())
    for group in groups:
        runs = [(run.configuration.config_id, run.metrics["tokens_seen"]) for run in group.completed]
        if runs and all(sizes.get(name) for name, _ in runs):
            flops = fmean(rates.get(name, 0) * tokens for name, tokens in runs)
            found[group] = Cost(flops, fmean(sizes[name] for name, _ in runs))
    return found


def ratio_columns(mine: Cost | None, base: Cost | None) -> dict[str, float]:
    pairs = zip(RATIOS, mine, base, strict=True) if mine and base else ()
    return {column: own / theirs for column, own, theirs in pairs if own and theirs}


def is_uneven(ratio: float | None) -> bool:
    return ratio is not None and abs(ratio - 1) >= 0.01


def ratio_text(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def cost_phrase(row: Mapping[str, Any]) -> str:
    """Such as `3.4 times the FLOPs and 2 times the parameters`. Empty if the group costs what its baseline does."""
    return " and ".join(f"{ratio_text(row[key])} times the {it}" for key, it in RATIOS.items() if is_uneven(row[key]))


def budget_for(flops: float) -> str:
    """A value of `training.flops`. That is rounded up to a whole update, so it is rounded down here."""
    return f"{Context(3, ROUND_DOWN).create_decimal(flops).normalize():e}".replace("+", "")


def evening_options(groups: Sequence[Group], budget: str) -> str:
    """The options of `tinygpt sweep` that give each group this budget."""
    is_capped = any(group.newest.values.get("training.max_steps") for group in groups)
    return f"--set training.flops={budget}" + " --set training.max_steps=none" * is_capped
