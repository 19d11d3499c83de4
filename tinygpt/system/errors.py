"""The errors and warnings that users see. A command prints an error as a short message, with no traceback."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from typing import Any

from tinygpt.system.urls import without_secrets

_REJECTED = "rejected after training: "
"""Stores tell a rejected run by these words, so they must not change."""


class TinyGPTError(Exception):
    """Work failed. The message names the cause and, where there is one, the fix."""

    exit_status = 1

    def __init__(self, *parts: str) -> None:
        super().__init__(*map(without_secrets, parts))


class InputError(TinyGPTError, ValueError):
    """The input is wrong in one or more ways, and no work has started."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        self.problems: tuple[str, ...] = tuple(dict.fromkeys(map(without_secrets, problems)))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


class RunsFailed(TinyGPTError):
    """A sweep went through to its end, and some of its runs failed."""


class Rejected(TinyGPTError):
    """A trained model failed its checks, and gets no score. Training it again would change nothing."""

    def __str__(self) -> str:
        return _REJECTED + super().__str__()


def is_rejection(message: str | None) -> bool:
    """Whether a failed run's recorded error is that of `Rejected`."""
    return (message or "").startswith(_REJECTED)


class CompileError(TinyGPTError):
    """A kernel of the fused engine cannot be compiled here."""


class StoreError(TinyGPTError):
    """The store cannot be read or written."""


class DamageError(TinyGPTError):
    """A stored file is missing, or is not what its hash says."""

    def __init__(self, key: str, fault: str) -> None:
        super().__init__(key, fault)
        self.key, self.fault = key, fault

    def __str__(self) -> str:
        return f"{self.key} in the store {self.fault}. Run `tinygpt verify --repair`."


class Problems:
    """Gathers input errors, so that one attempt reports them all."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, problem: str) -> None:
        self.found.append(problem)

    @contextmanager
    def gather(self, prefix: str = "") -> Iterator[None]:
        """Note an InputError from the block and carry on after it."""
        try:
            yield
        except InputError as error:
            self.found.extend(prefix + problem for problem in error.problems)

    def check(self) -> None:
        """Raise one InputError with all the problems so far, if there are any."""
        if self.found:
            raise InputError(*self.found)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, with a leading space; empty if none is near."""
    matches = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def reason_of(detail: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as words such as "should be a number"."""
    return str(detail["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


class KeptWarnings(logging.Handler):
    """Keeps a command's warnings, for a flow run that begins after them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records = deque[logging.LogRecord](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def kept_warnings() -> list[logging.LogRecord]:
    """The warnings so far, where this process is a command."""
    handlers = logging.getLogger("tinygpt").handlers
    return [record for handler in handlers if isinstance(handler, KeptWarnings) for record in list(handler.records)]
