"""Opening an http(s):// or s3:// URL for reading."""

import io
import os
import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import quote, urlsplit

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
    from tinygpt.system.s3 import OPENING_PATIENCE, S3_ERRORS, configured_patience, connect, explain, patiently

    patience = configured_patience()
    try:
        with patiently(lambda: connect().open(url, "rb", block_size=2**23), min(OPENING_PATIENCE, patience)) as file:
            yield io.BufferedReader(_Stream(file, lambda size: patiently(lambda: file.read(size), patience)))
    except InputError:
        raise
    except S3_ERRORS as error:
        raise InputError(f"cannot read {redacted(url)}: {explain(error)}") from None


@contextmanager
def _from_web(url: str) -> Iterator[IO[bytes]]:
    from urllib.request import getproxies, proxy_bypass

    from aiohttp import ClientError, ClientTimeout
    from fsspec.implementations.http import HTTPFileSystem

    if not url.startswith(redacted(url)):
        raise InputError(f"{redacted(url)} was given with a user and password. Download it and give the file.")
    client = {
        "timeout": ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS),
        "max_line_size": 2**16,
        "max_field_size": 2**16,
        "headers": {"Accept-Encoding": "identity"},  # The file's own bytes: a .gz is unpacked later, by its name.
        "auto_decompress": False,
    }
    try:
        # aiohttp could find the proxy itself, but would then also send the passwords in ~/.netrc.
        parts = urlsplit(url)
        proxy = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        # `encoded` leaves a signed URL as it is. With a size and no blocks, fsspec makes one streaming request.
        web = HTTPFileSystem(encoded=True, proxy=proxy, client_kwargs=client)
        with web.open(quote(url, safe=string.punctuation), block_size=0, size=-1) as response:
            yield io.BufferedReader(_Stream(response, response.read))
    except InputError:
        raise
    except (OSError, ClientError, ValueError) as error:
        raise InputError(
            f"cannot download {redacted(url)}: {_cause(error)}. Check the URL, or give a local copy."
        ) from None


class _Stream(io.RawIOBase):
    """One of fsspec's files, read through `read`. Behind a buffer, it gives all the bytes asked for unless it ends."""

    def __init__(self, file: Any, read: Callable[[int], bytes]) -> None:
        self._file, self._read = file, read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def seekable(self) -> bool:
        return self._file.size is not None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return int(self._file.tell())


def _cause(error: Exception) -> str:
    """aiohttp's own messages quote the whole URL, with any token in it."""
    from aiohttp import ClientPayloadError, TooManyRedirects

    if isinstance(error, FileNotFoundError):
        return "the server answered 404 Not Found"
    if isinstance(error, TooManyRedirects):
        return "it redirects in a loop"
    if status := getattr(error, "status", None):
        return f"the server answered {status} {getattr(error, 'message', '')}".strip()
    if isinstance(error, ClientPayloadError):
        return "the connection closed early"
    if isinstance(error, ValueError):
        return "not a valid URL"
    return getattr(error, "strerror", None) or "the server does not answer"
