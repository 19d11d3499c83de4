"""The machines that will train a sweep's runs: what `auto` means on them, and whether they can train those runs."""

import asyncio
import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

from tinygpt.data.datasets import Dataset
from tinygpt.engines.registry import choose_engine, numerics_version
from tinygpt.settings.run import Settings
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError, TinyGPTError, warn_once
from tinygpt.system.hardware import has_bfloat16, has_device, has_gpu, processor_facts
from tinygpt.training import checks
from tinygpt.training.checks import resolve_auto

_log = logging.getLogger(__name__)
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 120
"""A worker may have to import PyTorch first."""


class Machines:
    """This machine alone."""

    is_remote = False
    address: str | None = None
    """Of a Dask scheduler."""

    def resolve_auto(self, settings: Settings) -> Settings:
        return resolve_auto(settings)

    def check_device(self, settings: Settings) -> None:
        if not self.is_remote:
            checks.check_device(settings)

    def check_memory(self, settings: Settings, dataset: Dataset) -> None:
        if not self.is_remote:
            checks.check_memory(settings, dataset)

    def check_runs(self, settings: Sequence[Settings]) -> None:
        """Raise InputError unless every machine has these runs' devices, and the same numerics versions."""

    def check_store(self, store: Store) -> None:
        """Raise InputError unless every machine sees this store."""


class PlanningMachine(Machines):
    """This machine in a dry run. Like a cluster's login node, it may lack the GPU that the sweep will have."""

    def check_device(self, settings: Settings) -> None:
        if has_device(settings.device):
            super().check_device(settings)
        else:
            warn_once(
                f"this machine has no {settings.device}, so it can only plan, and takes precision auto for float32"
            )


@contextmanager
def cluster_at(address: str) -> Iterator[Machines]:
    """The workers of a Dask scheduler."""
    try:
        client = connect(address)
    except InputError as error:
        yield AbsentCluster(error)
        return
    with closing(client):
        yield _Cluster(address, client)


class AbsentCluster(Machines):
    """Keeps its error for `check_runs`, so that planning goes on and reports the sweep's other mistakes with it."""

    is_remote = True

    def __init__(self, error: InputError) -> None:
        self._error = error

    def check_runs(self, settings: Sequence[Settings]) -> None:
        raise self._error


class _Cluster(Machines):
    is_remote = True
    address: str

    def __init__(self, address: str, client: Any) -> None:
        self.address, self._client = address, client
        self._choices: dict[str, dict[str, str]] = {}

    def _ask(self, question: Callable[..., Any], *arguments: Any, only: str | None = None) -> dict[str, Any]:
        """Run `question` on every worker, or `only` on one, and return their answers by address."""
        with _explained(self.address):
            answers: dict[str, Any] = self._client.run(
                question, *arguments, workers=only and [only], on_error="return", callback_timeout=_ANSWER_SECONDS
            )
        if broken := {worker: it for worker, it in answers.items() if isinstance(it, Exception)}:
            raise InputError(
                *(f"Dask worker {w} cannot run tinygpt ({it!r}). Install it there." for w, it in broken.items())
            )
        return answers

    def _raise_complaints(self, question: Callable[..., str | None], *arguments: Any) -> None:
        if complaints := [f"Dask worker {worker} {it}" for worker, it in self._ask(question, *arguments).items() if it]:
            raise InputError(*complaints)

    @cached_property
    def _weakest(self) -> str:
        """Any run may go to any worker, so `auto` must choose what suits the least able one."""
        abilities = self._ask(_abilities)
        weakest = min(abilities, key=abilities.__getitem__, default=None)
        if weakest is None:
            raise InputError(f"the Dask cluster at {self.address} has lost its workers. Start some.")
        if not abilities[weakest][0] and any(gpu for gpu, *_ in abilities.values()):
            _log.warning("Dask worker %s has no GPU, so `auto` leaves the other workers' GPUs unused", weakest)
        return weakest

    def resolve_auto(self, settings: Settings) -> Settings:
        return resolve_auto(settings, self._choose_engine)

    def _choose_engine(self, settings: Settings) -> Settings:
        if "auto" not in (settings.engine, settings.device, settings.precision):
            return choose_engine(settings)
        if (text := settings.model_dump_json()) not in self._choices:
            if self._weakest not in self._client.nthreads():  # It has left since an earlier round.
                del self._weakest
            [answer] = self._ask(_choose, text, only=self._weakest).values()
            if isinstance(answer, str):
                raise InputError(answer)
            self._choices[text] = answer
        return settings.model_copy(update=self._choices[text])

    def check_runs(self, settings: Sequence[Settings]) -> None:
        kinds = {(each.engine, each.device, each.precision): each for each in settings}
        self._raise_complaints(_check_runs, [(it.model_dump_json(), numerics_version(it)) for it in kinds.values()])

    def check_store(self, store: Store) -> None:
        with store.probe() as key:
            self._raise_complaints(_check_store, store.url, key)


def connect(address: str) -> Any:
    """A Dask client of a cluster that has a worker."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('a Dask cluster needs the extra: pip install ".[dask]" in the checkout.') from None
    with _explained(address):
        with ThreadPoolExecutor(1) as thread:  # This one may have an event loop already.
            thread.submit(asyncio.run, _check_handshake(address)).result()
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except BaseException:
            client.close()
            raise
    return client


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dask has no error type of its own for an address that it cannot use.
        reason = str(error).partition("\n")[0] or "it does not answer"
        raise InputError(
            f"cannot use the Dask cluster at {address}: {reason}. Start a scheduler and workers."
        ) from None


async def _check_handshake(address: str) -> None:
    """Dask's own timeout does not cover its handshake, so it would wait for ever for a server of another kind."""
    from distributed import Security
    from distributed.comm import core

    security = Security().get_connection_args("client")
    connecting = core.connect(address, _CONNECT_SECONDS, **security)
    try:
        await (await asyncio.wait_for(connecting, _CONNECT_SECONDS + 2)).close()
    except TimeoutError:
        raise OSError("what listens there does not answer as a scheduler does") from None


# The rest runs on the workers.


def _abilities() -> tuple[bool, ...]:
    """What `auto` goes by, the weightiest first."""
    gpu, processor = has_gpu(), processor_facts()
    return gpu, has_bfloat16("cuda" if gpu else "cpu"), processor.has_amx, processor.has_avx2


def _choose(text: str) -> dict[str, str] | str:
    """What `auto` makes of these settings here, or why it can make nothing of them."""
    try:
        return choose_engine(Settings.model_validate_json(text)).model_dump(include={"engine", "device", "precision"})
    except InputError as error:
        return str(error)


def _check_runs(needed: list[tuple[str, int]]) -> str | None:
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
