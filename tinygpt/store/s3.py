"""A store's files in S3, through s3fs. Every request has a time limit, and is repeated during an outage."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tenacity import Retrying, retry_if_exception, stop_before_delay, stop_when_event_set, wait_exponential

from tinygpt.store.files import Entry
from tinygpt.system.errors import InputError, StoreError
from tinygpt.system.s3 import REQUESTS_AT_ONCE, S3_ERRORS, SILENCE_SECONDS, connect, explain, is_transient, server_reply

Item = TypeVar("Item")
Result = TypeVar("Result")

_SLOWEST_UPLOAD = 2**18
"""In bytes per second. An upload that is slower counts as hung."""


def _patience() -> float:
    given = os.environ.get("TINYGPT_STORE_PATIENCE", "").strip() or "60"
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise InputError(f"TINYGPT_STORE_PATIENCE is {given!r}, but should be a number of seconds, such as 60")
    return float(given)


def _time_limit(size: int = 0) -> float:
    return 2 * SILENCE_SECONDS + size / _SLOWEST_UPLOAD


class S3Files:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.patience = _patience()
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._system = connect()

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{self._prefix}{key}"

    def _each(self, verb: str, items: Iterable[Item], request: Callable[[Item], Result]) -> list[Result]:
        """Make a request for each item, several at once, and repeat those that fail for a transient reason."""
        abandoned = threading.Event()
        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, S3_ERRORS) and is_transient(error)),
            wait=wait_exponential(multiplier=0.1, max=3),
            stop=stop_before_delay(self.patience) | stop_when_event_set(abandoned),
            reraise=True,
        )
        wanted, threads = list(items), ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            self._system.connect()
            each = threads.map if len(wanted) > 1 else map
            return list(each(retrying.wraps(request), wanted))
        except S3_ERRORS as error:
            if is_transient(error):
                self.patience = 0  # The outage has been waited out once. Tidying up must not wait for it again.
            raise StoreError(f"cannot {verb} {self.url}: {explain(error)}") from None
        finally:
            abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def read_many(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(key: str) -> bytes | None:
            try:
                # With more concurrency, s3fs would first ask for the object's size.
                content: bytes = self._system.cat_file(self._path(key), max_concurrency=1)
            except FileNotFoundError as error:
                if server_reply(error)[0] == "NoSuchBucket":
                    raise
                return None
            return content

        return self._each("read", keys, read)

    def download(self, key: str, target: Path) -> bool:
        def fetch(key: str) -> bool:
            with suppress(FileNotFoundError):
                self._system.get_file(self._path(key), str(target))
                return True
            return False

        return self._each("read", [key], fetch)[0]

    def write(self, key: str, content: bytes | Path) -> None:
        def put(key: str) -> None:
            if isinstance(content, bytes):
                self._system.pipe_file(self._path(key), content, timeout=_time_limit(len(content)))
            else:
                limit = _time_limit(content.stat().st_size)
                self._system.put_file(str(content), self._path(key), chunksize=2**24, max_concurrency=2, timeout=limit)

        self._each("write to", [key], put)

    def create(self, key: str, content: bytes) -> bool:
        def put(key: str) -> bool:
            try:
                self._system.pipe_file(self._path(key), content, mode="create", timeout=_time_limit(len(content)))
            except OSError as error:
                if server_reply(error)[0] == "PreconditionFailed":
                    return False
                raise
            return True

        return self._each("write to", [key], put)[0]

    def list_under(self, folders: Iterable[str]) -> dict[str, Entry]:
        found: dict[str, Entry] = {}

        def walk(folder: str) -> None:
            # s3fs's `find` follows an empty listing with a second request, to see whether the folder is a file.
            query = {"Bucket": self._bucket, "Prefix": self._prefix + (f"{folder}/" if folder else "")}
            while True:
                page = self._system.call_s3("list_objects_v2", **query)
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        entry = Entry(item["Size"], item["LastModified"].timestamp())
                        found[item["Key"].removeprefix(self._prefix)] = entry
                if not page.get("IsTruncated"):
                    return
                query["ContinuationToken"] = page["NextContinuationToken"]

        self._each("list", folders, walk)
        return found

    def move(self, key: str, target: str) -> None:
        def copy(key: str) -> None:
            with suppress(FileNotFoundError):
                self._system.cp_file(self._path(key), self._path(target))

        self._each("write to", [key], copy)
        self.delete([key])

    def delete(self, keys: Iterable[str]) -> None:
        self._each("delete from", keys, lambda key: self._system.rm_file(self._path(key), timeout=_time_limit()))
