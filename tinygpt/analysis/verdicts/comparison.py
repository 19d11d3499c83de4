"""Comparing each group with its baseline: one row a group, ending in a verdict."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any, Self

import polars as pl

from tinygpt.analysis.grouping.conditions import Conditions, as_list
from tinygpt.analysis.grouping.groups import Group, group_runs
from tinygpt.analysis.grouping.metrics import BUILT_IN, METRICS, check_metric, is_accuracy, is_maximized, metric_name
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.baselines import check_baseline, choose_baselines, is_best
from tinygpt.analysis.verdicts.caveats import caveats, too_few_seeds
from tinygpt.analysis.verdicts.costs import RATIOS, costs_of, ratio_columns
from tinygpt.analysis.verdicts.intervals import ERROR_RATE, Sample, radius, unseen_jumps
from tinygpt.analysis.verdicts.standings import Standing, interval_columns, judge, ranking, standings_of
from tinygpt.analysis.verdicts.tuning import Winner, edge_warnings, unfinished_searches, untuned, winners
from tinygpt.outcomes import ACCURACIES
from tinygpt.system.errors import InputError, Problems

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
        **dict.fromkeys(["seeds_needed", "blown_up"], pl.Int64()),
        **dict.fromkeys(["validation", "tuned"], pl.String()),
        **dict.fromkeys(["tuning_score", "byte_pair_bits"], pl.Float64()),
        "rank": pl.Int64(),
        "contender": pl.Boolean(),
        "standing": pl.String(),
        **dict.fromkeys(["seed_wins", "paired_seeds"], pl.Int64()),
        **dict.fromkeys(RATIOS, pl.Float64()),
        "solved": pl.Int64(),
        "chance": pl.Float64(),
    }
)


@dataclass(frozen=True)
class DecisionRule:
    """How a sweep is judged. Its plan records these fields, and its id depends on them."""

    margin: float | None = None
    metric: str | None = None
    baseline: Sequence[str] = ()
    max_seeds: int | None = None
    """Add seeds to undecided groups, up to this many each. None trains only the seeds that are given."""
    maximize: bool | None = None
    """Whether higher is better. None leaves that to the metric's name."""

    def recorded(self) -> dict[str, Any]:
        """As a plan has it. The keys that earlier releases lacked are left out unless set, so that ids stay."""
        fields = {key: value for key, value in asdict(self).items() if key != "maximize" or value is not None}
        is_column = metric_name(self.metric) in (None, *METRICS)
        return fields | ({"margin": DEFAULT_MARGIN} if self.margin is None and is_column else {})

    @classmethod
    def of(cls, recorded: Mapping[str, Any] | None) -> Self:
        return cls(**{key: value for key, value in (recorded or {}).items() if value not in (None, [])})


@dataclass(frozen=True)
class Comparison:
    title: str
    metric: str
    maximize: bool
    """Whether higher is better. The table is in the metric's own units either way."""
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
    headlines: tuple[str, ...]
    """What to say before any table: why verdicts are missing, and which groups are not tuned."""
    winners: Sequence[Winner]
    short_names: Mapping[str, str]
    """What labels call each axis."""
    byte_pairs: Mapping[str, str] = field(default_factory=dict)
    """By `Group.scored_on`: what a table of byte pairs scores on that text, in a sentence or two."""


def compare(
    selection: Selection,
    *,
    by: str | Sequence[str] = (),
    where: Conditions = (),
    metric: str | None = None,
    baseline: Conditions = (),
    margin: float | None = None,
    maximize: bool | None = None,
) -> Comparison:
    """Group the runs, and judge each group against the baseline of those that were scored on the same text.

    The chance that any interval of a difference misses is at most 5%, however often the comparison is repeated as seeds
    are added.
    """
    logged = () if metric_name(metric) in (None, *BUILT_IN) else _logged_names(selection)
    check_options([], metric=metric, margin=margin, logged=logged)
    if maximize and not metric:
        raise InputError("--maximize needs a --metric, since the default is a loss.")
    maximize = is_maximized(metric, maximize)
    grouping, wanted = group_runs(selection, by, where, metric_name(metric), maximize=maximize), as_list(baseline)
    groups, by_text = grouping.groups, grouping.by_text
    if margin is None:
        margin = default_margin(grouping.metric, (score for group in groups for score in group.scores.values()))
    rankings = {text: ranking(its) for text, its in by_text.items()}
    # Any group could have come out ahead by luck, so every pair of groups has a share of the 5%, as if compared.
    rate_of_pairs = ERROR_RATE / max(1, sum(math.comb(len(its), 2) for its in by_text.values()))
    if is_best(wanted):
        baselines, rate = {text: (rankings[text] or its)[0] for text, its in by_text.items()}, rate_of_pairs
    else:
        baselines = choose_baselines(grouping, wanted)
        # The error rate is divided among all the groups that get a verdict (Bonferroni's correction).
        rate = ERROR_RATE / max(1, sum(baselines.get(group.scored_on, group) is not group for group in groups))

    rows, undecided, standings = {group: _summary(group) for group in groups}, set(), dict[Group, Standing]()
    costs = costs_of(selection, groups)
    for text, its in by_text.items():
        base = baselines.get(text)
        for group in its:
            rows[group]["baseline"] = base.label if base else None
            if base and base is not group:
                rows[group] |= judge(group, base, margin, rate, count_seeds=True)
                if maximize:
                    rows[group] |= _negated_difference(rows[group])
                rows[group] |= ratio_columns(costs.get(group), costs.get(base))
                if _seeds_would_help(rows[group], group, base):
                    undecided |= {each.config_id for each in (*group.configurations, *base.configurations)}
        verdicts = {group: rows[group]["verdict"] for group in its}
        standings |= standings_of(rankings[text], base, verdicts, margin, rate_of_pairs)
        ranks = {group: place for place, group in enumerate(rankings[text], 1)}
        for group in its:
            standing = standings[group]
            rows[group] |= {"rank": ranks.get(group), "contender": standing.may_be_best, "standing": standing.value}

    tuned = winners(groups, is_rescored=selection.scores is not None)
    adds_seeds = any(DecisionRule.of(plan.rule).max_seeds for plan in selection.plans[-1:])
    headlines = (
        *unfinished_searches(selection),
        *untuned(grouping),
        *too_few_seeds(grouping, baselines, rows, rate, adds_seeds=adds_seeds),
    )
    return Comparison(
        title=selection.title,
        metric=grouping.metric,
        maximize=maximize,
        margin=margin,
        table=pl.DataFrame(list(rows.values()), schema=COLUMNS),
        notes=(*caveats(selection, grouping, baselines, rows, costs, asked=bool(metric)), *edge_warnings(tuned)),
        undecided=undecided,
        groups=groups,
        headlines=headlines or ("There are no runs to compare.",) * (not groups),
        winners=tuned,
        short_names={key: grouping.keys.short(key) for key in ("corpus", *grouping.axes)},
    )


