"""Keeping credentials out of the URLs that are shown or stored."""

import math
import re
from collections.abc import Mapping
from typing import Any


def redacted(url: str) -> str:
    """A URL without the parts that may hold credentials."""
    scheme, separator, rest = url.partition("://")
    if scheme not in ("http", "https", "s3") or not separator:
        return url
    host, slash, path = (rest if scheme == "s3" else rest.partition("?")[0]).partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def without_secrets(value: Any) -> Any:
    """A JSON value like `value`, with every URL in it redacted, also one inside a longer text."""
    if isinstance(value, Mapping):
        return {str(key): without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r"""(?:https?|s3)://[^"'\n]+""", lambda url: redacted(url[0]), str(value))
