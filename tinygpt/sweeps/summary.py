"""The counts that a sweep ends with: what the flow returns, and what `--json` prints."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tinygpt.outcomes import STORED, RunStatus


@dataclass(frozen=True)
class Summary:
    """Each finished run is `trained`, `reused` or `failed`. `diverged` counts within the first two."""

    sweep_id: str
    planned: int
    trained: int
    reused: int
    diverged: int
    failed: int


def summarize(sweep_id: str, statuses: Mapping[str, RunStatus], trained: Collection[str] = ()) -> Summary:
    """From each planned run's status, and the ids of those that this submission trained."""
    stored = [name for name, status in statuses.items() if status in STORED]
    counts, new = Counter(statuses.values()), sum(name in trained for name in stored)
    return Summary(
        sweep_id, len(statuses), new, len(stored) - new, counts[RunStatus.DIVERGED], counts[RunStatus.FAILED]
    )
