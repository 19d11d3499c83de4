"""Training runs, on this machine's trainers or on a Dask cluster, with a task in the UI for each."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tinygpt.execution.messages import RunRequest, SweepEvent
from tinygpt.execution.run_queue import RunQueue, open_queue
from tinygpt.prefect_server.pauses import raise_if_paused
from tinygpt.sweeps.head_start import HeadStart, queue_missing
from tinygpt.sweeps.state import SweepState
from tinygpt.sweeps.submission import Submission
from tinygpt.tasks.training import RunTasks, open_run_tasks


class Dispatcher:
    """A queue of runs, and the tasks that show them."""

    def __init__(self, submission: Submission, queue: RunQueue, tasks: RunTasks) -> None:
        self.submission, self.queue, self.tasks = submission, queue, tasks

    def train(self, requests: Sequence[RunRequest]) -> Iterator[SweepEvent]:
        """Train runs that are no part of the plan."""
        self.queue.add(requests, self.submission.pool_spec)
        self.tasks.expect(requests)
        return self.events()

    def events(self) -> Iterator[SweepEvent]:
        """An event comes at least four times a second, until each queued run has had its `RunFinished`."""
        while self.queue:
            raise_if_paused()
            self.tasks.show(event := self.queue.next_event())
            yield event


@contextmanager
def open_dispatcher(submission: Submission, started: HeadStart | None = None) -> Iterator[Dispatcher]:
    """When the block ends, by cancellation too, the trainers are stopped and then the tasks."""
    queued = closing(started.queue) if started else open_queue(submission.request.dask, submission.pool_spec)
    with open_run_tasks() as tasks, queued as queue:
        if started:
            requests, events = started.hand_over()
            tasks.expect(requests)
            for event in events:
                tasks.show(event)
        yield Dispatcher(submission, queue, tasks)


def train_missing(state: SweepState, dispatcher: Dispatcher) -> None:
    """Train every planned run that the store lacks."""
    if not dispatcher.queue:  # Otherwise the command has begun this round.
        dispatcher.tasks.expect(queue_missing(state, dispatcher.queue))
    try:
        for event in dispatcher.events():
            state.handle(event)
    finally:
        state.progress.end_round()
