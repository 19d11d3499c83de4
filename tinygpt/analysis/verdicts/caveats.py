"""The notes under a comparison, which warn of whatever makes it incomplete or unfair."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from statistics import fmean
from typing import Any

from tinygpt.analysis.grouping.conditions import shown
from tinygpt.analysis.grouping.groups import BLOWN_UP, Group, Grouping
from tinygpt.analysis.grouping.metrics import METRICS
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.grouping.texts import TOKENIZER_KEYS, WINDOW_KEYS, token_unit
from tinygpt.analysis.verdicts.costs import LENGTH_KEYS, Cost, budget_for, cost_phrase, evening_options, is_uneven
from tinygpt.analysis.verdicts.intervals import FEWEST_SEEDS, fewest_seeds
from tinygpt.outcomes import RunStatus
from tinygpt.settings.own_code import CODE_KEYS, PIECES
from tinygpt.system.errors import counted

Rows = Mapping[Group, Mapping[str, Any]]

MOST_NAMED = 4
_ADVISED_SEEDS = 8
_GONE_WRONG = (RunStatus.DIVERGED, RunStatus.FAILED)


def listed(names: Iterable[str]) -> str:
    """Join the first few names for use in a sentence, and count the rest."""
    every = list(names)
    rest = f"; and {len(every) - MOST_NAMED:,} more" if every[MOST_NAMED:] else ""
    return "; ".join(every[:MOST_NAMED]) + rest


def names_in_sentences(groups: Sequence[Group]) -> dict[Group, str]:
    """Each group's label, with its corpus where the label alone may not tell it from another."""
    several = len({group.scored_on for group in groups}) > 1
    return {group: f"{group.label} on {group.corpus}" if several else group.label for group in groups}


def too_few_seeds(
    grouping: Grouping, baselines: Mapping[str, Group], rows: Rows, error_rate: float, *, adds_seeds: bool
) -> Iterator[str]:
    """Say so if no group could get a verdict, even once all its planned runs are in."""
    pairs = [(it, base) for it in grouping.groups if (base := baselines.get(it.scored_on, it)) is not it]
    if any(rows[group]["verdict"] != "identical" for group, _ in pairs):
        most = max(min(len({run.seed for run in side.runs}) for side in pair) for pair in pairs)
        if most < (fewest := fewest_seeds(error_rate)):
            how = f"(--seeds 0-{_ADVISED_SEEDS - 1}), or --until-decided"
            if any(len({it.facts["parent"] and it.config_id for it in group.configurations}) > 1 for group, _ in pairs):
                how = "in the sweep that this one continues"  # Each seed has its own parent.
            yield (
                f"Too few seeds for any verdict: {most} in a group, where it takes at least {fewest}, and so few show "
                f"only a gross difference. Use {_ADVISED_SEEDS} {'or more for --max-seeds' if adds_seeds else how}."
            )


def caveats(
    selection: Selection,
    grouping: Grouping,
    baselines: Mapping[str, Group],
    rows: Rows,
    costs: Mapping[Group, Cost],
    *,
    asked: bool,
) -> Iterator[str]:
    """The notes for a comparison. `asked` says whether the user chose the metric."""
    names = names_in_sentences(grouping.groups)
    if blown := [f"{names[g]} ({g.blown_up} of {len(g.completed)})" for g in grouping.groups if g.blown_up]:
        yield (
            f"Runs blew up, ending at over {BLOWN_UP} times their first loss: {listed(blown)}. Such a group cannot "
            "win and gets no more seeds, and charts leave it out."
        )
    if same := [names[group] for group, row in rows.items() if row["verdict"] == "identical"]:
        yield f"Exactly the baseline's results on every seed, so the change did nothing in these runs: {listed(same)}."
    if any(group.may_jump and row["verdict"] == "undecided" for group, row in rows.items()):
        yield (
            "A seed may solve a task that the others do not, or the reverse. The intervals allow for such seeds even "
            "where none has been seen, so a small difference takes many seeds."
        )
    yield from _on_metric(grouping, names, asked)
    yield from _on_costs(selection, grouping, baselines, rows, costs, names)
    yield from _on_tokens(grouping, names)
    yield from _on_missing_runs(grouping, baselines, rows, names)
    yield from _on_edits(grouping, names)
    yield from _on_texts(grouping)
    yield from _on_pooling(grouping, rows, names)
    for plan in (it for it in selection.plans if it.rebuilt):
        yield (
            f"The plan of {plan.sweep_id} was lost and has been rebuilt, so its baseline, metric and margin may not "
            "be those that it was submitted with. Submit it again to restore them."
        )
    yield from selection.bits_notes if grouping.metric == "bits_per_byte" else ()


