"""Linking a flow run's page to its report, which `tinygpt serve` reads from the store."""

import httpx
from prefect import get_client, get_run_logger
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from tinygpt.system.urls import without_secrets

STORE_LABEL, KEY_LABEL = "tinygpt.store", "tinygpt.report"
POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
"""Reports are served with this. Others may write to a store, so what comes from there gets no access to the API."""


def label_report(store: str, key: str) -> None:
    """Tell the server where this flow run's report is."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {STORE_LABEL: store, KEY_LABEL: key})


def log_report_link(words: str) -> str | None:
    """Log the report's URL, which the UI makes a link, and return its path. None on a server that serves no reports."""
    path = f"/reports/{flow_run.id}"
    with get_client(sync_client=True) as client:
        try:
            answer = client._client.head(client.api_url.copy_with(path=path))
        except httpx.HTTPStatusError as error:
            answer = error.response
        except httpx.HTTPError:
            return None
    if answer.headers.get("Content-Security-Policy") != POLICY:  # Prefect's UI answers on any path.
        return None
    get_run_logger().info("%s %s", words, without_secrets(f"{get_current_settings().ui_url}{path}"))
    return path
