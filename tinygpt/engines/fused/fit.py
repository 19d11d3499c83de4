"""The check that loaded tensors fit a run, before they are copied into a kernel's memory."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from tinygpt.system.errors import InputError


def check_fit(given: Mapping[str, NDArray[Any]], wanted: Mapping[str, NDArray[Any]]) -> None:
    if differing := sorted(given.keys() ^ wanted.keys()):
        raise InputError(f"these tensors are missing or are not the fused engine's: {', '.join(differing)}")
    for name, tensor in wanted.items():
        if given[name].shape != tensor.shape:
            raise InputError(f"{name} has shape {list(given[name].shape)}, but this run needs {list(tensor.shape)}")