def _on_metric(grouping: Grouping, names: Mapping[Group, str], asked: bool) -> Iterator[str]:
    metric, unlike = grouping.metric, grouping.differences
    is_loss, tokenizers = asked and metric in METRICS and metric.endswith("_loss"), bool(unlike & TOKENIZER_KEYS)
    tokenizers |= is_loss and len({token_unit(group.newest) for group in grouping.groups}) > 1
    windows = ["contexts" if "context" in unlike else "evaluation windows"] * bool(unlike & WINDOW_KEYS)
    if what := " and ".join(windows + ["tokenizers"] * tokenizers):
        if metric == "bits_per_byte" and not asked:
            yield f"The {what} differ, so the metric is bits_per_byte, which scores the same text for each."
        elif is_loss:
            yield f"The {what} differ, so {metric} does not score the same tokens; bits_per_byte is the fair metric."
        elif metric not in METRICS:
            yield f"The {what} differ, so {metric} is not measured on the same tokens."
    lacking = [group for group in grouping.groups if group.completed and not group.scores]
    if unfit := [names[group] for group in lacking if not group.scored("validation_loss")]:
        yield (
            f"No score on this text, and so no verdict: {listed(unfit)}. Their models lack too much of it, or their "
            "loss is not finite."
        )
    if unscored := [names[group] for group in lacking if group.scored("validation_loss")]:
        is_lossy = any(token_unit(group.newest) != "per byte" for group in lacking)
        cause = " (a tokenizer that loses text has none)" if metric == "bits_per_byte" and is_lossy else ""
        if metric not in METRICS and not any(run.logged for group in lacking for run in group.completed):
            cause = " (the runs are from before metrics were stored)"
        advice = "" if tokenizers else " Choose another --metric."
        yield f"No {metric}{cause}, and so no verdict: {listed(unscored)}.{advice}"


def _on_costs(
    selection: Selection,
    grouping: Grouping,
    baselines: Mapping[str, Group],
    rows: Rows,
    costs: Mapping[Group, Cost],
    names: Mapping[Group, str],
) -> Iterator[str]:
    if not (phrases := [f"{names[group]} has {it}" for group, row in rows.items() if (it := cost_phrase(row))]):
        return
    # Lengths that were varied are meant to differ, and the baseline's budget is as even as whole updates allow.
    given_budgets = {group: group.newest.values.get("training.flops") for group in rows}
    advice = ""
    budgets = [
        budget
        for group, row in rows.items()
        if is_uneven(row["flops_ratio"])
        and float(budget := budget_for(costs[baselines[group.scored_on]].flops)) != given_budgets[group]
    ]
    if budgets and not all(given_budgets.values()) and LENGTH_KEYS.intersection(grouping.axes) <= set(grouping.edited):
        options = evening_options(grouping.groups, budgets[0])
        if given := re.search(r"--steps\b|--set training\.(steps|epochs|tokens)\b", " ".join(selection.commands)):
            options += f" in place of {given[0]}"
        advice = f" Sweep with {options} to give each the baseline's FLOPs."
    yield f"Against the baseline, {listed(phrases)}.{advice}"


def _on_tokens(grouping: Grouping, names: Mapping[Group, str]) -> Iterator[str]:
    for groups in grouping.by_text.values():
        seen = sorted(
            (fmean(run.metrics["tokens_seen"] or 0 for run in group.completed), names[group])
            for group in groups
            if group.completed
        )
        if seen and seen[0][0] < 0.99 * seen[-1][0]:
            (fewest, first), (most, last) = seen[0], seen[-1]
            is_meant = not LENGTH_KEYS.isdisjoint(grouping.axes) or any(
                group.newest.values.get(key) for group in groups for key in ("training.tokens", "training.flops")
            )
            yield (
                f"The groups saw different numbers of tokens, from {fewest:,.0f} ({first}) to {most:,.0f} ({last})."
                + ("" if is_meant else " Set training.tokens to give each the same.")
                + " `tinygpt scaling` fits a law to sizes and budgets." * ("training.flops" in grouping.axes)
            )
            return


