"""Asking CUDA for algorithms that give the same bits every time. On a CPU, PyTorch's already do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tinygpt.settings.run import Settings
from tinygpt.system.errors import TinyGPTError


@contextmanager
def deterministic_algorithms(settings: Settings) -> Iterator[None]:
    """PyTorch's switches are global, so they are put back afterwards for a program that calls `tinygpt.train`."""
    if settings.device != "cuda" or not settings.training.deterministic:
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first product.
    outer = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    # With a mere warning, attention would keep the backward pass that adds in no fixed order.
    torch.use_deterministic_algorithms(True, warn_only=False)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise TinyGPTError(
            f"{operation} is not deterministic on CUDA. Set training.deterministic=false, which gives up exact resume."
        ) from None
    finally:
        torch.use_deterministic_algorithms(outer[0] > 0, warn_only=outer[0] == 1)
        torch.backends.cudnn.benchmark = outer[1]
