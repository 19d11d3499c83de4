"""Running a sweep from the command line: the dry run, the flow, and what is printed at the end."""

import json
import logging
import os
from dataclasses import asdict

from tinygpt.cli.quiet import quiet_prefect
from tinygpt.cli.sweep_progress import meter
from tinygpt.reports.comparison_text import as_terminal
from tinygpt.sweeps.planning import prepare
from tinygpt.sweeps.request import Request
from tinygpt.sweeps.seeds import format_seeds
from tinygpt.sweeps.state import Summary, SweepState, head_start, label, open_tally, preview
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.system.store_paths import report_key

_log = logging.getLogger(__name__)


def show_plan(request: Request, *, as_json: bool) -> None:
    with prepare(request) as submission:
        ledger = preview(submission)
    missing, plan = set(ledger.missing()), ledger.plan
    diverged = sum(run.status == "diverged" for run in ledger.entries.values())
    summary = Summary(plan.sweep_id, len(ledger.entries), 0, len(ledger.entries) - len(missing), diverged, 0)
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    for group in plan.configurations:
        runs = list(zip(group.seeds, group.run_ids(), strict=True))
        fates = {"train": [s for s, name in runs if name in missing], "reuse": [s for s, n in runs if n not in missing]}
        what = "; ".join(f"{fate} seeds {format_seeds(seeds)}" for fate, seeds in fates.items() if seeds)
        print(f"{label(group)} ({group.settings['engine']}): {what}")
    print(f"\n{plan.sweep_id}: {summary.planned} planned, {len(missing)} to train, {summary.reused} to reuse.")
    if rule := request.rule:
        print(f"Further rounds would add seeds to the groups still undecided, up to {rule.max_seeds} each.")
    print(f"Nothing was written to {submission.store.url}.")


def run_sweep(request: Request, *, as_json: bool) -> None:
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")  # No result is worth a long wait for Prefect.
    with prepare(request) as submission, head_start(submission), quiet_prefect():
        from tinygpt.prefect_server.connection import check_server

        check_server()
        tally = None
        try:
            with open_tally(submission) as tally:
                table = _run_flow(tally)
        except (TinyGPTError, KeyboardInterrupt) as error:
            if tally and as_json and not isinstance(error, InputError):
                print(json.dumps(asdict(tally.summary())))
            if tally:
                _log.warning("Finished runs are kept. Submit the same sweep again to train the rest.")
            raise
        summary, url = tally.summary(), tally.store.url
        if as_json:
            print(json.dumps(asdict(summary)))
        else:
            counts = ", ".join(f"{count} {what}" for what, count in asdict(summary).items() if what != "sweep_id")
            print(f"{table.rstrip()}\n\n{summary.sweep_id}: {counts}")
            print(f"Tables: {url}/tables\nReport: {url}/{report_key(summary.sweep_id)}")
        tally.refuse_failures()


def _run_flow(tally: SweepState) -> str:
    """Returns the comparison. The trainers warm up meanwhile, and Prefect's troubles cost no result."""
    import httpx
    from prefect import State, flow, get_run_logger
    from prefect.states import Cancelled, Failed

    from tinygpt.flows.sweep import publish, train_and_compare
    from tinygpt.prefect_server.flow_runs import server_for_flows
    from tinygpt.tasks.dispatch import open_dispatcher

    tables: list[str] = []
    errors: list[BaseException] = []

    @flow(name="sweep", flow_run_name=tally.plan.sweep_id, persist_result=False)
    def from_command_line() -> State[None] | None:  # With a parameter, Prefect would first import FastAPI.
        get_run_logger().info("%s", tally.plan.command)
        try:
            with open_dispatcher(tally) as crew:
                findings = train_and_compare(tally, crew, meter())
            publish(tally, findings)
            tables.append(as_terminal(findings.comparison))
            tally.refuse_failures()
        except KeyboardInterrupt as interruption:
            errors.append(interruption)
            tally.abandon()  # Before Prefect is told, which can take long.
            return Cancelled(message="Stopped from the terminal.")
        except Exception as error:
            errors.append(error)
            return Failed(message=str(error))
        return None

    try:
        with server_for_flows():
            from_command_line(return_state=True)
    except httpx.HTTPError as error:
        if not tables and not errors:
            raise TinyGPTError(f"the Prefect server failed before training began ({error}). Submit again.") from None
        _log.warning("the Prefect server was lost, so it may show this sweep as running; the store has every result")
    if not tables:
        raise errors[0] if errors else TinyGPTError("the Prefect server did not let the flow start. Submit again.")
    return tables[0]
