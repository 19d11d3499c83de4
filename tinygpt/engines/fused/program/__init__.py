"""The float32 kernel that runs any traced model, as a *program*: a list of instructions over rows of numbers.

`graph.py` holds a model's instructions, `gradients.py` derives those of the backward pass, `schedule.py` orders them,
and `memory.py` gives them addresses. `kernel.py` then interprets them.
"""

NUMERICS_VERSION = 2
"""Part of a run's id. Raise it with any change to this kernel or to the tracer that moves a bit of any result.

It starts at the torch engine's version for users' code, so that seeds from both engines make one group.
"""
