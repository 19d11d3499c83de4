"""Compare and draw a stored sweep again."""

from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import tinygpt_flow
from tinygpt.store.store import Store
from tinygpt.tasks.comparing import compare_groups
from tinygpt.tasks.publishing import publish


@tinygpt_flow
def report(sweep: form.Sweep = None, store: form.StoreLocation = None) -> str:
    """Show a sweep's comparison and loss curves, and write its report into the store. A name pools its nights."""
    opened = Store.existing(store)
    findings = compare_groups(opened, sweep.strip() if sweep else None)
    return publish(findings, opened, findings.selection.members["sweep_id"][-1])
