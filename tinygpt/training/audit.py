"""The range audit: each activation's least and greatest value over sampled inputs."""

from collections.abc import Iterator

import numpy as np

from tinygpt.data.windows import evenly_spaced, gather, overlapping_windows
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import Engine, Heartbeat, Ranges, Tokens, widest
from tinygpt.settings.run import Settings

SEED = 1729

_TOKENS_AT_ONCE = 2**19


def audit(
    engine: Engine, settings: Settings, vocabulary: int, training: Tokens | None, heartbeat: Heartbeat = lambda: None
) -> Ranges:
    """Measure each activation's range. Without the training split, only the inputs that need no corpus are used."""
    parts = []
    for inputs in _inputs(settings, vocabulary, training):
        heartbeat()
        parts.append(engine.ranges(inputs))
    return widest(*parts)


def _inputs(settings: Settings, vocabulary: int, training: Tokens | None) -> Iterator[Tokens]:
    """Training windows, inputs that repeat one token, and random tokens, in blocks of bounded size."""
    context, windows = settings.context, settings.audit.windows
    rows = max(1, _TOKENS_AT_ONCE // context)
    if training is not None:
        starts = evenly_spaced(overlapping_windows(len(training), context), windows)
        for first in range(0, len(starts), rows):
            yield gather(training, starts[first : first + rows], context)
    repeated = evenly_spaced(vocabulary, windows)
    for first in range(0, len(repeated), rows):
        yield np.repeat(repeated[first : first + rows, None], context, axis=1)
    random = Twister(SEED)
    for first in range(0, windows, rows):
        yield random.randint(vocabulary, min(rows, windows - first) * context).reshape(-1, context)
