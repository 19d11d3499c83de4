"""The report, and what a flow run's page shows. A server that fails here costs no result."""

import base64
import contextvars
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.artifacts import (
    create_image_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

from tinygpt.reports.comparison_text import as_markdown
from tinygpt.store.store import Store
from tinygpt.sweeps.progress import Progress
from tinygpt.system.store_paths import report_key, slug
from tinygpt.tasks.comparing import Findings
from tinygpt.tasks.step import step

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 3


@contextmanager
def progress_artifact(progress: Progress) -> Iterator[None]:
    """Show a progress bar on the flow run's page. A thread updates it, so that a slow server holds up no run."""
    done = threading.Event()

    def follow() -> None:
        artifact, last = create_progress_artifact(0, description="Runs trained"), False
        while not last:
            last = done.wait(_PROGRESS_SECONDS)
            with suppress(httpx.HTTPError):
                description = f"{progress.done} of {progress.total} runs trained"
                update_progress_artifact(artifact, round(100 * progress.share), description)  # type: ignore[arg-type]

    def follow_quietly() -> None:
        with suppress(Exception):
            follow()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[follow_quietly], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)


def publish(findings: Findings, store: Store, sweep_id: str, remarks: list[str] | None = None) -> str:
    """Write the report into the store, and show the results on the flow run's page. Returns where the report is."""
    report = write_report(findings, store, sweep_id)
    publish_results(findings, store.url, report, remarks)
    return report


@step("write report")
def write_report(findings: Findings, store: Store, sweep_id: str) -> str:
    from tinygpt.reports.html_report import render_report

    store.files.write(report_key(sweep_id), render_report(findings.selection, findings.comparison).encode())
    return f"{store.url}/{report_key(sweep_id)}"


@step("publish results")
def publish_results(findings: Findings, store: str, report: str, remarks: list[str] | None = None) -> None:
    """Make three artifacts: the comparison, the loss curves, and where the results are."""
    from tinygpt.reports.charts import loss_curves_svg

    key = slug(findings.selection.title).lower().replace("_", "-")
    chart = base64.b64encode(loss_curves_svg(findings.selection).encode()).decode()
    places = f"Tables:\n\n    {store}/tables\n\nReport:\n\n    {report}\n"
    verdicts = "\n\n".join([as_markdown(findings.comparison), *(remarks or [])])
    try:
        create_markdown_artifact(verdicts, f"{key}-comparison", "Comparison")
        create_image_artifact(f"data:image/svg+xml;base64,{chart}", f"{key}-loss-curves", "Loss curves")
        create_markdown_artifact(places, f"{key}-results", "Where the results are")
    except httpx.HTTPError:
        _log.warning("the Prefect server does not answer, so its page for this flow run lacks the results")
