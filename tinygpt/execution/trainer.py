"""A trainer: a long-lived process that trains one run after another, and stores each itself.

It reads requests from its input, and writes events and then a result to its output, each as one line of JSON. It exits
when its input closes, or after a minute without a request.
"""

import json
import os
import platform
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tinygpt.data.datasets import Dataset
from tinygpt.engines.registry import engine_spec, environment, numerics_version
from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.execution.run_inputs import fetch_dataset
from tinygpt.outcomes import Event, Outcome, RunStatus
from tinygpt.settings.identity import experiment_id
from tinygpt.settings.run import Settings
from tinygpt.store import runs
from tinygpt.store.records import Audit, Curve, RunRecord
from tinygpt.store.store import MARKER, Store
from tinygpt.system.errors import DamageError, InputError, StoreError, TinyGPTError
from tinygpt.system.paths import scratch_folder
from tinygpt.system.store_paths import plan_key, record_key
from tinygpt.training import checks
from tinygpt.training.loop import run
from tinygpt.training.resuming import resume_newest

_IDLE_SECONDS = 60

Threads = Callable[[], int]
OnEvent = Callable[[Event], None]


def handle_request(request: RunRequest, scratch: Path, on_event: OnEvent, threads: Threads = lambda: 1) -> RunResult:
    try:
        settings = Settings.model_validate_json(request.settings)
        store = _store(request.store, request.sweep_id)
        if request.replay:
            return _replay(request, settings, store, scratch, on_event, threads)
        return _train(request, settings, store, scratch, on_event, threads)
    except TinyGPTError as error:
        return RunResult(request.run_id, RunStatus.FAILED, str(error), store_failed=isinstance(error, StoreError))
    except Exception as error:  # One run's accident must not end the trainer.
        on_event({"event": "warning", "text": traceback.format_exc()})
        return RunResult(request.run_id, RunStatus.FAILED, f"{type(error).__name__}: {error}")


@cache
def _store(url: str, sweep_id: str) -> Store:
    store = Store(url)
    if store.read(plan_key(sweep_id)) is None:
        raise TinyGPTError(f"the worker on {platform.node()} does not see the sweep in {url}. Use an s3:// store.")
    return store


def _train(
    request: RunRequest, settings: Settings, store: Store, scratch: Path, on_event: OnEvent, threads: Threads
) -> RunResult:
    if (ours := numerics_version(settings)) != request.numerics_version:
        raise TinyGPTError(
            f"the worker on {platform.node()} has numerics version {ours}, not {request.numerics_version}. "
            "Install the same tinygpt everywhere."
        )
    checks.check_device(settings)
    # Another sweep, or an earlier attempt, may have stored the run or a state to resume from.
    present = store.files.list_under([f"runs/{request.run_id}"])
    if (key := record_key(request.run_id)) in present:
        try:
            return _result(RunRecord.from_bytes(store.read(key), key), request)
        except DamageError:
            runs.set_aside(store, request.run_id)
    states = runs.ResumeStates(store, request.run_id, present)
    outcome = _run_from_newest_state(
        settings, fetch_dataset(request, settings, store, scratch), states, on_event, threads
    )
    files = {
        **outcome.files,
        "curve.json": Curve(points=outcome.curve).to_bytes(),
        "audit.json": Audit(ranges=outcome.ranges).to_bytes(),
    }
    record = RunRecord(
        run_id=request.run_id,
        config_id=request.config_id,
        sweep=request.sweep,
        sweep_id=request.sweep_id,
        status=outcome.status,
        corpus=request.corpus,
        corpus_sha256=request.corpus_sha256,
        tokens=request.tokens,
        numerics_version=request.numerics_version,
        settings=settings.model_dump(mode="json"),
        figures=outcome.figures,
        extra=outcome.extra | {"experiment_id": experiment_id(settings, request.corpus_sha256)},
        environment=environment(settings),
        provenance=_provenance(),
        finished_at=datetime.now(UTC),
        files=runs.upload(store, request.run_id, files),
    )
    committed = runs.commit(store, record)
    states.clear()
    if committed is not record:
        return _result(committed, request)
    row_files = {f"runs/{record.run_id}/{record.files[role].name}": files[f"{role}.json"] for role in runs.ROW_FILES}
    row_files[record_key(record.run_id)] = record.to_bytes()
    return replace(_result(record, request), row_files={key: content.decode() for key, content in row_files.items()})


