"""Train many small language models, keep every run, and learn which differences are real.

The public API is `train`, `load`, `results` and `flows`. Each is imported on first use, so that commands start quickly.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tinygpt import flows
    from tinygpt.api.load import load
    from tinygpt.api.results import results
    from tinygpt.api.train import train

try:
    import fcntl  # noqa: F401
except ImportError:  # Windows lacks it, and the process groups and signals that tinygpt also needs.
    _is_command = Path(sys.argv[0]).stem in ("tinygpt", "-m")
    _advice = "tinygpt needs Linux or macOS. On Windows, run `wsl --install` and install tinygpt inside WSL."
    raise (SystemExit if _is_command else ImportError)(_advice) from None

__all__ = ["flows", "load", "results", "train"]


def __getattr__(name: str) -> object:
    if name == "flows":
        return import_module("tinygpt.flows")
    if name in __all__:
        return getattr(import_module(f"tinygpt.api.{name}"), name)
    raise AttributeError(f"module 'tinygpt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


class _CheckoutFinder:
    """Finds the three packages that lie beside this folder in a checkout. An installed wheel has them inside it."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name in ("tinygpt.flows", "tinygpt.tasks", "tinygpt.deployments"):
            return PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
        return None


sys.meta_path.append(_CheckoutFinder)
