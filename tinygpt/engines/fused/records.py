"""NumPy record types that describe the memory which Python and a kernel share.

Python reads a field as `memory["weights"]["query"]`, and a kernel as `memory.weights.query`: see references.py.
"""

from typing import Any

import numpy as np

ALIGNMENT = 64
"""The bytes in a cache line, and in one vector."""

Shape = tuple[int, ...]


def record(**fields: Any) -> np.dtype[np.void]:
    """A record of the fields in order. A bare shape stands for that many float64."""
    kinds = {name: (np.float64, kind) if isinstance(kind, tuple) else kind for name, kind in fields.items()}
    return np.dtype(list(kinds.items()))


def array(kind: Any, *shape: int) -> np.dtype[np.void]:
    return np.dtype((kind, shape))


def pointer(kind: Any) -> np.dtype[np.uint64]:
    """The address of an array whose length is known only at run time. A kernel indexes it like the array itself."""
    return np.dtype(np.uint64, metadata={"points_to": np.dtype(kind)})
