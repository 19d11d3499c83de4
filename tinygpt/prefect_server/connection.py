"""Choosing the Prefect server that a command or a flow talks to."""

import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import httpx
from prefect import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from tinygpt.prefect_server.discovery import ADDRESS_FILE
from tinygpt.prefect_server.launch import is_healthy, prefect_home, temporary_server
from tinygpt.system.errors import InputError
from tinygpt.system.urls import redacted

_booting = ContextVar[tuple[Future[str], str] | None]("booting", default=None)
"""Within `booting_server`: the temporary server's URL, once it answers, and its password."""


def address_file() -> Path:
    return prefect_home() / ADDRESS_FILE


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


def has_server() -> bool:
    """Whether one is configured, or `tinygpt serve` is running."""
    return bool(get_current_settings().api.url or served_url())


def _random_password() -> str:
    """Every user of this machine can reach a port on loopback, so a temporary server gets a password of its own."""
    return f"tinygpt:{secrets.token_urlsafe()}"


@contextmanager
def booting_server() -> Iterator[Callable[[], bool]]:
    """Start the temporary server that `any_server` would, in a thread. Yields a test of whether the wait is over.

    It is for a command: a server that is still booting when the block ends is left to end with this process.
    """
    if has_server():
        yield lambda: True
        return
    url, password = Future[str](), _random_password()

    def boot() -> None:
        try:
            url.set_result(cleanup.enter_context(temporary_server(password, keep_history=False)))
        except Exception as error:
            url.set_exception(error)

    with ExitStack() as cleanup:
        cleanup.callback(_booting.reset, _booting.set((url, password)))
        threading.Thread(target=boot, daemon=True).start()
        yield url.done


@contextmanager
def any_server(*, keep_history: bool = False) -> Iterator[bool]:
    """Use the configured server, else that of `tinygpt serve`, else a temporary one. Yields whether it is temporary.

    With `keep_history`, what the block tells the server must land in this user's Prefect database.
    """
    settings, booting = get_current_settings(), _booting.get()
    if settings.api.url:
        yield False
    elif booting:
        with _talking_to(booting[0].result(), booting[1]):
            yield True
    elif served := served_url():
        with _talking_to(served, settings.api.auth_string or settings.server.api.auth_string):
            yield False
    else:
        password = _random_password()
        with temporary_server(password, keep_history=keep_history) as url, _talking_to(url, password):
            yield True


def _talking_to(url: str, password: object) -> AbstractContextManager[object]:
    return temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password})
