"""What each of PyTorch's operations computes, by its name in ATen.

A rule takes the operation's arguments, with symbols for its tensors. Its result is given the shape of the real one, so
no rule deals with `keepdim`. An operation without a rule is split into others, by `compositions.py` or by PyTorch.
"""

from tinygpt.engines.fused.tracing.rules import elementwise, indexing, losses, networks, reductions

RULES = elementwise.RULES | reductions.RULES | indexing.RULES | networks.RULES | losses.RULES

LINEAR_RULES = reductions.LINEAR_RULES | indexing.LINEAR_RULES
"""Each is linear in the arguments at the given places. So it applies to each part of a large or complex number."""
