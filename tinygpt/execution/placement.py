"""How many trainers a machine runs at once, and on which GPU each does."""

import os
from collections.abc import Mapping
from itertools import zip_longest

TRAINERS_PER_GPU = 8
"""One small model cannot fill a GPU, so several trainers share each one."""
CUDA_OVERHEAD = 2**29
"""Roughly what a process's CUDA context takes of a GPU's memory."""


def place(workers: int, needed: int, memory: int, gpus: Mapping[str, int] | None = None) -> list[str | None]:
    """One entry per trainer: its GPU, or None.

    Each needs `needed` bytes, of the machine's free `memory` or, given `gpus`, of its GPU's. Trainers go round the
    GPUs, so that a few runs spread over all of them.
    """
    if not gpus:
        return [None] * max(1, min(workers, memory // max(needed, 1)))
    room = [[gpu] * min(TRAINERS_PER_GPU, free // (needed + CUDA_OVERHEAD)) for gpu, free in gpus.items()]
    slots: list[str | None] = [gpu for row in zip_longest(*room) for gpu in row if gpu is not None]
    return slots[: max(1, min(workers, memory // 2**31))] or [max(gpus, key=gpus.__getitem__)]


def visible_gpus() -> dict[str, int]:
    """The free bytes of each, by the name that CUDA_VISIBLE_DEVICES would give it."""
    import torch

    count = torch.cuda.device_count()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in chosen.split(",")] if chosen else [str(index) for index in range(count)]
    return {names[index]: torch.cuda.mem_get_info(index)[0] for index in range(count)}
