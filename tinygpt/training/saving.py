"""When an unfinished run saves its resume state, so that saving stays under 2% of its time."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tinygpt.settings.run import CheckpointSettings

SPACING = 60
"""After a slow save, a run trains for this many times as long as the save took."""
SLOW_SECONDS = CheckpointSettings.model_fields["save_seconds"].default / SPACING
"""A quicker save is cheap enough at the default interval."""
LARGE_BYTES = 2**24
"""A larger state is packed and written in a thread, while training goes on."""

_ASSUMED_BYTES_PER_SECOND = 1e8

Packer = Callable[[], bytes]


class StateSaver:
    """Saves one state at a time. Closing it waits for a save that is under way."""

    def __init__(self, write: Callable[[bytes], None], seconds: float, size: int) -> None:
        """`seconds` is `checkpoint.save_seconds`, and `size` is about how many bytes a state has."""
        self._write, self._seconds, self._is_large = write, seconds, size > LARGE_BYTES
        self._thread = ThreadPoolExecutor(1, "saving")
        self._under_way: Future[None] | None = None
        # No save has been timed yet, so guess. Whoever shortens the interval gets the first save on time.
        self._schedule(size / _ASSUMED_BYTES_PER_SECOND if seconds >= SLOW_SECONDS * SPACING else 0)

    def _schedule(self, cost: float) -> None:
        self._due_at = time.monotonic() + max(self._seconds, SPACING * cost if cost > SLOW_SECONDS else 0)

    def is_due(self) -> bool:
        """Raises the error of a save that failed in the thread."""
        if self._under_way and not self._under_way.done():
            return False
        self.wait()
        return time.monotonic() >= self._due_at

    def save(self, copy_state: Callable[[], Packer]) -> None:
        """`copy_state` is called at once. What it returns may be called in another thread."""
        self.wait()
        started, pack = time.monotonic(), copy_state()

        def write() -> None:
            self._write(pack())
            self._schedule(time.monotonic() - started)

        if self._is_large:
            self._under_way = self._thread.submit(write)
        else:
            write()

    def wait(self) -> None:
        """Return once the last state is written, or raise the error that prevented that."""
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def close(self) -> None:
        self._thread.shutdown()
