"""A Prefect server's refusal, as a message."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from tinygpt.system.errors import TinyGPTError


@contextmanager
def explained_refusals(action: str) -> Iterator[None]:
    """Turn a request that fails in the block into an error that names the `action` and gives the server's reason."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error  # Prefect wraps some failed requests in errors of its own.
        while cause and not isinstance(cause, httpx.HTTPError):
            cause = cause.__cause__
        if isinstance(cause, httpx.HTTPStatusError):
            raise TinyGPTError(f"the Prefect server refused to {action}: {_reason(cause.response)}") from None
        if cause:
            raise TinyGPTError(f"the Prefect server did not answer when asked to {action}. Try again.") from None
        raise


def _reason(response: httpx.Response) -> str:
    status = f"{response.status_code} {response.reason_phrase}"
    with suppress(ValueError, AttributeError):  # A proxy's answer is a web page.
        answer = response.json()
        if said := answer.get("detail") or answer.get("exception_detail") or answer.get("exception_message"):
            return f"{str(said)[:400]} ({status})"
    return status
