"""Comparing each group with its corpus's baseline: one row a group, ending in a verdict."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import polars as pl

from tinygpt.analysis.caveats import caveats
from tinygpt.analysis.conditions import Condition, Conditions, all_hold, as_text, nothing_matches, read_conditions
from tinygpt.analysis.groups import METRICS, Group, Grouping, group_runs
from tinygpt.analysis.intervals import ERROR_RATE, Difference, Sample, radius, win_probability
from tinygpt.analysis.selection import Selection
from tinygpt.system.errors import InputError, Problems, did_you_mean

DEFAULT_MARGIN = 0.01

COLUMNS = pl.Schema(
    {
        **dict.fromkeys(["group", "corpus", "config_id", "varied", "metric"], pl.String()),
        **dict.fromkeys(["completed", "diverged", "planned"], pl.Int64()),
        **dict.fromkeys(["mean", "std", "mean_low", "mean_high", "best"], pl.Float64()),
        **dict.fromkeys(["best_run_id", "baseline"], pl.String()),
        "paired": pl.Boolean(),
        **dict.fromkeys(["difference", "difference_low", "difference_high", "win_probability"], pl.Float64()),
        "verdict": pl.String(),
        "seeds_needed": pl.Int64(),
    }
)


@dataclass(frozen=True)
class Comparison:
    title: str
    metric: str
    margin: float
    table: pl.DataFrame
    """One row a group, with the columns of COLUMNS. `corpus` and `group` together name a row; a baseline's own row has
    `baseline` equal to `group`, and no verdict."""
    notes: tuple[str, ...]
    """Plain sentences that a reader needs in order not to be misled."""
    undecided: set[str]
    """The config_ids that more seeds would help: groups without a final verdict, and their baselines."""
    groups: Sequence[Group]
    """The runs behind each row."""


def compare(
    selection: Selection,
    *,
    by: str | Sequence[str] = (),
    where: Conditions = (),
    metric: str | None = None,
    baseline: Conditions = (),
    margin: float = DEFAULT_MARGIN,
) -> Comparison:
    """Group the runs, and judge each group against its corpus's baseline.

    The chance that any interval of a difference misses is at most 5%, however often the comparison is repeated as seeds
    are added.
    """
    check_options([], metric=metric, margin=margin)
    grouping = group_runs(selection, by, where)
    chosen = _metric_name(metric) if metric else _fair_metric(grouping)
    baselines = _baselines(grouping, baseline) if grouping.groups else {}
    # The error rate is divided among all the groups that get a verdict (Bonferroni's correction).
    family = sum(baselines.get(group.corpus, group) is not group for group in grouping.groups)
    values = {group: group.by_seed(chosen) for group in grouping.groups}

    rows, undecided = [], set()
    for group in grouping.groups:
        row = _summary(group, values[group], chosen)
        if base := baselines.get(group.corpus):
            row["baseline"] = base.label
        if base and base is not group:
            # If the two sides average over different values of a pooled key, that could explain any difference.
            mine, theirs = (each.mix(grouping.pooled, chosen) for each in (group, base))
            if mine and theirs and mine != theirs:
                row["confounded"] = True
            else:
                row |= _judgement(group, base, values, margin, ERROR_RATE / family)
                if _seeds_would_help(row, group, base, chosen):
                    undecided |= {each.config_id for each in (*group.configurations, *base.configurations)}
        rows.append(row)
    notes = caveats(grouping, baselines, rows, chosen, asked=bool(metric))
    notes += (*selection.notes, *(selection.bits_notes if chosen == "bits_per_byte" else ()))
    table = pl.DataFrame(rows, schema=COLUMNS)
    return Comparison(selection.title, chosen, margin, table, notes, undecided, grouping.groups)


def check_options(
    planned: Iterable[Mapping[str, Any]],
    baseline: Conditions = (),
    metric: str | None = None,
    margin: float = DEFAULT_MARGIN,
) -> None:
    """Raise one InputError for all that `compare` would refuse, before anything is trained.

    `planned` has a mapping for each planned configuration, from dotted keys to its values: what `members.varied` will
    hold, plus `context`. For example `check_options([{"context": 4}, {"context": 64}], ["context=4"])`.
    """
    problems = Problems()
    with problems.gather():
        _metric_name(metric or METRICS[0])
    if not 0 <= margin < math.inf:
        problems.add(f"--margin is {margin}, but must be 0 or more, such as {DEFAULT_MARGIN}.")
    facts = list(planned)
    with problems.gather():
        conditions = _baseline_conditions(baseline, list(dict.fromkeys(key for row in facts for key in row)))
        if conditions and not any(all_hold(conditions, row) for row in facts):
            raise nothing_matches("--baseline", conditions, facts)
    problems.check()


def _metric_name(word: str) -> str:
    name = word.strip().lower().replace("-", "_")
    if name not in METRICS:
        hint = did_you_mean(name, METRICS) or f" Choose from: {', '.join(METRICS)}."
        raise InputError(f"--metric: {word[:80]!r} is not a metric.{hint}")
    return name


def _fair_metric(grouping: Grouping) -> str:
    """Choose the default metric: `validation_loss`, or `bits_per_byte` where tokenizers or contexts differ.

    Losses per token are comparable only if the same tokens are scored in the same windows.
    """
    completed = [group for group in grouping.groups if group.completed]
    scorable = not completed or any(group.scored("bits_per_byte") for group in completed)
    if grouping.tokenizers_differ or (grouping.differences("context") and scorable):
        return "bits_per_byte"
    return "validation_loss"


def _baseline_conditions(baseline: Conditions, keys: Sequence[str]) -> list[Condition]:
    conditions = read_conditions(baseline, keys, "--baseline")
    for condition in conditions:
        if condition.key in ("corpus", "seed"):
            raise InputError(
                f"--baseline {condition}: a {condition.key} cannot be a baseline. Use --where to pick one."
            )
    if len({condition.key for condition in conditions}) < len(conditions):
        raise InputError("--baseline names one key twice. There is one baseline: keep one value of each key.")
    return conditions


def _baselines(grouping: Grouping, baseline: Conditions) -> dict[str, Group]:
    """Choose each corpus's baseline: of the groups that meet the conditions, that with the earliest value of each axis.

    In a nightly sweep the latest night's groups are preferred, since the others get no more seeds.
    """
    conditions = _baseline_conditions(baseline, grouping.keys)
    if pooled := [condition for condition in conditions if condition.key in grouping.pooled]:
        raise InputError(f"--baseline {pooled[0]} names what --by pools. Add it to --by, or use --where.")
    places: dict[tuple[str, str], int] = {}

    def is_outdated(group: Group) -> bool:
        return all(each.facts["sweep_id"] != grouping.latest_night for each in group.configurations)

    def earliness(group: Group) -> list[int]:
        return [places.setdefault((key, as_text(value)), len(places)) for key, value in group.values.items()]

    ranks = {group: (is_outdated(group), earliness(group)) for group in sorted(grouping.groups, key=is_outdated)}
    found: dict[str, Group] = {}
    for group in sorted(grouping.groups, key=ranks.__getitem__):
        if any(all_hold(conditions, each.facts) for each in group.configurations):
            found.setdefault(group.corpus, group)
    if not found:
        facts = (each.facts for group in grouping.groups for each in group.configurations)
        raise nothing_matches("--baseline", conditions, facts)
    return found


def _summary(group: Group, values: Mapping[int, float], metric: str) -> dict[str, Any]:
    """The columns that describe one group alone: its counts, mean, spread and best run."""
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {
        "group": group.label,
        "corpus": group.corpus,
        "config_id": None if group.pools else next(iter(group.configurations)).config_id,
        "varied": json.dumps(group.values, ensure_ascii=False),
        "metric": metric,
        "completed": len(group.completed),
        "diverged": group.diverged,
        "planned": len(group.runs),
    }
    if values:
        best = min(group.scored(metric), key=lambda run: run.metrics[metric])
        row |= {"mean": fmean(values.values()), "best": best.metrics[metric], "best_run_id": best.run_id}
    if len(values) > 1:
        sample = Sample.of(list(values.values()))
        row |= {"std": math.sqrt(sample.variance)} | _interval("mean", sample.mean, radius([sample]))
    return row


def _interval(name: str, centre: float, reach: float) -> dict[str, float]:
    return {f"{name}_low": centre - reach, f"{name}_high": centre + reach} if math.isfinite(reach) else {}


def _judgement(
    group: Group, base: Group, values: Mapping[Group, Mapping[int, float]], margin: float, error_rate: float
) -> dict[str, Any]:
    """The columns that compare a group with its baseline: the difference, its interval and the verdict."""
    mine, theirs = values[group], values[base]
    if not mine or not theirs:
        return {}
    if min(len(mine), len(theirs)) == 1:
        return {"difference": fmean(mine.values()) - fmean(theirs.values())}
    difference = Difference.between(mine, theirs, pairable=group.shares_draws_with(base), error_rate=error_rate)
    verdict = difference.verdict(margin)
    # The mean leaves out diverged runs, so a group that diverges more often is not called better.
    withheld = verdict == "better" and group.divergence_rate > base.divergence_rate
    return _interval("difference", difference.estimate, difference.radius) | {
        "paired": difference.paired,
        "difference": difference.estimate,
        "win_probability": win_probability(list(mine.values()), list(theirs.values())),
        "verdict": "undecided" if withheld else verdict,
        "seeds_needed": difference.seeds_needed(margin) if verdict == "undecided" else None,
        "withheld": withheld,
    }


def _seeds_would_help(row: Mapping[str, Any], group: Group, base: Group, metric: str) -> bool:
    """Whether more seeds could decide this row. They cannot if a side's finished runs all lack the metric."""
    if row["verdict"] is not None:
        return row["verdict"] == "undecided" and not row["withheld"]
    return not any((each.completed or each.diverged) and not each.scored(metric) for each in (group, base))
