"""Keeping credentials out of all that is shown or stored. Every URL is redacted here, and nowhere else."""

import math
import re
from collections.abc import Mapping
from typing import Any

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,20}://"


def redacted(url: str) -> str:
    """A URL without its user, password and query. A path is returned as it is."""
    if not (scheme := re.match(_SCHEME, url)):
        return url
    rest = url[scheme.end() :]
    host, slash, path = rest.partition("/")
    rest = host.rpartition("@")[2] + slash + path
    return scheme[0] + (rest if scheme[0] == "s3://" else rest.partition("?")[0])  # On S3, ? is part of a glob.


def without_secrets(value: Any) -> Any:
    """A JSON value like `value`, with every URL in it redacted, also one inside a longer text."""
    if isinstance(value, Mapping):
        return {str(key): without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    # A URL ends at a quote or a space, unless what follows the space goes on to a query.
    return re.sub(_SCHEME + r"""(?:[^"'\n?]{0,2000}?\?[\w.%-]+=)?[^\s"']*""", _redact_match, str(value))


def _redact_match(found: re.Match[str]) -> str:
    first, *others = re.split(rf"(?<=\s)(?={_SCHEME})", found[0])
    return redacted(first) + "".join(map(redacted, others))
