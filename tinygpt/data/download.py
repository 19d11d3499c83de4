"""Opening an http(s):// or s3:// URL for reading."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tinygpt.errors import InputError


def redacted(url: str) -> str:
    """A URL without the parts that may hold credentials."""
    scheme, separator, rest = url.partition("://")
    if scheme not in ("http", "https", "s3") or not separator:
        return url
    host, slash, path = (rest if scheme == "s3" else rest.partition("?")[0]).partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def download(url: str) -> Iterator[IO[bytes]]:
    """A failure, also while reading, becomes an InputError."""
    if url.startswith("s3://"):
        from tinygpt.store.s3 import S3_ERRORS, connect, explain

        try:
            with connect().open(url, "rb") as file:
                yield file
        except S3_ERRORS as error:
            raise InputError(f"cannot read {redacted(url)}: {explain(error)}") from None
        return

    from http.client import HTTPException
    from urllib.request import urlopen

    if "@" in url.partition("://")[2].partition("/")[0]:
        raise InputError(f"{redacted(url)} was given with a user and password. Download it and give the file.")
    try:
        with urlopen(url, timeout=20) as response:
            yield response
            if response.length:
                raise OSError("the connection closed early")
    except InputError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        reason = "not a valid URL" if isinstance(error, ValueError) else getattr(error, "reason", error)
        raise InputError(f"cannot download {redacted(url)}: {reason}. Check the URL, or give a local copy.") from None