def _run_from_newest_state(
    settings: Settings, dataset: Dataset, states: runs.ResumeStates, on_event: OnEvent, threads: Threads
) -> Outcome:
    def train(resume: bytes | None = None) -> Outcome:
        if resume:
            on_event({"event": "warning", "text": "continuing from its last saved state"})
        return run(settings, dataset, on_event=on_event, resume=resume, save_state=states.save, threads=threads)

    def warn(_: str, error: InputError) -> None:
        on_event({"event": "warning", "text": f"that state cannot be used: {error}"})

    return resume_newest(train, states.newest_first(), warn) or train()


def _result(record: RunRecord, request: RunRequest) -> RunResult:
    figures = record.figures
    detail = f"diverged at step {record.extra.get('diverged_at')}"
    if record.status == RunStatus.COMPLETED:
        split, loss = "validation", figures.validation_loss
        if loss is None:
            split, loss = "training", figures.training_loss
        detail = f"{split} loss {loss:.4f} in {figures.seconds:.1f} s"
    return RunResult(request.run_id, record.status, detail, trained=record.sweep_id == request.sweep_id)


@cache
def _provenance() -> dict[str, str]:
    packages = {name: version(name) for name in ("tinygpt", "numba", "numpy", "torch")}
    return packages | {"python": platform.python_version(), "host": platform.node(), "machine": platform.machine()}


def _replay(
    request: RunRequest, settings: Settings, store: Store, scratch: Path, on_event: OnEvent, threads: Threads
) -> RunResult:
    """Train a stored run again and compare, unless this machine could not be expected to give the same bits."""
    key = record_key(request.run_id)
    record = RunRecord.from_bytes(store.read(key), key)
    if (now := numerics_version(settings)) != record.numerics_version:
        return RunResult(
            request.run_id, RunStatus.SKIPPED, f"the numerics version was {record.numerics_version} and is {now}"
        )
    try:
        checks.check_device(settings)
    except InputError as error:
        return RunResult(request.run_id, RunStatus.SKIPPED, str(error))
    here = environment(settings)
    if changed := sorted(key for key, value in record.environment.items() if here.get(key) != value):
        return RunResult(request.run_id, RunStatus.SKIPPED, f"its environment has changed ({', '.join(changed)})")
    outcome = run(settings, fetch_dataset(request, settings, store, scratch), on_event=on_event, threads=threads)
    then = {"weights": record.extra.get("weights_sha256"), **asdict(record.figures)}
    again = {"weights": outcome.extra.get("weights_sha256"), **asdict(outcome.figures)}
    # The first release counted the bytes of text that needs cleaning otherwise.
    is_recounted = "scored_text" not in record.extra and outcome.extra.get("scored_text", "clean") != "clean"
    exempt = ["seconds", *(["bits_per_byte"] if is_recounted else [])]
    if differing := [name for name in then if then[name] != again[name] and name not in exempt]:
        return RunResult(request.run_id, RunStatus.DRIFTED, f"these differ from the stored run: {', '.join(differing)}")
    return RunResult(request.run_id, RunStatus.REPRODUCED, "the bits match the stored run")


def _warm_up(store: str | None = None, *settings: str) -> None:
    if store:
        Store(store).read(MARKER)
    for text in settings:
        each = Settings.model_validate_json(text)
        engine_spec(each).warm_up(each)


class _Inbox:
    """Reads the parent's messages in a thread, since a new number of threads may arrive during a run."""

    def __init__(self) -> None:
        self.threads = 1
        self._requests = queue.SimpleQueue[RunRequest | None]()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for message in map(json.loads, sys.stdin):
            self.threads = message.get("threads", self.threads)
            if "request" in message:
                self._requests.put(RunRequest(**message["request"]))
        self._requests.put(None)

    def next_request(self) -> RunRequest | None:
        """None once the input has closed, or after a minute without a request."""
        with suppress(queue.Empty):
            return self._requests.get(timeout=_IDLE_SECONDS)
        return None


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.

    def answer(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers)

    inbox = _Inbox()
    with suppress(Exception):  # The run that needs it will meet the error again, and report it.
        _warm_up(*sys.argv[1:])
    with scratch_folder() as scratch:
        while request := inbox.next_request():
            answer({"result": asdict(handle_request(request, scratch, answer, lambda: inbox.threads))})
    os._exit(0)  # Unloading PyTorch or LLVM takes longer than a short run.


if __name__ == "__main__":
    main()
