"""Telling a sweep's points apart: leaving out those that repeat another, and keeping the labels that differ."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygpt.settings.resolve import is_setting, value_of
from tinygpt.sweeps.configurations import label_of
from tinygpt.sweeps.ignored_settings import effect_of
from tinygpt.sweeps.points import Point
from tinygpt.system.urls import redacted_values

_FIRST_KEYS = ("corpus", "arm", "recipe", "context")

_log = logging.getLogger(__name__)


def distinct_points(points: Sequence[Point], *, warn: bool) -> list[Point]:
    """Points that come to the same runs count once. In `varied`, each keeps the keys that have more than one value."""
    first: dict[str, Point] = {}
    repeats, same_arms = 0, dict[tuple[str, str], Point]()
    for point in points:
        same = first.setdefault(
            repr([point.corpus, effect_of(point.settings), point.space, point.start and point.start.first]), point
        )
        if same.varied["arm"] != point.varied["arm"]:
            same_arms.setdefault((same.varied["arm"], point.varied["arm"]), point)
        elif same is not point:
            repeats += 1
    for (kept, _), point in same_arms.items() if warn else ():
        _log.warning(
            "%s would train the same runs as arm %s, so it is left out", label_of(point.corpus, point.varied), kept
        )
    if repeats and warn:
        _log.warning("the grid repeats its own settings at %d of its points, which make no runs", repeats)

    distinct = list(first.values())
    rows = [
        inherited | {key: value for key, value in point.varied.items() if value is not None or key not in inherited}
        for inherited, point in zip(_inherited(distinct), distinct, strict=True)
    ]
    keys = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: [key != it for it in _FIRST_KEYS])
    for point, row in zip(distinct, rows, strict=True):
        if "context" in keys and "context" not in point.space:  # Every run has one, whichever arm varies it.
            row["context"] = point.settings.context
    # An arm keeps its name even if it is the only one, so that arms that are added later join it.
    keys = [key for key in keys if len({repr(row.get(key)) for row in rows}) > 1 or (key == "arm" and rows[0][key])]
    return [
        replace(point, varied=redacted_values({key: row.get(key) for key in keys}))
        for point, row in zip(distinct, rows, strict=True)
    ]


def _inherited(points: Sequence[Point]) -> list[dict[str, Any]]:
    """The labels that each point has from the sweep that it continues. A key that it overrides becomes `parent.KEY`."""
    rows = [{"corpus": it.start.corpus[0], **it.start.varied} if it.start and it.start.corpus else {} for it in points]

    def is_overridden(key: str, point: Point, value: Any) -> bool:
        if key == "corpus":
            return bool(point.corpus != value)
        if key in point.space or point.varied.get(key) is not None:
            return True
        return is_setting(key) and value is not None and repr(value_of(point.settings, key)) != repr(value)

    pairs = zip(points, rows, strict=True)
    overridden = {key for point, row in pairs for key, value in row.items() if is_overridden(key, point, value)}
    return [{f"parent.{key}" if key in overridden else key: value for key, value in row.items()} for row in rows]
