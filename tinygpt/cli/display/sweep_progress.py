"""What `tinygpt sweep` shows: progress on stderr, as a live bar or as plain lines in a log, and results on stdout."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.execution.messages import ClusterNews, RunFinished, RunRequest, RunResult, RunWarned, SweepEvent
from tinygpt.outcomes import RunStatus
from tinygpt.reports.text.comparison import as_terminal
from tinygpt.reports.text.formatting import visible
from tinygpt.sweeps.progress import Progress, Summary


def terminal_progress() -> "ProgressLines":
    return ProgressBar() if sys.stderr.isatty() else ProgressLines()


def print_results(comparison: Comparison, summary: Summary, *, as_json: bool) -> None:
    counts = ", ".join(f"{count} {what}" for what, count in asdict(summary).items() if what != "sweep_id")
    for_people = f"{as_terminal(comparison)}\n\n{summary.sweep_id}: {counts}"
    print(json.dumps(asdict(summary)) if as_json else for_people, flush=True)


class ProgressLines(Progress):
    def say(self, line: str) -> None:
        print(visible(line), file=sys.stderr, flush=True)

    def time_left(self) -> str:
        return "" if (seconds := self.seconds_left) is None else f"{timedelta(seconds=round(seconds))} left"

    def start_round(self, requests: Sequence[RunRequest], stored: int) -> None:
        super().start_round(requests, stored)
        runs = "1 run" if len(requests) == 1 else f"{len(requests)} runs"
        self.say(f"Training {runs}" + (f"; {stored - self.done} already stored" if stored > self.done else ""))

    def handle(self, event: SweepEvent) -> None:
        super().handle(event)
        match event:
            case RunFinished(request, result):
                self.report(request, result)
            case RunWarned(request, text) if "\n" not in text:  # A traceback goes only to the flow run's log.
                self.say(f"{request.label}: {text}")
            case ClusterNews(text):
                self.say(text)

    def report(self, request: RunRequest, result: RunResult) -> None:
        detail = f"failed: {result.detail}" if result.status == RunStatus.FAILED else result.detail
        left = f" ({text})" if self.done < self.total and (text := self.time_left()) else ""
        self.say(f"[{self.done}/{self.total}] {request.label}: {detail}{left}")


class ProgressBar(ProgressLines):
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
        self._bar.console.print(visible(line), markup=False, highlight=False, emoji=False)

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
