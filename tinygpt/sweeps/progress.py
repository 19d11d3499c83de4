"""How far a sweep has come, and how long the rest will take."""

import time
from collections import Counter
from collections.abc import Sequence

from tinygpt.execution.messages import RunRequest, RunResult, effort


class Progress:
    """Keeps count. A display builds on it by overriding `show`."""

    def __init__(self) -> None:
        self.total = self.done = 0
        self._weights: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._finished_weight = 0.0
        self._partly: dict[str, float] = {}
        self._started: float | None = None

    def expect(self, orders: Sequence[RunRequest], stored: int) -> None:
        """`stored` runs of the plan need no training."""
        self.total += len(orders)
        self._started = self._started or time.monotonic()
        for order in orders:
            self._counts[order.config_id] += 1
            if order.config_id not in self._weights:
                self._weights[order.config_id] = effort(order)

    def advance(self, order: RunRequest, share: float) -> None:
        """Called from any thread, where the trainers are on this machine."""
        self._partly[order.run_id] = share * self._weights.get(order.config_id, 0)

    def finish(self, order: RunRequest, receipt: RunResult) -> None:
        self.done += 1
        self._partly.pop(order.run_id, None)
        self._finished_weight += self._weights[order.config_id]

    def note(self, order: RunRequest, text: str) -> None:
        """Something that the user should hear of, such as a retry."""

    def show(self) -> None:
        """Called a few times a second while runs train."""

    def close(self) -> None:
        """Called when training pauses or ends."""

    @property
    def share(self) -> float:
        whole = sum(count * self._weights[name] for name, count in self._counts.items())
        return min(1.0, (self._finished_weight + sum(list(self._partly.values()))) / whole) if whole else 1.0

    @property
    def seconds_left(self) -> float | None:
        share = self.share
        return (time.monotonic() - self._started) * (1 - share) / share if self._started and share else None
