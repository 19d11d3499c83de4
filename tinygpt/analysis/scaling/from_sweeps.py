"""The points of a scaling study, from a sweep's runs."""

import json
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from tinygpt.analysis.grouping.conditions import Conditions, as_list
from tinygpt.analysis.grouping.groups import BLOWN_UP, Group, group_runs
from tinygpt.analysis.grouping.metrics import METRICS
from tinygpt.analysis.grouping.selection import Selection, select
from tinygpt.analysis.scaling.points import Observation, Points, gathered
from tinygpt.analysis.scaling.study import Study, study
from tinygpt.analysis.verdicts.old_runs import with_comparable_bits
from tinygpt.data.warnings import roughly
from tinygpt.store.store import Store
from tinygpt.store.tables.schemas import run_size
from tinygpt.system.errors import InputError

COUNTS = ("all", "non-embedding")
MOST_PASSES = 4
"""Text that is read more often is worth clearly less than new text (Muennighoff et al., 2023)."""


def study_sweeps(
    store: Store,
    sweeps: Sequence[str] | None,
    by: Sequence[str] | None,
    where: Sequence[str] | None,
    metric: str | None,
    count: str,
) -> Study:
    selection = with_comparable_bits(store, select(store, sweeps))
    found = study(*sweep_points(selection, as_list(by), as_list(where), metric, count))
    found.notes += selection.bits_notes if found.metric == "bits_per_byte" else ()
    return found


def sweep_points(
    selection: Selection, by: Sequence[str] = (), where: Conditions = (), metric: str | None = None, count: str = "all"
) -> tuple[list[Points], str]:
    """The points of each scored text and each value of `by`, and the metric that their losses are in."""
    if count not in COUNTS:
        raise InputError(f"--count is {count!r}, but must be one of: {', '.join(COUNTS)}.")
    if metric not in (None, *(losses := [it for it in METRICS if it != "seconds"])):
        raise InputError(f"--metric is {metric!r}, but must be one of: {', '.join(losses)}.")
    grouping = group_runs(selection, [*by, "corpus"], where, metric)
    columns = selection.runs.select("run_id", "settings", "extra", "parameters", "tokens_seen")
    stored = {row["run_id"]: row for row in columns.iter_rows(named=True)}
    return [_of_group(it, stored, count) for it in grouping.groups], grouping.metric


def _of_group(group: Group, stored: dict[str, dict[str, Any]], count: str) -> Points:
    metric, rows, passes = group.metric, dict[str, Observation](), 0.0
    sound = [
        run for run in group.scored(metric) if (run.metrics["growth"] or 0) <= BLOWN_UP and run.metrics[metric] > 0
    ]
    for run in sound:
        if (name := run.configuration.group_id) not in rows:
            size = run_size(row := stored[run.run_id])
            parameters = row["parameters"] if count == "all" else max(1, size.non_embedding_parameters)
            rows[name] = Observation(parameters, row["tokens_seen"], size.flops, {})
            passes = max(passes, json.loads(row["extra"]).get("passes", 0))
        rows[name].losses[run.effective_seed] = run.metrics[metric]
    worst_first = sorted(rows.values(), key=lambda row: -geometric_mean(row.losses.values()))
    best, notes = {row[:2]: row for row in worst_first}, []
    if len(best) < len(rows):
        notes.append(
            "Several configurations have the same size and tokens, and the best of them is fitted. To fit and "
            "compare alternatives, use --by."
        )
    if lost := len(group.runs) - len(sound):
        notes.append(f"{lost:,} of {len(group.runs):,} runs diverged or have no result yet, and are left out.")
    if passes > MOST_PASSES:
        notes.append(f"Some runs read the corpus {passes:.1f} times, which bends the curve. Use more text.")
    if share := max(each.shared_share or 0 for each in group.configurations):
        notes.append(f"Of the scored text, {roughly(share)} also occurs in training, which favours memorizing.")
    return gathered(group.scored_on, group.label if group.values else "", best.values(), notes)
