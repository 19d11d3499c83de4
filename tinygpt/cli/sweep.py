"""`tinygpt sweep`."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinygpt.cli.options import (
    DaskOption,
    DeviceOption,
    EngineOption,
    JsonOption,
    MaximizeOption,
    RecipeOption,
    SetOption,
    SlurmOption,
    StepsOption,
    StoreOption,
    WorkersOption,
)
from tinygpt.cli.quiet import quiet_prefect
from tinygpt.prefect_server.discovery import may_have_server
from tinygpt.system.errors import InputError, RunsFailed, TinyGPTError

if TYPE_CHECKING:
    from tinygpt.sweeps.loop import Sweep
    from tinygpt.sweeps.spec.request import SweepRequest

_log = logging.getLogger(__name__)


def sweep(
    files: Annotated[
        list[str] | None, Argument(metavar="FILE", help="Sweep files. Later ones override earlier ones.")
    ] = None,
    seeds: Annotated[list[str] | None, Option(metavar="0-15", help="Such as 7, 0-15 or 1,2,10-12.")] = None,
    corpus: Annotated[
        list[str] | None,
        Option(metavar="C", help="A file, folder, glob, URL or name. Repeatable. Default: builtin:prose."),
    ] = None,
    context: Annotated[list[str] | None, Option(metavar="N", help="A context size. Repeatable.")] = None,
    steps: StepsOption = None,
    recipe: RecipeOption = None,
    assignments: SetOption = None,
    name: Annotated[str | None, Option(metavar="N", help="The name to compare by. Default: the file's.")] = None,
    workers: WorkersOption = None,
    engine: EngineOption = None,
    device: DeviceOption = None,
    dask: DaskOption = None,
    slurm: SlurmOption = None,
    until_decided: Annotated[bool, Option("--until-decided", help="Add seeds to undecided groups in rounds.")] = False,
    max_seeds: Annotated[
        int | None, Option(metavar="N", help="With --until-decided: the most seeds for a group.")
    ] = None,
    margin: Annotated[float | None, Option(metavar="M", help="As in compare, and kept as its default.")] = None,
    metric: Annotated[str | None, Option(metavar="M", help="As in compare, and kept as its default.")] = None,
    maximize: MaximizeOption = None,
    baseline: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="As in compare, and kept as its default.")
    ] = None,
    validation: Annotated[
        str | None, Option(metavar="C", help="Validate every run on this text. Every corpus then trains whole.")
    ] = None,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="SOURCE", help="Start from this checkpoint or run, or continue each run of a sweep."),
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="With --from SWEEP: continue only these runs. Repeatable.")
    ] = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="With --from: run the model's code that was stored with it.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be trained and reused. Writes nothing.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a grid of runs, keep them, and compare them.

    Flags override files. Submitting again trains only what is missing.

    \b
    Example:
      tinygpt sweep --corpus builtin:prose --context 4 --context 16 --seeds 0-7
    """
    from tinygpt.sweeps.spec.request import SweepRequest

    if "" in [text.strip() for text in [*(corpus or ()), *(seeds or ())]]:
        raise InputError("--corpus or --seeds was given an empty value. Is a shell variable unset?")
    flags = {
        "name": name,
        "seeds": seeds,
        "corpora": corpus,
        "contexts": [size for text in context or () for size in text.split(",")],
        "training.steps": steps,
        "recipe": recipe,
        "engine": engine,
        "device": device,
        "until_decided": until_decided or None,
        "max_seeds": max_seeds,
        "margin": margin,
        "metric": metric,
        "maximize": maximize,
        "baseline": baseline,
        "validation": validation,
        "start_from": start_from,
        "where": where,
        "trust_code": trust_code or None,
    }
    request = SweepRequest(files or (), flags, assignments, store, workers, dask, slurm=slurm)
    if dry_run:
        from tinygpt.cli.display.dry_run import show_plan

        show_plan(request, as_json=as_json)
    else:
        _submit(request, as_json=as_json)


def _submit(request: "SweepRequest", *, as_json: bool) -> None:
    from tinygpt.cli.display.sweep_progress import print_results, terminal_progress
    from tinygpt.sweeps.loop import Sweep

    sweep, has_results, failure = Sweep(request, terminal_progress()), False, None

    def show_results() -> None:
        nonlocal has_results
        print_results(sweep.comparison, sweep.state.summary(), as_json=as_json)
        has_results = True

    try:
        run_with_flow(sweep, "sweep", show_results)
        sweep.state.raise_if_runs_failed()
    except (TinyGPTError, KeyboardInterrupt) as error:
        if hasattr(sweep, "state") and not has_results:
            if as_json and not isinstance(error, InputError):
                print(json.dumps(asdict(sweep.state.summary())))
            _log.warning("Finished runs are kept. Submit the same sweep again to train the rest.")
        if not isinstance(error, RunsFailed):
            raise
        failure = error
    if not as_json:
        print(f"Tables: {sweep.state.store.url}/tables\nReport: {sweep.state.store.url}/{sweep.report_key}")
    if failure:
        raise failure


def run_with_flow(sweep: "Sweep", flow: str, show_results: Callable[[], None]) -> None:
    """Take a sweep to its end and its report, as a run of the flow of this name if a server can be had."""
    from tinygpt.reports.html.renderer import Renderer
    from tinygpt.sweeps.loop import store_report

    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")  # No result is worth a long wait for Prefect.
    with quiet_prefect(), sweep:
        store = sweep.submission.store  # A mistake is reported before Prefect is imported.
        has_server = _has_working_server()
        sweep.work(until=lambda: sweep.progress.has_begun)
        # A finished sweep is not worth starting a server.
        is_worth_showing = has_server or not (sweep.is_over and sweep.has_current_report())
        if not (is_worth_showing and _run_as_flow(sweep, flow, show_results)):
            sweep.work()
            show_results()
            if not sweep.has_current_report():
                with Renderer() as renderer:
                    store_report(sweep.selection, sweep.comparison, renderer, store, sweep.report_key)


def _has_working_server() -> bool:
    """Raises InputError if one is configured and does not answer."""
    if not may_have_server():
        return False
    from tinygpt.prefect_server.connection import check_server, has_server

    check_server()
    return has_server()


def _run_as_flow(sweep: "Sweep", flow: str, show_results: Callable[[], None]) -> bool:
    """Go on with the sweep while a server boots, and then as a run of that flow. False if that never began."""
    from tinygpt import flows
    from tinygpt.flows.sweep import run_sweep
    from tinygpt.prefect_server.connection import booting_server
    from tinygpt.prefect_server.flow_runs import tinygpt_flow

    has_begun = has_results = False

    def on_results() -> None:
        nonlocal has_results
        show_results()
        has_results = True

    @wraps(getattr(flows, flow).body)
    def go_on(*_: object, **__: object) -> object:
        nonlocal has_begun
        has_begun = True
        return run_sweep(sweep, on_results)

    with booting_server() as is_ready:
        import_module("tinygpt.reports.html.page")  # After the last run, this would leave every other core idle.
        sweep.work(until=is_ready)
        try:
            tinygpt_flow(go_on, sweep.state.plan.sweep_id)(**sweep.flow_parameters())
        except TinyGPTError as error:
            if has_begun:
                raise
            _log.warning("going on without Prefect, so its UI will not show this sweep: %s", error)
    if has_begun and not has_results:
        raise TinyGPTError("the Prefect server ended the flow early. Submit again.")
    return has_begun
