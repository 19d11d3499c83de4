"""Carrying a run's place among its batches from one engine's saved state to another's.

Both draw from an MT19937 generator. The fused engine saves its words and the index of the next one. The torch engine
saves the bytes of `torch.Generator.get_state()`.
"""

import numpy as np

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.engines.fused.twister import WORDS

_FUSED, _TORCH, _SEQUENTIAL = "random/twister", "random/batches", "random/next_window"
_TORCH_GENERATOR = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", WORDS)])
"""How those bytes begin. `left` is one more than the number of words that are yet to be used."""


def batches_of_other_engine(theirs: Arrays, ours: Arrays) -> Arrays:
    """The entries that make `ours` go on with the batches of `theirs`. Empty if `theirs` has no such stream."""
    if _TORCH in theirs and _FUSED in ours and theirs[_TORCH].nbytes >= _TORCH_GENERATOR.itemsize:
        [generator] = np.frombuffer(theirs[_TORCH].tobytes(), _TORCH_GENERATOR, 1)
        carried = {_FUSED: np.append(generator["words"].astype(np.int64), WORDS + 1 - int(generator["left"]))}
    elif _FUSED in theirs and _TORCH in ours and theirs[_FUSED].shape == (WORDS + 1,):
        carried, words, index = {_TORCH: ours[_TORCH].copy()}, theirs[_FUSED][:WORDS], theirs[_FUSED][WORDS:]
        generator = carried[_TORCH][: _TORCH_GENERATOR.itemsize].view(_TORCH_GENERATOR)
        generator["words"], generator["next"], generator["left"] = words, index, WORDS + 1 - index
    else:
        return {}
    if _SEQUENTIAL in theirs and _SEQUENTIAL in ours and theirs[_SEQUENTIAL].shape == ours[_SEQUENTIAL].shape:
        carried[_SEQUENTIAL] = theirs[_SEQUENTIAL]
    return carried
