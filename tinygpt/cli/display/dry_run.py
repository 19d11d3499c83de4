"""What `--dry-run` says of a sweep."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from tinygpt.reports.text.formatting import visible
from tinygpt.settings.identity import is_tuning_seed
from tinygpt.store.records import Plan
from tinygpt.sweeps.planning.points import Point, group_of
from tinygpt.sweeps.planning.rungs import trials_per_rung
from tinygpt.sweeps.preparing import prepare
from tinygpt.sweeps.progress import summarize
from tinygpt.sweeps.run_requests import label
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.spec.seeds import format_seeds
from tinygpt.sweeps.state import preview
from tinygpt.sweeps.submission import forecast
from tinygpt.system.limits import usable_cores


def show_plan(request: SweepRequest, *, as_json: bool) -> None:
    with prepare(replace(request, is_dry_run=True)) as submission:
        tables = preview(submission)
        plan, missing = tables.plan, set(tables.missing())
        ahead = forecast(submission, plan, missing)
    summary = summarize(plan.sweep_id, {name: it.status for name, it in tables.entries.items()})
    planned, to_train = summary.planned + ahead.later_runs, len(missing) + ahead.later_runs
    if as_json:  # A run that failed before is simply one to train.
        print(json.dumps(asdict(summary) | {"planned": planned, "failed": 0}))
        return
    for line in [*_search_lines(plan, submission.points), *_group_lines(plan, missing)]:
        print(visible(line))
    most = "up to " if ahead.later_runs else ""
    print(f"\n{plan.sweep_id}: {most}{planned} planned, {most}{to_train} to train, {summary.reused} to reuse.")
    if to_train and submission.machines.is_remote:
        print(f"Estimated time: roughly {_duration(ahead.core_seconds)} on one core, to be shared among the workers.")
    elif to_train:
        workers = min(to_train, submission.pool_spec.workers or usable_cores())
        on_gpu = " That is for a CPU; a GPU is unmeasured." if submission.pool_spec.cuda else ""
        print(f"Estimated time: roughly {_duration(ahead.core_seconds / workers)}, {workers} at a time.{on_gpu}")
    if limit := (plan.rule or {}).get("max_seeds"):
        print(f"Further rounds would add seeds to the groups still undecided, up to {limit} each.")
    print(f"Nothing was written to {submission.store.url}.")


def _search_lines(plan: Plan, points: Sequence[Point]) -> list[str]:
    lines, seeds = [], {group_of(point): format_seeds(point.seeds) for point in points}
    for search in plan.searches:
        rungs = zip(trials_per_rung(search.budget, search.rungs), search.rungs, strict=True)
        steps = ", then the best ".join(f"{count} at {share:.0%} of the length" for count, share in rungs)
        how = f"in {search.budget} trials" + (f": {steps}" if len(search.rungs) > 1 else "")
        verb = "tune" if search.chosen is None else "has tuned"
        lines.append(
            f"{search.group}: {verb} {', '.join(search.space)} {how}; judge on seeds {seeds[group_of(search)]}"
        )
    return lines


def _group_lines(plan: Plan, missing: set[str]) -> list[str]:
    fates: dict[str, dict[str, list[int]]] = {}
    for each in plan.configurations:
        for seed, name in zip(each.seeds, each.run_ids(), strict=True):
            if not is_tuning_seed(seed):
                its = fates.setdefault(f"{label(each)} ({each.settings['engine']})", {"train": [], "reuse": []})
                its["train" if name in missing else "reuse"].append(seed)
    return [
        f"{group}: " + "; ".join(f"{fate} seeds {format_seeds(seeds)}" for fate, seeds in its.items() if seeds)
        for group, its in fates.items()
    ]


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