def _on_missing_runs(
    grouping: Grouping, baselines: Mapping[str, Group], rows: Rows, names: Mapping[Group, str]
) -> Iterator[str]:
    groups, metric = grouping.groups, grouping.metric
    if lost := [f"{names[g]} ({g.diverged} of {g.diverged + len(g.completed)})" for g in groups if g.diverged]:
        yield f"Runs diverged, and the numbers describe only those that did not: {listed(lost)}."
    if withheld := [names[group] for group, row in rows.items() if row.get("withheld")]:
        how = "diverged" if metric in METRICS else f"diverged or had no finite {metric}"
        yield f"The side that {how} more often is not called better or as good: {listed(withheld)}."
    counts = {g: (len(g.scored(metric)), len(g.completed)) for g in groups}
    if partly := [f"{names[g]} ({every - have} of {every})" for g, (have, every) in counts.items() if 0 < have < every]:
        yield f"Runs have no {metric}, and the numbers describe only those that do: {listed(partly)}."
    if unfinished := sum(len(group.runs) - len(group.completed) - group.diverged for group in groups):
        yield f"Not counted: {counted(unfinished, 'planned run')} that failed, were rejected or did not finish."
    if single := [names[group] for group in groups if len(group.scores) == 1]:
        yield f"One seed gives no spread and no verdict: {listed(single)}."
    if any(row["std"] is not None and row["mean_low"] is None for row in rows.values()):
        yield f"An interval takes at least {FEWEST_SEEDS} seeds."
    for text, its in grouping.by_text.items():
        base = baselines.get(text)
        if base is None:
            yield f"No group on {text} matches --baseline, so it has no verdicts."
        elif len(its) > 1 and not base.completed and any(run.status in _GONE_WRONG for run in base.runs):
            yield f"No run of the baseline ({names[base]}) completed. Choose another with --baseline."
        elif len(its) > 1 and base.blown_up:
            yield f"The baseline ({names[base]}) blew up. Choose another with --baseline."


def _on_texts(grouping: Grouping) -> Iterator[str]:
    if len(grouping.by_text) < 2:
        return
    every = [group.newest for group in grouping.groups]
    is_edited = len({it.corpus for it in every}) > len({it.facts["corpus"] for it in every}) == 1
    advice = " To rank them together, give them one text with `sweep --validation` or `tinygpt evaluate`."
    is_meant = is_edited or all(it.values.get("data.kind") == "task" for it in every)
    yield "Results on different texts cannot be ranked, so each text has its own baseline." + advice * (not is_meant)


def _on_pooling(grouping: Grouping, rows: Rows, names: Mapping[Group, str]) -> Iterator[str]:
    groups = grouping.groups
    if "precision" not in (*grouping.axes, *grouping.pooled) and "precision" in grouping.differences:
        yield "The groups differ in precision, so that is part of what is compared. Set precision to give all the same."
    if pooled := [group for group in groups if group.pools]:
        yield "--by has pooled different configurations. The runs of one seed are averaged, and count as one."
        if uneven := [names[group] for group in pooled if _is_uneven(group)]:
            yield f"Some seeds lack some of the pooled configurations, which can bias the mean: {listed(uneven)}."
    if confounded := [names[group] for group, row in rows.items() if row.get("confounded")]:
        yield (
            f"No verdict for {listed(confounded)}: the baseline has other values of {' or '.join(grouping.pooled)}, "
            "or has them in other proportions, which could be the cause of any difference. Use --where to keep the "
            "runs that both have."
        )
    if grouping.repeats:
        yield f"Left out: {counted(grouping.repeats, 'run')} that repeated a seed, on another engine or above bit 31."
    if partial := [names[group] for group, row in rows.items() if row.get("partial")]:
        yield f"The difference uses only the seeds shared with the baseline: {listed(partial)}."


def _on_edits(grouping: Grouping, names: Mapping[Group, str]) -> Iterator[str]:
    every = [each for group in grouping.groups for each in group.configurations]
    for name, versions in _changed((each.facts["corpus"], each.corpus) for each in every):
        yield f"The corpus {name} changed between sweeps, which started new groups: {versions}."
    for name, piece in PIECES.items():
        # The file may have moved. But two arms, or two values of an axis, may have files of one name.
        codes = _changed(
            (
                (PurePath(it.values[piece.name_key]).name, it.facts.get("arm"), it.varied.get(piece.name_key)),
                shown(code),
            )
            for it in every
            if (code := it.values.get(piece.code_key))
        )
        for kind, hashes in dict.fromkeys((key[0], hashes) for key, hashes in codes):
            yield f"The code changed between sweeps, for the {name} {kind}. Oldest first: {hashes}."
    if edited := [key for key in grouping.edited if key not in CODE_KEYS]:
        yield f"The sweeps differ in {', '.join(edited)}, so each value has its own groups."
    if superseded := [names[group] for group in grouping.groups if group.superseded]:
        yield f"Tuning gave these groups other settings than they have in the newest sweep: {listed(superseded)}."


def _changed(pairs: Iterable[tuple[Any, str]]) -> list[tuple[Any, str]]:
    """The things that come with more than one version, each with a list of those."""
    versions: dict[Any, dict[str, None]] = {}
    for thing, version in pairs:
        versions.setdefault(thing, {})[version] = None
    return [(thing, listed(its)) for thing, its in versions.items() if len(its) > 1]


def _is_uneven(group: Group) -> bool:
    """Whether some seed of a pooled group lacks a completed run of one of its configurations."""
    pooled = {run.configuration.group_id for run in group.runs}
    return len(group.completed) < len(pooled) * len({run.seed for run in group.completed})
