"""Checking that a Dask cluster can train a sweep's runs."""

import asyncio
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tinygpt.engines.registry import numerics_version
from tinygpt.settings.run import Settings
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.training import checks

CONNECT_SECONDS = 10


async def _check_handshake(address: str) -> None:
    """Dask's own timeout does not cover its handshake, so it would wait for ever for a server of another kind."""
    from distributed import Security
    from distributed.comm.core import connect

    security = Security().get_connection_args("client")  # type: ignore[no-untyped-call]
    connecting = connect(address, CONNECT_SECONDS, **security)  # type: ignore[no-untyped-call]
    try:
        await (await asyncio.wait_for(connecting, CONNECT_SECONDS + 2)).close()
    except TimeoutError:
        raise OSError("what listens there does not answer as a scheduler does") from None


def _ask_workers(address: str, question: Callable[..., str | None], *arguments: Any) -> list[str]:
    """Run `question` on every worker, and return the problems that they report."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('a Dask cluster needs the extra: pip install ".[dask]" in the checkout.') from None
    try:
        with ThreadPoolExecutor(1) as thread:  # This one may have an event loop already.
            thread.submit(asyncio.run, _check_handshake(address)).result()
        with Client(address, timeout=CONNECT_SECONDS, set_as_default=False) as client:  # type: ignore[no-untyped-call]
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
            answers = client.run(question, *arguments, on_error="return")
    except Exception as error:  # Dask has no error type of its own for an address that it cannot use.
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"cannot use the Dask cluster at {address}: {reason}. Start a scheduler and workers."
        ) from None
    return [
        f"Dask worker {worker} {it if isinstance(it, str) else f'cannot run tinygpt ({it!r}). Install it there.'}"
        for worker, it in answers.items()
        if it is not None
    ]


def _check_engines(needed: list[tuple[str, int]]) -> str | None:
    for text, theirs in needed:
        settings = Settings.model_validate_json(text)
        if (ours := numerics_version(settings)) != theirs:
            return f"has numerics version {ours}, and this machine has {theirs}. Install the same tinygpt everywhere."
        try:
            checks.check_device(settings)
        except InputError as error:
            return f"cannot train this: {error}"
    return None


def _check_store(url: str, key: str) -> str | None:
    try:
        if Store(url).read(key) is not None:
            return None
        reason = "Use an s3:// store, or a folder that every worker has at that path."
    except TinyGPTError as error:
        reason = f"There, tinygpt {error}"
    return f"(on {platform.node()}) cannot see the store {url}. {reason}"


def check_cluster(address: str, settings: Sequence[Settings]) -> None:
    kinds = {(each.engine, each.device, each.precision): each for each in settings}
    needed = [(each.model_dump_json(), numerics_version(each)) for each in kinds.values()]
    if complaints := _ask_workers(address, _check_engines, needed):
        raise InputError(*complaints)


def check_shared_store(address: str, store: Store) -> None:
    with store.probe() as key:
        if complaints := _ask_workers(address, _check_store, store.url, key):
            raise InputError(*complaints)
