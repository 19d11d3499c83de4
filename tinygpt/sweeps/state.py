"""A sweep while it runs: what is left to train, what has come back, and when its tables are written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tinygpt.analysis.comparison import Comparison
from tinygpt.execution.cluster import check_shared_store
from tinygpt.execution.messages import RunFinished, RunRequest, RunResult, RunsSubmitted, SweepEvent
from tinygpt.execution.pool import stop_pool
from tinygpt.outcomes import RunStatus
from tinygpt.store.leases import lease, wait_for_pruning
from tinygpt.store.records import Plan
from tinygpt.store.sweep_tables import SweepTables
from tinygpt.sweeps.early_failure import stop_if_all_fail
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.scheduling import run_requests, warm_up_trainers
from tinygpt.sweeps.submission import Submission
from tinygpt.sweeps.summary import Summary, summarize
from tinygpt.system.errors import RunsFailed, StoreError
from tinygpt.system.store_paths import plan_key

_WRITE_SECONDS = 60
_SCAN_SECONDS = 5


def preview(submission: Submission) -> SweepTables:
    """What the store already has of a sweep. Writes nothing."""
    tables = SweepTables(submission.store, _resumed_plan(submission), read_only=True)
    tables.scan()
    return tables


def _resumed_plan(submission: Submission) -> Plan:
    """The submitted plan, with what its strategy added in earlier submissions."""
    plan = submission.plan
    for earlier in submission.store.read_intact(
        Plan, [plan_key(plan.sweep_id)] if submission.strategy else []
    ).values():
        plan = plan if earlier.pruned else submission.merged(plan, earlier.configurations)
    return plan


@contextmanager
def start_sweep(submission: Submission, progress: Progress | None = None) -> Iterator["SweepState"]:
    """Record the plan and start the trainers. However the block ends, they are stopped and the tables are written."""
    store = submission.store
    store.check_writable()
    if address := submission.request.dask:
        check_shared_store(address, store)
    with lease(store, submission.plan.sweep_id):
        wait_for_pruning(store)
        state = SweepState(submission, SweepTables(store, _resumed_plan(submission)), progress or Progress())
        store.write_plan(state.plan)
        with state.stopping():
            state.begin()
            yield state


class SweepState:
    def __init__(self, submission: Submission, tables: SweepTables, progress: Progress) -> None:
        self.submission, self.store, self.tables, self.progress = submission, submission.store, tables, progress
        self.results: dict[str, RunResult] = {}
        """What this submission's trainers have answered, by run id."""
        self.comparison: Comparison | None = None
        """The latest."""
        self.staged: set[tuple[str, str | None]] = set()
        """The corpora that are known to be in the store: each one's hash, and the name of its tokenized form."""
        self._unscanned: set[str] = set()
        """Runs that were sent to a trainer, and have not been looked for in the store since."""
        self._scanned_at = self._written_at = time.monotonic()
        self._abandoned = False

    @property
    def plan(self) -> Plan:
        return self.tables.plan

    def begin(self) -> None:
        self.tables.scan()
        if missing := self.tables.missing():
            warm_up_trainers(self.submission, len(missing))
            self.tables.mark(missing, RunStatus.PENDING)
            self.tables.sync_related()
            self.tables.write()

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Stop the trainers after the block. If it raises, also record what finished, and the rest as cancelled."""
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        finally:
            stop_pool(self.submission.pool_spec)

    def _abandon(self) -> None:
        if self._abandoned:
            return
        self._abandoned = True
        stop_pool(self.submission.pool_spec)
        self.store.files.patience = 0  # Do not wait for a store that is down.
        with suppress(StoreError):
            self.tables.scan(self._unscanned)
            pending = [name for name, entry in self.tables.entries.items() if entry.status == RunStatus.PENDING]
            self.tables.mark(pending, RunStatus.CANCELLED)
            self.tables.write()

    def extend_plan(self) -> bool:
        """Add the strategy's next round to the plan, and say whether there is one. There is none after a failure."""
        strategy = self.submission.strategy
        if strategy is None or self.comparison is None or self.summary().failed:
            return False
        if (extension := strategy.next_round(self.plan, self.comparison)) is None:
            return False
        pool_spec = self.submission.pool_spec
        plan = self.submission.extended(self.plan, extension)
        if self.submission.pool_spec != pool_spec:
            stop_pool(pool_spec)
        if len(plan.run_ids()) == len(self.plan.run_ids()):
            return False
        self.store.write_plan(plan)
        self.tables.replan(plan)
        self.tables.scan(self.tables.missing())
        return True

    def _waiting(self) -> set[str]:
        return set(self.tables.missing()) - self.results.keys()

    def missing_runs(self) -> list[RunRequest]:
        """The planned runs that are not stored, and that this submission has not tried."""
        return run_requests(self.submission, self.plan, self._waiting())

    def handle(self, event: SweepEvent) -> None:
        """Take in what the dispatcher reports. Raises where there is no point in going on."""
        self.progress.handle(event)
        match event:
            case RunsSubmitted(requests):
                self._unscanned.update(request.run_id for request in requests)
            case RunFinished(request, result):
                self.results[request.run_id] = result
                if result.status == RunStatus.FAILED:
                    self.tables.mark([request.run_id], RunStatus.FAILED, result.detail)
                    if result.store_failed:
                        self.store.check_working(result.detail)
                    stop_if_all_fail(self.plan, self.results, self._waiting())
        self._keep_tables_current()

    def _keep_tables_current(self) -> None:
        if time.monotonic() - self._scanned_at > _SCAN_SECONDS:
            finished = self._unscanned & self.results.keys()
            self.tables.scan(finished)
            self._unscanned -= finished
            self._scanned_at = time.monotonic()
        if time.monotonic() - self._written_at > _WRITE_SECONDS:
            self.tables.write()
            self._written_at = time.monotonic()

    def write_tables(self) -> None:
        """Bring this sweep's tables up to date, and those of the sweeps that it shares runs with."""
        self.tables.scan(self._unscanned)
        self._unscanned.clear()
        for name in self.tables.missing():
            if name in self.results and self.results[name].status != RunStatus.FAILED:
                self.tables.mark([name], RunStatus.FAILED, "it was trained, but is not in the store")
        self.tables.sync()
        self.tables.sync_related()

    def summary(self) -> Summary:
        statuses = {name: entry.status for name, entry in self.tables.entries.items()}
        # During an outage the latest runs cannot be read back, although their trainers have stored them.
        statuses |= {name: self.results[name].status for name in self._unscanned & self.results.keys()}
        return summarize(self.plan.sweep_id, statuses, {name for name, it in self.results.items() if it.trained})

    def raise_if_runs_failed(self) -> None:
        """The last step of a sweep: by now the failures are recorded and the tables written."""
        errors = [entry.error for entry in self.tables.entries.values() if entry.status == RunStatus.FAILED]
        if errors:
            count = f"{len(errors)} of {len(self.tables.entries)} runs failed"
            raise RunsFailed(f"{count}; submit again to train them. The first: {errors[0]}")
