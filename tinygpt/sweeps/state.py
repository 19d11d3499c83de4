"""A sweep while it runs: what is left to train, what has come back, and keeping the store's tables current."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest

from tinygpt.execution.cluster import check_shared_store
from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.execution.pool import PoolSpec, pool_for, stop_pool
from tinygpt.settings.identity import run_id
from tinygpt.store.leases import lease, wait_for_pruning
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.sweep_tables import SweepTables
from tinygpt.sweeps.planning import Submission
from tinygpt.system.errors import StoreError, TinyGPTError
from tinygpt.system.store_paths import plan_key

REFRESH_SECONDS = 60
HOPELESS_AFTER = 6
"""A sweep stops if this many runs have failed, one of every configuration among them, and none has succeeded."""

_SURVEY_SECONDS = 5
_MOST_FAILURES_FIRST = 50


@dataclass(frozen=True)
class Summary:
    """`trained`, `reused` and `failed` share out the planned runs. `diverged` counts within the first two."""

    sweep_id: str
    planned: int
    trained: int
    reused: int
    diverged: int
    failed: int


def label(group: Configuration, seed: int | None = None) -> str:
    """Such as `prose context=4 learning_rate=0.003 seed=7`."""
    values = {"context": group.settings["context"], **group.varied, "seed": seed}
    shown = {key: value for key, value in values.items() if key != "corpus" and (key != "seed" or seed is not None)}
    return " ".join([group.corpus, *(f"{key.rpartition('.')[2]}={value}" for key, value in shown.items())])


def _ledger(submission: Submission, *, read_only: bool) -> SweepTables:
    plan, store = submission.plan, submission.store
    for earlier in store.read_intact(Plan, [plan_key(plan.sweep_id)] if plan.rule else []).values():
        # Go on from the seeds that the rule has come to so far.
        plan = plan.with_seeds({it.config_id: it.seeds for it in earlier.configurations if not earlier.pruned})
    return SweepTables(store, plan, read_only=read_only)


def preview(submission: Submission) -> SweepTables:
    """What the store has of a plan. Writes nothing."""
    ledger = _ledger(submission, read_only=True)
    ledger.scan()
    return ledger


def _needs(submission: Submission) -> PoolSpec:
    return PoolSpec(
        token=submission.token,
        workers=submission.workers,
        memory=max(submission.memory.values()),
        cuda=any(group.settings["device"] == "cuda" for group in submission.plan.configurations),
        stall_seconds=submission.stall_seconds,
    )


def _warm_trainers(submission: Submission, runs: int) -> None:
    if not submission.request.dask:
        by_engine = {group.settings["engine"]: json.dumps(group.settings) for group in submission.plan.configurations}
        pool_for(_needs(submission)).warm(runs, [submission.store.url, *by_engine.values()])


@contextmanager
def head_start(submission: Submission) -> Iterator[None]:
    """Let the trainers of a new sweep do their imports while this process does its own. Writes nothing."""
    try:
        if submission.store.read(plan_key(submission.plan.sweep_id)) is None:
            _warm_trainers(submission, len(submission.plan.run_ids()))
        yield
    finally:
        stop_pool(_needs(submission))


@contextmanager
def open_tally(submission: Submission) -> Iterator["SweepState"]:
    """Record the plan and start the trainers. However the block ends, they are stopped and the tables are written."""
    store = submission.store
    store.check_writable()
    if address := submission.request.dask:
        check_shared_store(address, store)
    with lease(store, submission.plan.sweep_id):
        wait_for_pruning(store)
        tally = SweepState(submission, _ledger(submission, read_only=False))
        store.write_plan(tally.plan)
        try:
            tally.begin()
            yield tally
        except BaseException:
            tally.abandon()
            raise
        finally:
            stop_pool(tally.needs)


class SweepState:
    def __init__(self, submission: Submission, ledger: SweepTables) -> None:
        self.submission, self.store, self.ledger = submission, submission.store, ledger
        self.needs = _needs(submission)
        self.receipts: dict[str, RunResult] = {}
        self._unsurveyed: set[str] = set()
        self._failed_groups: Counter[str] = Counter()
        self._surveyed = self._written = time.monotonic()

    @property
    def plan(self) -> Plan:
        return self.ledger.plan

    def begin(self) -> None:
        self.ledger.scan()
        if not (missing := self.ledger.missing()):
            return
        _warm_trainers(self.submission, len(missing))
        self.ledger.mark(missing, "pending")
        self.ledger.sync_related()
        self.ledger.write()

    def abandon(self) -> None:
        """Keep what has finished, count the rest as cancelled, and do not wait for a store that is down."""
        stop_pool(self.needs)
        self.store.files.patience = 0
        with suppress(StoreError):
            self.ledger.scan(self._unsurveyed)
            waiting = [name for name, run in self.ledger.entries.items() if run.status == "pending"]
            self.ledger.mark(waiting, "cancelled")
            self.ledger.write()

    def extend(self, plan: Plan) -> None:
        """Take on more seeds."""
        self.store.write_plan(plan)
        self.ledger.replan(plan)
        self.ledger.scan(self.ledger.missing())

    def orders(self) -> list[RunRequest]:
        """What is still to train. Each configuration gets a seed before any gets its next, so early results compare."""
        waiting = set(self.ledger.missing()) - self.receipts.keys()
        by_group = [
            [self.order(group, seed) for seed in group.seeds if run_id(group.config_id, seed) in waiting]
            for group in self.plan.configurations
        ]
        return [order for row in zip_longest(*by_group) for order in row if order]

    def order(self, group: Configuration, seed: int) -> RunRequest:
        return RunRequest(
            run_id=run_id(group.config_id, seed),
            config_id=group.config_id,
            label=label(group, seed),
            settings=json.dumps(group.settings | {"seed": seed}),
            numerics_version=group.numerics_version,
            corpus=group.corpus,
            corpus_sha256=group.corpus_sha256,
            tokens=group.tokens,
            sweep=self.plan.sweep,
            sweep_id=self.plan.sweep_id,
            store=self.store.url,
            scratch=None if self.submission.request.dask else str(self.submission.scratch),
        )

    def sent(self, orders: Sequence[RunRequest]) -> None:
        self._unsurveyed.update(order.run_id for order in orders)

    def receive(self, order: RunRequest, receipt: RunResult) -> None:
        """Raises where there is no point in going on."""
        self.receipts[order.run_id] = receipt
        if receipt.status != "failed":
            return
        self.ledger.mark([order.run_id], "failed", receipt.detail)
        if receipt.store_failed:
            self.store.check_working(receipt.detail)
        self._failed_groups[order.config_id] += 1
        failures = self._failed_groups.total()
        if failures == len(self.receipts) >= HOPELESS_AFTER:
            waiting = set(self.ledger.missing()) - self.receipts.keys()
            groups = {group.config_id for group in self.plan.configurations if waiting.intersection(group.run_ids())}
            if waiting and (groups <= self._failed_groups.keys() or failures >= _MOST_FAILURES_FIRST):
                raise TinyGPTError(f"the first {failures} runs all failed, so the sweep stopped: {receipt.detail}")

    def keep_current(self) -> None:
        """Call this often. It reads finished runs every few seconds, and refreshes the tables every minute."""
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            finished = self._unsurveyed & self.receipts.keys()
            self.ledger.scan(finished)
            self._unsurveyed -= finished
            self._surveyed = time.monotonic()
        if time.monotonic() - self._written > REFRESH_SECONDS:
            self.ledger.write()
            self._written = time.monotonic()

    def gather(self) -> None:
        """Bring this sweep's tables up to date, and those of the sweeps that it shares runs with."""
        self.ledger.scan(self._unsurveyed)
        self._unsurveyed.clear()
        for name in self.ledger.missing():
            if name in self.receipts and self.receipts[name].status != "failed":
                self.ledger.mark([name], "failed", "it was trained, but is not in the store")
        self.ledger.sync()
        self.ledger.sync_related()

    def summary(self) -> Summary:
        entries = self.ledger.entries
        # In an outage the ledger cannot read the latest runs, which their trainers have stored.
        unread = {name: self.receipts[name].status for name in self._unsurveyed & self.receipts.keys()}
        ends = {name: unread.get(name, run.status) for name, run in entries.items()}
        stored = [name for name, status in ends.items() if status in ("completed", "diverged")]
        trained = sum(name in self.receipts and self.receipts[name].trained for name in stored)
        statuses = Counter(ends.values())
        counts = len(entries), trained, len(stored) - trained, statuses["diverged"], statuses["failed"]
        return Summary(self.plan.sweep_id, *counts)

    def refuse_failures(self) -> None:
        """The last step of a sweep: by now the failures are recorded and the tables written."""
        errors = [run.error for run in self.ledger.entries.values() if run.status == "failed"]
        if errors:
            count = f"{len(errors)} of {len(self.ledger.entries)} runs failed"
            raise TinyGPTError(f"{count}; submit again to train them. The first: {errors[0]}")
