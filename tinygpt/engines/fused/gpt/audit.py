"""The range audit. The forward pass shows it each activation, in the order of `activation_names` in memory.py."""

import math

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import Matrix, vector_at
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, at_most, or_nan, where_less


@compiled
def widen(model: Reference, worker: Reference, x: Matrix, first: int, end: int, factor: float) -> None:
    """Widen the current activation's range by `factor` times columns `first` to `end` of x. A NaN stays in `highs`."""
    lows, highs = vector_at(worker.lows, worker.probe, 0), vector_at(worker.highs, worker.probe, 0)
    for t in range(first & -LANES, end, LANES):
        low, high = lows, highs
        for i in range(x.rows):
            value = vector_at(x, i, t) * factor
            low, high = at_most(low, value), or_nan(at_least(high, value), value)
        # Only the lanes within the columns count.
        column = vector_at(model.columns, 0, t)
        column = where_less(column, float(first), math.inf, column)
        lows, highs = where_less(column, float(end), low, lows), where_less(column, float(end), high, highs)
    worker.lows[worker.probe, 0], worker.highs[worker.probe, 0] = lows, highs


@compiled
def probe(model: Reference, worker: Reference, x: Matrix) -> None:
    """Show the next activation to the audit, if this call is one."""
    if worker.auditing:
        widen(model, worker, x, 0, worker.used, 1.0)
        worker.probe += 1
