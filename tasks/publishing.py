"""The report, and what a flow run's page shows. A server that fails here costs no result."""

import base64
import contextvars
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.prefect_server.page_log import in_form_words, is_deployed
from tinygpt.prefect_server.report_link import label_report, log_report_link
from tinygpt.reports.html.renderer import Renderer
from tinygpt.reports.text.comparison import as_markdown
from tinygpt.reports.text.ideas import record_table
from tinygpt.reports.text.terminal import markdown_page
from tinygpt.store.store import Store
from tinygpt.sweeps.loop import Step, store_report
from tinygpt.sweeps.state import SweepState
from tinygpt.system.store_paths import slug
from tinygpt.tasks.showing import run_step

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 3


@contextmanager
def progress_artifact(state: SweepState) -> Iterator[None]:
    """Show a progress bar on the flow run's page. A thread updates it, so that a slow server holds up no run."""
    log_report_link("Once the sweep has finished, its report opens from")
    done = threading.Event()

    def follow() -> None:
        artifact, last = _earlier_progress() or create_progress_artifact(0, description="Runs"), False
        while not last:
            last = done.wait(_PROGRESS_SECONDS)
            with suppress(httpx.HTTPError, RuntimeError):  # The sweep may change its counts while they are read.
                description = "\n\n".join(_counts(state))
                update_progress_artifact(artifact, round(100 * state.progress.share), description)  # type: ignore[arg-type]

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
        get_run_logger().info("%s", " ".join(_counts(state)))


def _earlier_progress() -> UUID | None:
    """The progress bar from before a pause."""
    if not is_deployed():
        return None
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run.id]}, "type": {"any_": ["progress"]}})
    with get_client(sync_client=True) as client:
        return next((it.id for it in client.read_artifacts(artifact_filter=wanted)), None)


def _counts(state: SweepState) -> list[str]:
    """In short phrases, since an artifact's card cuts a long line."""
    counts = state.summary()
    left = counts.planned - counts.trained - counts.reused - counts.failed
    return [
        *([f"Night of {state.plan.night}:"] if state.plan.night else []),
        f"{counts.planned} planned: {counts.trained} trained, {counts.reused} reused,",
        f"{counts.diverged} diverged, {counts.failed} failed" + f", {left} unfinished" * bool(left),
    ]


def publish(selection: Selection, comparison: Comparison, store: Store, key: str, remarks: Sequence[str] = ()) -> None:
    """Write the report to `key` in the store, and show the results on the flow run's page."""
    with Renderer() as renderer:
        results = selection, comparison, renderer, store, key
        run_step(Step("write report", partial(store_report, *results)))
        run_step(Step("publish results", partial(_make_artifacts, *results, remarks)))


def _make_artifacts(
    selection: Selection, comparison: Comparison, renderer: Renderer, store: Store, report: str, remarks: Sequence[str]
) -> None:
    """The comparison, where the results are, and the loss curves."""
    from tinygpt.reports.html.charts import loss_curves_chart

    key = slug(selection.title).lower().replace("_", "-")
    headlines, notes = (tuple(map(in_form_words, it)) for it in (comparison.headlines, comparison.notes))
    worded = replace(comparison, headlines=headlines, notes=notes)
    records = (markdown_page([record_table(study)]) for study in selection.studies)
    verdicts = "\n\n".join([*records, as_markdown(worded), *remarks])
    places = f"Tables:\n\n    {store.url}/tables\n\nReport:\n\n    {store.url}/{report}\n"
    try:
        create_markdown_artifact(verdicts, f"{key}-comparison", "Comparison")
        label_report(store.url, report)
        link = f"[Open the report]({path})\n\n" if (path := log_report_link("Open the report:")) else ""
        create_markdown_artifact(link + places, f"{key}-results", "Where the results are")
        if svg := renderer.draw(loss_curves_chart(selection, comparison)):
            # As Markdown, since the page of an image artifact also prints its URL.
            image = f"![Loss curves](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"
            create_markdown_artifact(image, f"{key}-loss-curves", "Loss curves")
    except httpx.HTTPError:
        _log.warning("the Prefect server does not answer, so its page for this flow run lacks the results")
