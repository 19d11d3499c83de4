"""Train many small language models, keep every run, and learn which differences are real.

The public API is `train`, `load`, `results` and `flows`. Each is imported on first use.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tinygpt.analysis.results import results
    from tinygpt.inference.loading import load
    from tinygpt.training.api import train

__all__ = ["load", "results", "train"]

_HOMES = {"load": "inference.loading", "results": "analysis.results", "train": "training.api"}

# In a checkout, flows/, tasks/ and deployments/ lie beside this folder instead of inside it.
_here = Path(__file__).parent
if not (_here / "flows").is_dir():
    __path__.append(str(_here.parent))


def __getattr__(name: str) -> object:
    if name == "flows":
        return import_module("tinygpt.flows")
    if name in _HOMES:
        return getattr(import_module(f"tinygpt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tinygpt' has no attribute {name!r}")
