"""Writing a sweep's tables and its report."""

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from tinygpt.analysis.comparison import Comparison
from tinygpt.analysis.selection import Selection
from tinygpt.store.store import Store
from tinygpt.sweeps.state import SweepState
from tinygpt.system.store_paths import report_key


@task(task_run_name="gather tables", cache_policy=NO_CACHE, persist_result=False)
def gather_tables(tally: SweepState) -> None:
    tally.gather()
    get_run_logger().info("The tables are in %s/tables", tally.store.url)


class Findings:
    """A selection and its comparison, as one handle: Prefect would look through their every row for futures."""

    def __init__(self, selection: Selection, comparison: Comparison) -> None:
        self.selection, self.comparison = selection, comparison


@task(task_run_name="write report", cache_policy=NO_CACHE, persist_result=False)
def write_report(findings: Findings, store: Store, sweep_id: str) -> str:
    """Returns where it is."""
    from tinygpt.reports.html_report import render_report

    store.files.write(report_key(sweep_id), render_report(findings.selection, findings.comparison).encode())
    return f"{store.url}/{report_key(sweep_id)}"
