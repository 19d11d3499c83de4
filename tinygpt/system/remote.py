"""Opening an http(s):// or s3:// URL for reading."""

import io
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import quote

from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted

_SILENCE_SECONDS = 20


@contextmanager
def download(url: str) -> Iterator[IO[bytes]]:
    """A stream of the file's bytes. Any failure, also one while reading, becomes an InputError."""
    with (_from_s3 if url.startswith("s3://") else _from_web)(url) as file:
        yield file


@contextmanager
def _from_s3(url: str) -> Iterator[IO[bytes]]:
    from tinygpt.system.s3 import S3_ERRORS, connect, explain

    try:
        with connect().open(url, "rb") as file:
            yield file
    except S3_ERRORS as error:
        raise InputError(f"cannot read {redacted(url)}: {explain(error)}") from None


@contextmanager
def _from_web(url: str) -> Iterator[IO[bytes]]:
    from aiohttp import ClientError, ClientTimeout
    from fsspec.implementations.http import HTTPFileSystem

    if "@" in url.partition("://")[2].partition("/")[0]:
        raise InputError(f"{redacted(url)} was given with a user and password. Download it and give the file.")
    client = {
        "timeout": ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS),
        "trust_env": True,  # Use the proxy that the environment names.
        "headers": {"Accept-Encoding": "identity"},  # The file's own bytes: a .gz is unpacked later, by its name.
        "auto_decompress": False,
    }
    try:
        # `encoded` leaves a signed URL as it is. With a size and no blocks, fsspec makes one streaming request.
        web = HTTPFileSystem(encoded=True, client_kwargs=client)
        with web.open(quote(url, safe=string.punctuation), block_size=0, size=-1) as response:
            yield io.BufferedReader(_Stream(response))
    except InputError:
        raise
    except (OSError, ClientError, ValueError) as error:
        raise InputError(
            f"cannot download {redacted(url)}: {_cause(error)}. Check the URL, or give a local copy."
        ) from None


class _Stream(io.RawIOBase):
    """fsspec's stream returns whatever has arrived. Behind a buffer, `read(n)` returns n bytes unless the file ends."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._response.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _cause(error: Exception) -> str:
    """aiohttp's own messages quote the whole URL, with any token in it."""
    from aiohttp import ClientPayloadError

    if isinstance(error, FileNotFoundError):
        return "the server answered 404 Not Found"
    if status := getattr(error, "status", None):
        return f"the server answered {status}"
    if isinstance(error, ClientPayloadError):
        return "the connection closed early"
    if isinstance(error, ValueError):
        return "not a valid URL"
    return getattr(error, "strerror", None) or "the server does not answer"
