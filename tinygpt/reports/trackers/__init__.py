"""Copying a sweep's runs to other experiment trackers. Each needs an extra of the same name."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

from tinygpt.system.errors import InputError

if TYPE_CHECKING:
    from tinygpt.reports.trackers.tracked_runs import TrackedRun

Tracker = Callable[[str, Sequence["TrackedRun"], str], int]
"""Given a sweep's name, its runs and a location, adds the runs that are not there yet and returns how many."""

TRACKERS = ("mlflow", "tensorboard")


def tracker(name: str) -> Tracker:
    if name not in TRACKERS:
        raise InputError(f"--to is {name!r}, but must be {' or '.join(TRACKERS)}.")
    if find_spec(name) is None:
        raise InputError(f"{name} is not installed. Install it with: pip install 'tinygpt[{name}]'")
    return cast(Tracker, import_module(f"{__name__}.to_{name}").add_runs)
