"""What `--dry-run` says of a sweep."""

import json
from dataclasses import asdict

from tinygpt.reports.text import visible
from tinygpt.sweeps.planning import prepare
from tinygpt.sweeps.request import SweepRequest
from tinygpt.sweeps.run_requests import label
from tinygpt.sweeps.seeds import format_seeds
from tinygpt.sweeps.state import preview
from tinygpt.sweeps.summary import summarize


def show_plan(request: SweepRequest, *, as_json: bool) -> None:
    with prepare(request) as submission:
        tables = preview(submission)
    plan, missing = tables.plan, set(tables.missing())
    summary = summarize(plan.sweep_id, {name: it.status for name, it in tables.entries.items()})
    if as_json:
        print(json.dumps(asdict(summary) | {"failed": 0}))  # A run that failed before is simply one to train.
        return
    for each in (it for it in plan.configurations if it.seeds):
        runs = list(zip(each.seeds, each.run_ids(), strict=True))
        fates = {"train": [s for s, name in runs if name in missing], "reuse": [s for s, n in runs if n not in missing]}
        what = "; ".join(f"{fate} seeds {format_seeds(seeds)}" for fate, seeds in fates.items() if seeds)
        print(visible(f"{label(each)} ({each.settings['engine']}): {what}"))
    print(f"\n{plan.sweep_id}: {summary.planned} planned, {len(missing)} to train, {summary.reused} to reuse.")
    if limit := (plan.rule or {}).get("max_seeds"):
        print(f"Further rounds would add seeds to the groups still undecided, up to {limit} each.")
    print(f"Nothing was written to {submission.store.url}.")
