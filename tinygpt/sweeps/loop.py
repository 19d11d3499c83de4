"""The one sweep loop: plan, and then stage, train, gather and compare, round after round.

It knows nothing of Prefect. It yields what happens as events, and a flow shows those as tasks. The command does not
wait for a server: it lets the loop `work` meanwhile, and the flow is first given the events that it has missed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.analysis.verdicts.stored_sweeps import judged_together, select_and_compare
from tinygpt.execution.messages import ClusterNews, RunFinished, RunRequest, RunWarned, SweepEvent
from tinygpt.execution.run_queue import RunQueue, open_queue
from tinygpt.reports.html.renderer import Renderer
from tinygpt.store.inputs import code_hashes, fetch_corpus, put_code, put_corpus, put_input, put_tokens
from tinygpt.store.store import Store
from tinygpt.sweeps.preparing import Draft, prepare, submission_of
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.run_requests import early_trainers
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.state import SweepState, start_sweep
from tinygpt.sweeps.submission import Submission
from tinygpt.system.store_paths import outcomes_key, report_key

RECENT_NIGHTS = 7
"""A night's verdicts pool all nights, but its loss curves and activation ranges come from this many."""


class Step:
    """A piece of a sweep's work, which a flow shows as a task of this name. It is done once, whoever asks first."""

    def __init__(self, name: str, work: Callable[[], Iterable[str] | None]) -> None:
        self.name, self._work = name, work
        self._lines: list[str] | None = None

    def run(self) -> list[str]:
        """Returns what the work has to say, as lines for a log."""
        if self._lines is None:
            self._lines = list(self._work() or ())
        return self._lines


@dataclass(frozen=True)
class RunsQueued:
    requests: Sequence[RunRequest]


Event = Step | RunsQueued | SweepEvent


