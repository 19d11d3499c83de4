"""A sweep's progress on stderr: a live bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Sequence
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from tinygpt.execution.messages import RunFinished, RunRequest, RunResult, RunWarned, SweepEvent
from tinygpt.outcomes import RunStatus
from tinygpt.sweeps.progress import Progress


def terminal_progress() -> Progress:
    return _Bar() if sys.stderr.isatty() else _Lines()


class _Lines(Progress):
    """Prints a line for each finished run."""

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def time_left(self) -> str:
        return "" if (seconds := self.seconds_left) is None else f"{timedelta(seconds=round(seconds))} left"

    def start_round(self, requests: Sequence[RunRequest], stored: int) -> None:
        super().start_round(requests, stored)
        runs = "1 run" if len(requests) == 1 else f"{len(requests)} runs"
        self.say(f"Training {runs}" + (f"; {stored} already stored" if stored else ""))

    def handle(self, event: SweepEvent) -> None:
        super().handle(event)
        match event:
            case RunFinished(request, result):
                self.report(request, result)
            case RunWarned(request, text) if "\n" not in text:  # A traceback goes only to the flow run's log.
                self.say(f"{request.label}: {text}")

    def report(self, request: RunRequest, result: RunResult) -> None:
        detail = f"failed: {result.detail}" if result.status == RunStatus.FAILED else result.detail
        left = f" ({self.time_left()})" if self.done < self.total else ""
        self.say(f"[{self.done}/{self.total}] {request.label}: {detail}{left}")


class _Bar(_Lines):
    """Shows a live bar, and prints a line only for warnings and for runs that did not complete."""

    def __init__(self) -> None:
        super().__init__()
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=1)

    def say(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)

    def report(self, request: RunRequest, result: RunResult) -> None:
        if result.status != RunStatus.COMPLETED:
            super().report(request, result)

    def handle(self, event: SweepEvent) -> None:
        super().handle(event)
        description = f"{self.done}/{self.total} runs  {self.time_left()}"
        self._bar.update(self._task, completed=self.share, description=description)
        self._bar.start()

    def end_round(self) -> None:
        self._bar.stop()
