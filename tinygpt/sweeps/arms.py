"""Finding the `[arms.NAME]` tables of a layer. An arm is a set of settings that change together."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tinygpt.settings.layers import Layer
from tinygpt.system.errors import Problems

_EXAMPLE = "An arm is a table with a name, such as [arms.muon], followed by its settings."


def split_arms(layer: Layer, is_known: Callable[[str], bool], problems: Problems) -> tuple[Layer, dict[str, Layer]]:
    """The layer without its arms, and a layer for each of them, by name. `is_known` tells an arm's possible keys."""
    rest: dict[str, Any] = {}
    arms: dict[str, dict[str, Any]] = {}
    for key, value in layer.values.items():
        top, *parts = key.split(".")
        if top != "arms":
            rest[key] = value
        elif parts and value == {}:
            arms.setdefault(".".join(parts), {})
        elif len(parts) < 2 or is_known(".".join(parts)):
            problems.add(f"{layer.where(key)}{key} names no arm. {_EXAMPLE}")
        else:
            # A name in quotes may have dots, so it ends where a known key begins.
            cut = next((at for at in range(1, len(parts)) if is_known(".".join(parts[at:]))), 1)
            arms.setdefault(".".join(parts[:cut]), {})[".".join(parts[cut:])] = value
    own = {
        name: Layer(values, f"{layer.origin}, arm {name}".removeprefix(", "), layer.folder, _lines(layer.text, name))
        for name, values in arms.items()
    }
    return replace(layer, values=rest, text=_lines(layer.text, None)), own


def _lines(text: str, arm: str | None) -> str:
    """A file's text with all lines blank but those of this arm, or of no arm. Messages take line numbers from it."""
    start = (
        r"\s*\[?\s*arms\s*[.\]]" if arm is None else rf"""\s*\[?\s*(arms\s*\.\s*)?["']?{re.escape(arm)}["']?\s*[.\]=]"""
    )
    kept, is_inside = [], False
    for line in text.split("\n"):
        is_named = bool(re.match(start, line))
        if re.match(r"\s*\[+\s*[A-Za-z\"']", line):
            is_inside = is_named
        kept.append(line if (is_inside or is_named) == (arm is not None) else "")
    return "\n".join(kept)