class Sweep(ExitStack):
    """Use it in a `with` block. However that ends, the trainers are stopped and the tables are written."""

    compares_each_round = True
    own_rule_keys: Sequence[str] = ()
    """A subclass that has its own way to judge sets these two, and extends `_submission` and `_ending`."""
    state: SweepState
    queue: RunQueue
    """These two exist once `planning` has run."""
    selection: Selection
    comparison: Comparison
    """These two are those of the latest round."""

    def __init__(self, request: SweepRequest, progress: Progress | None = None) -> None:
        super().__init__()
        self.request, self.progress = request, progress or Progress()
        self.planning = Step("plan sweep", self._plan)
        self.is_over = False
        self._rounds, self._missed = self._loop(), deque[Event]()
        self._staged: set[str | tuple[str, str | None]] = set()

    def _loop(self) -> Iterator[Event]:
        self.planning.run()
        while True:
            yield from self._staging()
            yield from self._train_missing()
            yield Step("gather tables", self._gather_tables)
            if self.compares_each_round:
                yield Step("compare", self._compare)
            # A strategy may add a round: more trials for tuning, or more seeds where a verdict is still open.
            if not self.state.extend_plan(self.comparison.undecided if self.compares_each_round else set()):
                break
        yield from self._ending()
        self.is_over = True

    def _ending(self) -> Iterator[Event]:
        """What follows the last round."""
        yield from ()

    def _submission(self, draft: Draft) -> Submission:
        return submission_of(draft)

    def flow_parameters(self) -> dict[str, Any]:
        """The request, as its flow run's page shows it."""
        return self.request.flow_parameters()

    def outcome(self) -> dict[str, Any]:
        """What its flow returns: the sweep's id and its counts of runs."""
        return asdict(self.state.summary())

    def rounds(self) -> Iterator[Event]:
        """Everything after planning, from the beginning. While runs train, an event comes four times a second."""
        while self._missed:
            yield self._missed.popleft()
        for event in self._rounds:
            yield event
            if isinstance(event, Step):
                event.run()

    def work(self, until: Callable[[], bool] = lambda: False) -> None:
        """Go on with nobody to show it to, `until` that holds or the sweep is over."""
        while not until() and (event := next(self._rounds, None)):
            if isinstance(event, Step):
                event.run()
            if isinstance(event, Step | RunsQueued | RunWarned | RunFinished | ClusterNews):
                self._missed.append(event)

    @cached_property
    def submission(self) -> Submission:
        """Checks the request, and writes nothing to the store."""
        submission = self.enter_context(prepare(self.request, self._submission, self.own_rule_keys))
        self.enter_context(early_trainers(submission))
        return submission

    def _plan(self) -> Iterator[str]:
        self.state = self.enter_context(start_sweep(self.submission, self.progress))
        self.queue = self.enter_context(open_queue(self.submission.machines, self.submission.pool_spec))
        self.callback(self.progress.end_round)
        summary = self.state.summary()
        yield f"Sweep {summary.sweep_id} has {summary.planned} runs, of which {summary.reused} are stored"
        yield self.state.plan.command
        yield from self.submission.corpora.summaries

    def _staging(self) -> Iterator[Step]:
        """Put what the runs train on into the store. Each text that has something new to upload is a step."""
        store, configurations = self.state.store, self.state.plan.configurations
        texts: dict[str, tuple[str, set[str | None]]] = {}
        for each in configurations:
            texts.setdefault(each.corpus_sha256, (each.corpus, set()))[1].add(each.tokens)
            if validation := each.settings["data"].get("validation_sha256"):
                texts.setdefault(validation, ("validation text", set()))[1].add(None)
        for sha256, (name, forms) in texts.items():
            if new := [tokens for tokens in forms if (sha256, tokens) not in self._staged]:
                self._staged.update((sha256, tokens) for tokens in new)
                yield Step(f"stage {name}", partial(self._stage_text, name, sha256, sorted(filter(None, new))))
        parents, code = {it.parent.sha256 for it in configurations if it.parent}, code_hashes(configurations)
        for sha256 in parents - self._staged:
            put_input(store, "parents", self.submission.corpora.scratch / sha256)
        for sha256 in code - self._staged:
            put_code(store, sha256)
        self._staged |= parents | code

    def _stage_text(self, name: str, sha256: str, tokenized: Sequence[str]) -> Iterator[str]:
        store, scratch = self.state.store, self.submission.corpora.scratch
        put_corpus(store, corpus := fetch_corpus(store, sha256, scratch, name))
        for tokens in tokenized:
            put_tokens(store, tokens, scratch)
        yield f"{corpus.size:,} bytes, at {store.url}/corpora/{sha256}"

    def _train_missing(self) -> Iterator[Event]:
        if requests := self.state.missing_runs():
            tables = self.state.tables
            self.progress.start_round(requests, stored=len(tables.entries) - len(tables.missing()))
            for event in self.train(requests):
                if not isinstance(event, RunsQueued):
                    self.state.handle(event)
                yield event
            self.progress.end_round()

    def train(self, requests: Sequence[RunRequest]) -> Iterator[RunsQueued | SweepEvent]:
        """Train runs, whether the plan has them or not, until each has had its `RunFinished`."""
        self.queue.add(requests, self.submission.pool_spec)
        yield RunsQueued(requests)
        while self.queue:
            yield self.queue.next_event()

    def _gather_tables(self) -> Iterator[str]:
        self.state.write_tables()
        yield f"The tables are in {self.state.store.url}/tables"

    def _compare(self) -> Iterator[str]:
        plan, store = self.state.plan, self.state.store
        self.selection, self.comparison = select_and_compare(store, judged_together(store, plan))
        if plan.night:
            self.selection = replace(self.selection, detailed_sweeps=RECENT_NIGHTS)
        yield count_verdicts(self.comparison)

    @property
    def report_key(self) -> str:
        return report_key(self.state.plan.sweep_id)

    def has_current_report(self) -> bool:
        """Whether the report was written since the outcome of any of the sweep's runs last changed."""
        files = self.state.store.files.list_under([f"sweeps/{self.state.plan.sweep_id}"])
        report, outcomes = files.get(self.report_key), files.get(outcomes_key(self.state.plan.sweep_id))
        return report is not None and outcomes is not None and report.modified >= outcomes.modified


def count_verdicts(comparison: Comparison) -> str:
    counts = comparison.table["verdict"].drop_nulls().value_counts().sort("verdict").rows()
    return f"Verdicts by {comparison.metric}: {', '.join(f'{count} {it}' for it, count in counts) or 'none'}"


def store_report(selection: Selection, comparison: Comparison, renderer: Renderer, store: Store, key: str) -> None:
    from tinygpt.reports.html.page import render_report  # Altair is slow to import.
    from tinygpt.sweeps.sharing.resolved_file import with_sweep_files

    page = render_report(with_sweep_files(store, selection), renderer, comparison)
    store.files.write(key, page.encode(errors="replace"))
