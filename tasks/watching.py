"""What a night checks besides training: that old bits still come out, and what has changed since earlier nights."""

from dataclasses import replace

import polars as pl
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from tinygpt.analysis.comparison import compare
from tinygpt.analysis.selection import find_plans, select_plans
from tinygpt.execution.messages import RunResult
from tinygpt.store.records import Plan
from tinygpt.sweeps.state import SweepState
from tinygpt.system.errors import TinyGPTError
from tinygpt.tasks import events
from tinygpt.tasks.dispatch import Dispatcher
from tinygpt.tasks.gathering import Findings


def earlier_nights(tally: SweepState) -> list[Plan]:
    """The other sweeps of this name, in the order of their nights."""
    plans = [plan for plan in find_plans(tally.store, [tally.plan.sweep]) if plan.sweep_id != tally.plan.sweep_id]
    return sorted(plans, key=lambda plan: plan.night or plan.submitted_at.date())


def replay_one(tally: SweepState, crew: Dispatcher) -> RunResult | None:
    """Train a stored run again. Each night takes another, from the latest night that has one, or else tonight's."""
    for plan in [*reversed(earlier_nights(tally)), tally.plan]:
        members = select_plans(tally.store, [plan]).members.filter(status="completed")
        if members.height:
            member = members.row((tally.plan.night or plan.submitted_at).toordinal() % members.height, named=True)
            group = next(group for group in plan.configurations if group.config_id == member["config_id"])
            order = replace(tally.order(group, member["seed"]), replay=True)
            [receipt] = [news[1] for news in crew.work([order]) if isinstance(news, tuple)]
            if receipt.status == "drifted":
                events.drift(order, receipt)
            elif receipt.status == "failed":
                events.run_failed(order, receipt)
            return receipt
    return None


def describe_replay(receipt: RunResult | None) -> str:
    if receipt is None:
        return "No run is stored yet, so none was trained again."
    outcome = {"same": "passed", "drifted": "found drift", "skipped": "was skipped"}.get(receipt.status, "failed")
    return f"The check of run {receipt.run_id} {outcome}: {receipt.detail}."


def refuse_drift(receipt: RunResult | None) -> None:
    if receipt and receipt.status in ("drifted", "failed"):
        raise TinyGPTError(describe_replay(receipt))


@task(task_run_name="announce changes", cache_policy=NO_CACHE, persist_result=False)
def announce_changes(tally: SweepState, pooled: Findings) -> None:
    """Emit an event for each corpus and each pooled verdict that tonight has changed."""
    plan, earlier, logger = tally.plan, earlier_nights(tally), get_run_logger()
    if not earlier:
        return
    known = {group.corpus: group.corpus_sha256 for night in earlier for group in night.configurations}
    for corpus, after in {group.corpus: group.corpus_sha256 for group in plan.configurations}.items():
        if known.get(corpus, after) != after:
            logger.warning("Corpus %s has changed, so its runs start new groups", corpus)
            events.corpus_changed(plan, corpus, known[corpus], after)

    verdicts = dict(compare(select_plans(tally.store, earlier)).table.select("config_id", "verdict").iter_rows())
    tonight = [group.config_id for group in plan.configurations]
    for row in pooled.comparison.table.filter(pl.col("config_id").is_in(tonight)).iter_rows(named=True):
        # A group without a verdict yet counts as undecided.
        before, after = verdicts.get(row["config_id"]) or "undecided", row["verdict"] or "undecided"
        if before != after:
            logger.warning("%s on %s was %s and is now %s", row["group"], row["corpus"], before, after)
            events.verdict_changed(plan, row["corpus"], row["group"], before, after)
