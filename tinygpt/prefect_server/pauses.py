"""Pause and Resume in the UI.

Pause suspends a flow run: its trainers save their states and its process exits. Resume starts the flow again in a new
process, which trains what the store lacks.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, Pause
from prefect.runtime import flow_run
from prefect.states import Suspended

from tinygpt.prefect_server.heartbeats import TAG


def raise_if_paused() -> None:
    """Raise Prefect's `Pause` if this flow run has been paused. It costs no request, so a loop may call it often."""
    if context := FlowRunContext.get():
        context.flow_run_suspension_request.raise_if_requested()
