"""Compare and draw a stored sweep again."""

from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import tinygpt_flow
from tinygpt.store.store import Store
from tinygpt.system.store_paths import pooled_report_key, report_key
from tinygpt.tasks.comparing import compare_groups
from tinygpt.tasks.publishing import publish


@tinygpt_flow
def report(sweep: form.Sweep = None, store: form.StoreLocation = None) -> str:
    """Show a sweep's comparison and loss curves, and write its report into the store. A name pools its nights."""
    opened = Store.existing(store)
    name = sweep.strip() if sweep else None
    findings = compare_groups(opened, name)
    # A night's own report shows the nights up to it, so only a single sweep that is no night has its report replaced.
    [(sweep_id, night), *others] = findings.selection.members.select("sweep_id", "night").unique().rows()
    key = pooled_report_key(name or findings.selection.title) if night or others else report_key(sweep_id)
    return publish(findings, opened, key)
