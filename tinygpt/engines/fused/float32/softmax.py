"""The softmax of each token's logits, as the cross-entropy needs it."""

import numpy as np

from tinygpt.engines.fused.float32.elementary import LOG2_E, exp2
from tinygpt.engines.fused.float32.matrices import STRIP, STRIP_TOKENS, Matrix, strip_at
from tinygpt.engines.fused.primitives import compiled
from tinygpt.engines.fused.vectors import at_least, at_most, filled

TERMS_PER_SUM = 256  # a large vocabulary is summed in parts, or float32 would lose its many small terms
# How far a logit may lie above the softmax's shift. A power that is cut off there is more than `_LARGEST_TOTAL`.
_HEADROOM, _LARGEST_TOTAL = 21.0, 2.0**30


@compiled
def exponentiate(powers: Matrix, logits: Matrix, shifts: Matrix, totals: Matrix) -> bool:
    """Fill `powers`, which may be the logits, with exp(logit − shift), and sum them.

    Say whether all logits were within the headroom.
    """
    for t in range(0, logits.columns, STRIP_TOKENS):
        shift, total = strip_at(shifts, 0, t), filled(STRIP, np.float32(0))
        for first in range(0, logits.rows, TERMS_PER_SUM):
            part = filled(STRIP, np.float32(0))
            for i in range(first, min(first + TERMS_PER_SUM, logits.rows)):
                power = exp2(at_most(strip_at(logits, i, t) - shift, _HEADROOM), LOG2_E)
                powers[i, t] = power
                part += power
            total += part
        totals[0, t] = total
    fits = True
    for t in range(logits.columns):
        fits &= totals[0, t] < _LARGEST_TOTAL
    return fits


@compiled
def take_largest(shifts: Matrix, logits: Matrix) -> None:
    """Raise each token's shift to its largest logit."""
    for t in range(0, logits.columns, STRIP_TOKENS):
        largest = strip_at(shifts, 0, t)
        for i in range(logits.rows):
            largest = at_least(largest, strip_at(logits, i, t))
        shifts[0, t] = largest
