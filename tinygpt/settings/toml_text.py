"""Writing settings as TOML."""

import json
import re
from collections.abc import Mapping
from typing import Any


def as_toml(value: Any) -> str:
    """A value on one line. TOML has no null, so None is the word that settings take for it."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{toml_key(key)} = {as_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps("none" if value is None else value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def toml_key(key: str) -> str:
    """A dotted key, in quotes if it needs them."""
    return key if re.fullmatch(r"[\w-]+(\.[\w-]+)*", key, re.ASCII) else as_toml(key)
