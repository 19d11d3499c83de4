"""Keeping credentials out of all that is shown or stored. Every URL is redacted here, and nowhere else."""

import math
import re
from collections.abc import Mapping
from typing import Any

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,20}://"


# Within a text, a URL ends at a closing quote or a space, unless what follows goes on to a query, or to more of it.
_UP_TO_QUERY = r"""[^"'\n?]{0,2000}?\?[\w.%-]+="""
_UP_TO_LAST_KEY = r"""(?:(?!://)[^"'\n]){0,2000}&[\w.%-]+="""
_LAST_WORD = r"""(?:[^\s"']|'(?=[^\s,.:?)\]}]))*"""
_IN_QUOTES = rf'(?<="){_SCHEME}[^"\n]{{0,8000}}(?=")'
_IN_TEXT = re.compile(f"{_IN_QUOTES}|{_SCHEME}(?:{_UP_TO_QUERY}(?:{_UP_TO_LAST_KEY})?)?{_LAST_WORD}")
_WHOLE = re.compile(rf"((?:[\w.-]+=)?)({_SCHEME}.*)")
# A user and a password. A password may have a slash in it, and then does not look like a port.
_USER = re.compile(r"[^/]*@|[^/:@\[]*:(?![0-9]*(?:[/?#]|$))[^@]*@")


def redacted(url: str) -> str:
    """A URL without its user, password, query and fragment. A path is returned as it is."""
    if not (scheme := re.match(_SCHEME, url)):
        return url
    rest = url[scheme.end() :]
    rest = rest[user.end() :] if (user := _USER.match(rest)) else rest
    # On S3 a lone ? is part of a glob, and # part of a name.
    return scheme[0] + re.split(r"\?[\w-]+=" if scheme[0] == "s3://" else "[?#]", rest, maxsplit=1)[0]


def without_secrets(message: object) -> str:
    """A message with every URL in it redacted."""
    return _IN_TEXT.sub(
        lambda found: "".join(map(redacted, re.split(rf"(?<=\s)(?={_SCHEME})", found[0]))), str(message)
    )


def redacted_values(value: Any) -> Any:
    """A JSON value like `value`, with every URL in it redacted.

    A string that is one URL, or KEY=URL, is known to end where the URL does, whatever spaces and quotes it has.
    """
    if isinstance(value, Mapping):
        return {str(key): redacted_values(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return redacted_values(value.tolist())
    if isinstance(value, list | tuple) or (isinstance(value, range) and not value[10_000:]):
        return [redacted_values(item) for item in value]
    if isinstance(value, range) and value.step == 1:
        return f"{value.start}-{value.stop - 1}"
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if (whole := _WHOLE.fullmatch(str(value))) and not re.search(rf"[\s,]{_SCHEME}", whole[2]):
        return whole[1] + redacted(whole[2])
    return without_secrets(value)
