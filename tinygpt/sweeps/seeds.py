"""Seeds as people write them: 7, "0-15", [1, 2, 3] or "1,2,10-12"."""

import logging
import re
import reprlib
from collections.abc import Iterable, Sequence
from itertools import groupby

from tinygpt.settings.run import LARGEST_SEED
from tinygpt.system.errors import InputError

MOST_RUNS = 100_000

_log = logging.getLogger(__name__)
_RANGE = re.compile(r"\s*([0-9]{1,30})\s*(?:[-–]\s*([0-9]{1,30})\s*)?")


def parse_seeds(written: object) -> list[int]:
    """In the order written, each once. A range is counted before it is expanded."""
    items = written if isinstance(written, list | tuple | range) else [written]
    spans: list[range] = []
    count = 0
    for item in items:
        for span in _spans(item):
            count += span.stop - span.start
            if count > MOST_RUNS:
                raise InputError(f"that is over {MOST_RUNS:,} seeds, the most runs in one sweep. Split it.")
            spans.append(span)
    if not spans:
        raise InputError("no seeds are given. Write them as 7, 0-15 or 1,2,10-12.")
    seeds = list(dict.fromkeys(seed for span in spans for seed in span))
    if len(seeds) < count:
        _log.warning("some seeds are given twice; each makes one run")
    return seeds


def _spans(item: object) -> Iterable[range]:
    if isinstance(item, int) and abs(item) > LARGEST_SEED:
        raise InputError(f"seeds run from 0 to {LARGEST_SEED}")
    for part in str(item).split(","):
        if not part.strip():
            continue
        if not (match := _RANGE.fullmatch(part)):
            raise InputError(f"{reprlib.repr(part.strip())} is no seed or range. Write seeds as 7, 0-15 or 1,2,10-12.")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"the seed range {first}-{last} runs backwards. Write {last}-{first}.")
        if last > LARGEST_SEED:
            raise InputError(f"seeds run from 0 to {LARGEST_SEED}, not to {last}")
        yield range(first, last + 1)


def format_seeds(seeds: Sequence[int]) -> str:
    spans = ([seed for _, seed in run] for _, run in groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def warn_of_equivalent_seeds(seeds: Iterable[int]) -> None:
    """For runs with `training.streams = "single"`, whose one generator reads only the low 32 bits of a seed."""
    first_with: dict[int, int] = {}
    for seed in seeds:
        if (other := first_with.setdefault(seed % 2**32, seed)) != seed:
            _log.warning(
                "seeds %d and %d differ only above bit 31, so with training.streams=single they draw the same weights "
                "and batches",
                other,
                seed,
            )
            return
