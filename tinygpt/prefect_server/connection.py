"""Choosing the Prefect server that a command or a flow talks to."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
from prefect import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from tinygpt.prefect_server.launch import is_healthy, prefect_home, temporary_server
from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted


def address_file() -> Path:
    """Where `tinygpt serve` leaves its API's URL, for the other commands to find."""
    return prefect_home() / "tinygpt-server"


def served_url() -> str | None:
    """The API of `tinygpt serve`, if that is running."""
    with suppress(OSError):
        if is_healthy(url := address_file().read_text().strip()):
            return url
    return None


def check_server() -> None:
    """Refuse a configured server that does not answer."""
    if url := get_current_settings().api.url:
        with get_client(sync_client=True) as client:
            try:
                client.request("POST", "/flows/count", json={}, timeout=10)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403)
                cause = "refuses the credentials. Set PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
                cause = cause if refused else "does not answer. Start it"
                raise InputError(f"the Prefect server at {redacted(url)} {cause}, or unset PREFECT_API_URL.") from None


@contextmanager
def any_server(*, keep_history: bool = False) -> Iterator[bool]:
    """Use the configured server, else that of `tinygpt serve`, else a temporary one. Yields whether it is temporary.

    With `keep_history`, what the block tells the server must land in this user's Prefect database.
    """
    settings = get_current_settings()
    if settings.api.url:
        yield False
        return
    served = served_url()
    # Every user of this machine can reach a port on loopback, so a temporary server gets a password of its own.
    random_password = f"tinygpt:{secrets.token_urlsafe()}"
    password = (settings.api.auth_string or settings.server.api.auth_string) if served else random_password
    with (
        nullcontext(served) if served else temporary_server(random_password, keep_history=keep_history) as url,
        temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}),
    ):
        yield not served