def check_options(
    planned: Iterable[Mapping[str, Any]],
    baseline: Conditions = (),
    metric: str | None = None,
    margin: float | None = None,
    logged: Collection[str] = (),
) -> None:
    """Raise one InputError for all that `compare` would refuse, before anything is trained.

    `planned` has a mapping for each planned configuration, from dotted keys to its values: what `members.varied` will
    hold, plus `context`, `corpus` and `data.validation_sha256`. `logged` names the models' metrics.
    """
    problems = Problems()
    with problems.gather():
        check_metric(metric, logged)
    if margin is not None and not 0 <= margin < math.inf:
        problems.add(f"--margin is {margin}, but must be 0 or more, such as {DEFAULT_MARGIN}.")
    with problems.gather():
        check_baseline(as_list(baseline), list(planned))
    problems.check()


def _logged_names(selection: Selection) -> set[str]:
    """A sweep's own metric counts before any run has it, since it was checked when the sweep was planned."""
    planned = (metric_name(DecisionRule.of(plan.rule).metric) for plan in selection.plans)
    scored = ACCURACIES if selection.scores else ()
    return {*filter(None, planned), *scored, *(name for its in selection.final_metrics.values() for name in its)}


def default_margin(metric: str, scores: Iterable[float]) -> float:
    """A logged metric may have any scale, so its margin is at most about 1% of its usual size."""
    sizes = [abs(score) for score in scores if score]
    if metric in METRICS or is_accuracy(metric) or not sizes:
        return DEFAULT_MARGIN
    return min(DEFAULT_MARGIN, float(f"{median(sizes) / 100:.1g}"))


def _negated_difference(row: Mapping[str, Any]) -> dict[str, float]:
    """A difference of negated scores, back in the metric's own units."""
    sources = {"difference": "difference", "difference_low": "difference_high", "difference_high": "difference_low"}
    return {key: 0 - row[source] for key, source in sources.items() if row[source] is not None}


def _summary(group: Group) -> dict[str, Any]:
    """The columns that describe one group alone: its counts, mean, spread and best run."""
    values, metric = group.by_seed(group.metric), group.metric
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {
        "group": group.label,
        "corpus": group.corpus,
        "config_id": None if group.pools else group.configurations[0].config_id,
        "varied": json.dumps(group.values, ensure_ascii=False),
        "metric": metric,
        "completed": len(group.completed),
        "diverged": group.diverged,
        "planned": len(group.runs),
        "blown_up": group.blown_up,
        "solved": group.solved,
        "chance": group.chance,
        "validation": group.newest.scored_on.validation,
    }
    if (search := group.search) and search.chosen is not None:
        winner = search.trials[search.chosen]
        row |= {"tuned": json.dumps(winner.values, ensure_ascii=False), "tuning_score": winner.attempts[-1].score}
    if values:
        best = (max if group.maximize else min)(group.scored(metric), key=lambda run: run.value(metric))
        row |= {"mean": fmean(values.values()), "best": best.value(metric), "best_run_id": best.run_id}
    if len(values) > 1 and math.isfinite((sample := Sample.of(list(values.values()))).variance):
        row |= {"std": math.sqrt(sample.variance)}
        below = above = radius([sample])
        if group.may_jump and math.isfinite(below):
            rooms = sample.mean, 1 - sample.mean
            below, above = (min(it, max(below, unseen_jumps(sample.seeds, ERROR_RATE, it))) for it in rooms)
        row |= interval_columns("mean", sample.mean - below, sample.mean + above)
    return row


def _seeds_would_help(row: Mapping[str, Any], group: Group, base: Group) -> bool:
    """Whether more seeds could decide this row. Not if a side blew up, or its finished runs all lack the metric."""
    if group.blown_up or base.blown_up or row.get("confounded"):
        return False
    if row["verdict"] is not None:
        return row["verdict"] == "undecided" and not row["withheld"]
    return not (group.is_unscorable or base.is_unscorable)
