"""Connecting to S3, and making sense of its errors."""

import asyncio
import glob
import os
from contextlib import nullcontext, suppress
from itertools import takewhile

from aiohttp import ClientError as ConnectionFailure
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from s3fs import S3FileSystem

from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted

S3_ERRORS = (OSError, BotoCoreError, ClientError, ConnectionFailure, asyncio.IncompleteReadError, ValueError)
SILENCE_SECONDS = 8
"""Seconds without a byte after which a request counts as hung."""
REQUESTS_AT_ONCE = 16
_MISCONFIGURED = (NoCredentialsError, PartialCredentialsError, ProfileNotFound, ParamValidationError, ValueError)
_TRANSIENT_CODES = {"SlowDown", "RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}


def connect() -> S3FileSystem:
    """Configured by the standard AWS variables and files. Retrying is left to the caller."""
    limits = {"connect_timeout": 5, "read_timeout": SILENCE_SECONDS, "retries": {"total_max_attempts": 1}}
    system = S3FileSystem(use_listings_cache=False, config_kwargs=limits | {"max_pool_connections": REQUESTS_AT_ONCE})
    system.retries = 1
    return system


def server_reply(error: BaseException) -> tuple[str, int]:
    """The server's error code and HTTP status, which s3fs keeps as the cause; ("", 0) if it gave none."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None) or {}
    return response.get("Error", {}).get("Code", ""), response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def is_transient(error: BaseException) -> bool:
    code, status = server_reply(error)
    if isinstance(error, (*_MISCONFIGURED, FileNotFoundError, FileExistsError, PermissionError)):
        return False
    return code in _TRANSIENT_CODES or status in (0, 429, 500, 502, 503, 504)


def explain(error: BaseException) -> str:
    """The cause and the fix, with no credential in it."""
    code, status = server_reply(error)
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
