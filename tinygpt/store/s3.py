"""A store's files in S3, through s3fs, with every wait bounded."""

import asyncio
import glob
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import ClientError as ConnectionFailure
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from fsspec.asyn import sync
from s3fs import S3FileSystem

from tinygpt.data.download import redacted
from tinygpt.errors import InputError, StoreError
from tinygpt.store.files import Entry

S3_ERRORS = (OSError, BotoCoreError, ClientError, ConnectionFailure, asyncio.IncompleteReadError, ValueError)

_SILENCE = 8
"""Seconds without a byte after which a request counts as hung."""
_AT_ONCE = 16
_MISCONFIGURED = (NoCredentialsError, PartialCredentialsError, ProfileNotFound, ParamValidationError, ValueError)
_PASSING = {"SlowDown", "RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}

Item = TypeVar("Item")
Result = TypeVar("Result")


def connect() -> S3FileSystem:
    """Configured by the standard AWS variables and files. Retrying is left to the caller."""
    limits = {"connect_timeout": 5, "read_timeout": _SILENCE, "retries": {"total_max_attempts": 1}}
    system = S3FileSystem(use_listings_cache=False, config_kwargs=limits | {"max_pool_connections": _AT_ONCE})
    system.retries = 1
    return system


def _reply(error: BaseException) -> tuple[str, int]:
    """The server's error code and HTTP status, which s3fs keeps as the cause; ("", 0) if it gave none."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None) or {}
    return response.get("Error", {}).get("Code", ""), response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _may_pass(error: BaseException) -> bool:
    code, status = _reply(error)
    if isinstance(error, (*_MISCONFIGURED, FileNotFoundError, FileExistsError, PermissionError)):
        return False
    return code in _PASSING or status in (0, 429, 500, 502, 503, 504)


def explain(error: BaseException) -> str:
    """The cause and the fix, with no credential in it."""
    code, status = _reply(error)
    if isinstance(error, NoCredentialsError | PartialCredentialsError):
        return "no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    if isinstance(error, _MISCONFIGURED):
        return f"{str(error).splitlines()[-1][:120]}. Check the URL and the AWS_* variables."
    if code == "NoSuchBucket":
        return "the bucket does not exist. Create it, or check its name."
    if isinstance(error, FileNotFoundError):
        return "it does not exist. Check the URL."
    if isinstance(error, PermissionError) or status == 403:
        return f"access was refused ({code or 403}). Check the AWS credentials and the bucket's policy."
    if status == 507:
        return "the server's disk is full. Free some space (see `tinygpt prune`) and submit again."
    server = redacted(os.environ.get("AWS_ENDPOINT_URL", "S3"))
    what = f"answered {status} {code}" if status else "does not answer"
    return f"{server} {what}. Check the server and AWS_ENDPOINT_URL, then submit again."


def list_members(url: str) -> dict[str, str] | None:
    """The objects that a folder or glob URL stands for, by relative path; None if it names one object."""
    system, path = connect(), url.removeprefix("s3://").rstrip("/")
    try:
        with suppress(FileNotFoundError) if glob.has_magic(path) else nullcontext():  # A name may have brackets.
            if system.info(path)["type"] == "file":
                return None
        pattern = path if glob.has_magic(path) else f"{path}/**"
        found = system.glob(pattern, detail=True)
    except S3_ERRORS as error:
        raise InputError(f"cannot read corpus {redacted(url)}: {explain(error)}") from None
    root = "/".join(takewhile(lambda part: not glob.has_magic(part), pattern.split("/")))
    return {
        name.removeprefix(root + "/"): f"s3://{name}"
        for name, details in found.items()
        if details["type"] == "file" and not name.endswith("/")
    }


def _patience() -> float:
    given = os.environ.get("TINYGPT_STORE_PATIENCE", "").strip() or "60"
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise InputError(f"TINYGPT_STORE_PATIENCE is {given!r}, but should be a number of seconds, such as 60")
    return float(given)


class S3Files:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.patience = _patience()
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._system = connect()

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{self._prefix}{key}"

    def _each(self, verb: str, items: Iterable[Item], request: Callable[[Item], Awaitable[Result]]) -> list[Result]:
        """Make a request for each item, several at once, repeating those that fail for a passing reason."""
        queue, results = enumerate(items), {}

        async def work() -> None:
            for index, item in queue:
                results[index] = await self._patiently(request, item)

        async def work_together() -> None:
            workers = [asyncio.ensure_future(work()) for _ in range(_AT_ONCE)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()

        try:
            self._system.connect()
            sync(self._system.loop, work_together)
        except S3_ERRORS as error:
            if _may_pass(error):
                self.patience = 0  # An outage has been waited out once; tidying up must not wait for it again.
            raise StoreError(f"cannot {verb} {self.url}: {explain(error)}") from None
        return [results[index] for index in range(len(results))]

    async def _patiently(self, request: Callable[[Item], Awaitable[Result]], item: Item) -> Result:
        started, pause = time.monotonic(), 0.1
        while True:
            try:
                return await request(item)
            except S3_ERRORS as error:
                if not _may_pass(error) or time.monotonic() - started + pause > self.patience:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 3)

    async def _call(self, method: str, key: str, **arguments: Any) -> Any:
        # s3fs's own writes first ask whether the bucket exists and tidy a listing cache; one request is enough.
        seconds = 2 * _SILENCE + len(arguments.get("Body", b"")) / 2**18
        request = self._system._call_s3(method, Bucket=self._bucket, Key=self._prefix + key, **arguments)
        return await asyncio.wait_for(request, seconds)

    def read_many(self, keys: Sequence[str]) -> list[bytes | None]:
        async def read(key: str) -> bytes | None:
            try:
                async with (body := (await self._call("get_object", key))["Body"]):
                    content: bytes = await body.read()
            except FileNotFoundError as error:
                if _reply(error)[0] == "NoSuchBucket":
                    raise
                return None
            return content

        return self._each("read", keys, read)

    def download(self, key: str, target: Path) -> bool:
        async def fetch(key: str) -> bool:
            with suppress(FileNotFoundError):
                await self._system._get_file(self._path(key), str(target))
                return True
            return False

        return self._each("read", [key], fetch)[0]

    def write(self, key: str, content: bytes | Path) -> None:
        async def put(key: str) -> None:
            if isinstance(content, bytes):
                await self._call("put_object", key, Body=content)
                return
            upload = self._system._put_file(str(content), self._path(key), chunksize=2**24, max_concurrency=2)
            await asyncio.wait_for(upload, 2 * _SILENCE + content.stat().st_size / 2**18)

        self._each("write to", [key], put)

    def create(self, key: str, content: bytes) -> bool:
        async def put(key: str) -> bool:
            try:
                await self._call("put_object", key, Body=content, IfNoneMatch="*")
            except OSError as error:
                if _reply(error)[0] == "PreconditionFailed":
                    return False
                raise
            return True

        return self._each("write to", [key], put)[0]

    def list_under(self, folders: Iterable[str]) -> dict[str, Entry]:
        found: dict[str, Entry] = {}

        async def walk(folder: str) -> None:
            query = {"Bucket": self._bucket, "Prefix": self._prefix + (f"{folder}/" if folder else "")}
            while True:
                page = await self._system._call_s3("list_objects_v2", **query)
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
        async def copy(key: str) -> None:
            with suppress(FileNotFoundError):
                await self._system._cp_file(self._path(key), self._path(target))

        self._each("write to", [key], copy)
        self.delete([key])

    def delete(self, keys: Iterable[str]) -> None:
        self._each("delete from", keys, lambda key: self._call("delete_object", key))
