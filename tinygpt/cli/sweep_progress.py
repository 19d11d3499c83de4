"""A sweep's progress on stderr: a live bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Sequence
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.sweeps.progress import Progress


def meter() -> Progress:
    return _Bar() if sys.stderr.isatty() else _Lines()


class _Lines(Progress):
    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def time_left(self) -> str:
        return "" if (seconds := self.seconds_left) is None else f"{timedelta(seconds=round(seconds))} left"

    def expect(self, orders: Sequence[RunRequest], stored: int) -> None:
        super().expect(orders, stored)
        runs = "1 run" if len(orders) == 1 else f"{len(orders)} runs"
        self.say(f"Training {runs}" + (f"; {stored} already stored" if stored else ""))

    def finish(self, order: RunRequest, receipt: RunResult) -> None:
        super().finish(order, receipt)
        self.report(order, receipt)

    def report(self, order: RunRequest, receipt: RunResult) -> None:
        detail = f"failed: {receipt.detail}" if receipt.status == "failed" else receipt.detail
        left = f" ({self.time_left()})" if self.done < self.total else ""
        self.say(f"[{self.done}/{self.total}] {order.label}: {detail}{left}")

    def note(self, order: RunRequest, text: str) -> None:
        self.say(f"{order.label}: {text}")


class _Bar(_Lines):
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

    def report(self, order: RunRequest, receipt: RunResult) -> None:
        if receipt.status != "completed":
            super().report(order, receipt)

    def show(self) -> None:
        description = f"{self.done}/{self.total} runs  {self.time_left()}"
        self._bar.update(self._task, completed=self.share, description=description)
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()
