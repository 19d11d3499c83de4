"""Compare and draw a stored sweep again."""

from tinygpt.analysis.comparison import compare
from tinygpt.analysis.results import find_plans, select_plans
from tinygpt.flows import parameters as p
from tinygpt.flows.serving import served_flow
from tinygpt.store.store import Store
from tinygpt.tasks.gathering import Findings, write_report
from tinygpt.tasks.publishing import publish_results


@served_flow
def report(sweep: p.Sweep = None, store: p.StoreLocation = None) -> str:
    """Show a sweep's comparison and loss curves, and write its report into the store. A name pools its nights."""
    opened = Store.existing(store)
    plans = find_plans(opened, [sweep.strip()] if sweep else [])
    selection = select_plans(opened, plans)
    findings = Findings(selection, compare(selection))
    location = write_report(findings, opened, plans[-1].sweep_id)
    publish_results(findings, opened.url, location)
    return location
