"""What a flow run's page shows. Prefect only shows results, so a server that fails here costs none."""

import base64
import contextvars
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect import task
from prefect.artifacts import (
    create_image_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE

from tinygpt.reports.comparison_text import as_markdown
from tinygpt.sweeps.planning import slug
from tinygpt.sweeps.progress import Progress
from tinygpt.tasks.gathering import Findings

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 3


@contextmanager
def progress_artifact(progress: Progress) -> Iterator[None]:
    """Kept current by a thread of its own, so that a slow server holds up no run."""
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


@task(task_run_name="publish results", cache_policy=NO_CACHE, persist_result=False)
def publish_results(findings: Findings, store: str, report: str, remarks: list[str] | None = None) -> None:
    """The comparison, the loss curves, and where the results are."""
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
