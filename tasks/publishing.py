"""The report, and what a flow run's page shows. A server that fails here costs no result."""

import base64
import contextvars
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import httpx
from prefect.artifacts import (
    create_image_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

from tinygpt.reports.comparison_text import as_markdown
from tinygpt.reports.renderer import Renderer
from tinygpt.store.store import Store
from tinygpt.sweeps.progress import Progress
from tinygpt.sweeps.stored_report import store_report
from tinygpt.system.store_paths import slug
from tinygpt.tasks.comparing import Findings
from tinygpt.tasks.decorator import flow_task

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


def publish(findings: Findings, store: Store, key: str, remarks: Sequence[str] = ()) -> str:
    """Show the results on the flow run's page, and write the report to `key` in the store. Returns its location."""
    with Renderer() as renderer:
        publish_results(findings, renderer, f"{store.url}/tables", f"{store.url}/{key}", remarks)
        write_report(findings, renderer, store, key)
    return f"{store.url}/{key}"


@flow_task("publish results")
def publish_results(findings: Findings, renderer: Renderer, tables: str, report: str, remarks: Sequence[str]) -> None:
    """Make three artifacts: the comparison, where the results are, and the loss curves."""
    from tinygpt.reports.charts import loss_curves_chart

    key = slug(findings.selection.title).lower().replace("_", "-")
    verdicts = "\n\n".join([as_markdown(findings.comparison), *remarks])
    places = f"Tables:\n\n    {tables}\n\nReport:\n\n    {report}\n"
    try:
        create_markdown_artifact(verdicts, f"{key}-comparison", "Comparison")
        create_markdown_artifact(places, f"{key}-results", "Where the results are")
        if svg := renderer.draw(loss_curves_chart(findings.selection)):
            image = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
            create_image_artifact(image, f"{key}-loss-curves", "Loss curves")
    except httpx.HTTPError:
        _log.warning("the Prefect server does not answer, so its page for this flow run lacks the results")


@flow_task("write report")
def write_report(findings: Findings, renderer: Renderer, store: Store, key: str) -> None:
    store_report(findings.selection, findings.comparison, renderer, store, key)
