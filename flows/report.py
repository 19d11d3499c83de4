"""Compare and draw a stored sweep again."""

from tinygpt.analysis.comparison import select_and_compare
from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import served_flow
from tinygpt.store.store import Store
from tinygpt.tasks.gathering import Findings, write_report
from tinygpt.tasks.publishing import publish_results


@served_flow
def report(sweep: form.Sweep = None, store: form.StoreLocation = None) -> str:
    """Show a sweep's comparison and loss curves, and write its report into the store. A name pools its nights."""
    opened = Store.existing(store)
    findings = Findings(*select_and_compare(opened, sweep.strip() if sweep else None))
    location = write_report(findings, opened, findings.selection.members["sweep_id"][-1])
    publish_results(findings, opened.url, location)
    return location
