"""What a trainer does with one request: train the run and store it, or replay it."""

import platform
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.reading.corpora import Corpus
from tinygpt.engines.registry import environment, numerics_version
from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.outcomes import Event, Outcome, RunStatus
from tinygpt.own_code.isolation import isolated
from tinygpt.own_code.loading import allow, is_allowed
from tinygpt.settings.run import Settings
from tinygpt.store import runs
from tinygpt.store.inputs import fetch_code, fetch_corpus, fetch_input, fetch_tokens
from tinygpt.store.records import Audit, Curve, ParentFile, RunRecord
from tinygpt.store.store import Store
from tinygpt.system.errors import DamageError, InputError, StoreError, TinyGPTError
from tinygpt.system.store_paths import is_resume_state, plan_key, record_key
from tinygpt.system.version import RELEASE
from tinygpt.training import checks
from tinygpt.training.history import resume_newest
from tinygpt.training.isolated_run import run_isolated
from tinygpt.training.loop import Stopped

Upload = Callable[[], RunResult]
"""The part of a job that needs no core: it stores the run, if there is one to store, and gives the result."""

_listings = ThreadPoolExecutor(1)


class _AlreadyBegun(Exception):
    """Another sweep, or an earlier attempt, has stored the run or a state to resume from."""


@dataclass(frozen=True)
class Job:
    request: RunRequest
    scratch: Path
    on_event: Callable[[Event], None]
    threads: Callable[[], int] = lambda: 1
    should_stop: Callable[[], bool] = lambda: False

    def train(self) -> Upload:
        """Neither this nor the upload raises, since one run's accident must not end the trainer."""
        try:
            settings = Settings.model_validate_json(self.request.settings)
            store = _store(self.request.store, self.request.sweep_id)
            allow_code(settings, store)
            done = self._replay(settings, store) if self.request.replay else self._train(settings, store)
        except Exception as error:
            if not isinstance(error, Stopped | TinyGPTError):
                self._warn(traceback.format_exc())
            done = self._result_of(error)

        def upload() -> RunResult:
            try:
                return done if isinstance(done, RunResult) else done()
            except Exception as error:
                return self._result_of(error)

        return upload

    def _result_of(self, error: Exception) -> RunResult:
        name = self.request.run_id
        if isinstance(error, Stopped):
            return RunResult(name, RunStatus.CANCELLED)
        if isinstance(error, TinyGPTError):
            return RunResult(name, RunStatus.FAILED, str(error), store_failed=isinstance(error, StoreError))
        return RunResult(name, RunStatus.FAILED, f"{type(error).__name__}: {error}")

    def _warn(self, text: str) -> None:
        self.on_event({"event": "warning", "text": text})

    def _training(self, settings: Settings, store: Store) -> Callable[..., Outcome]:
        """The training loop, with this run's inputs."""
        dataset = fetch_dataset(self.request, store, self.scratch)
        train = partial(run_isolated, settings, *dataset, parent=fetch_parent(self.request, store, self.scratch))
        return partial(train, on_event=self.on_event, threads=self.threads, should_stop=self.should_stop)

    def _train(self, settings: Settings, store: Store) -> RunResult | Upload:
        request, key = self.request, record_key(self.request.run_id)
        if (ours := numerics_version(settings)) != request.numerics_version:
            raise TinyGPTError(
                f"the worker on {platform.node()} has numerics version {ours}, not {request.numerics_version}. "
                "Install the same tinygpt everywhere."
            )
        checks.check_device(settings)
        # The store seldom has anything of the run, so training begins at once, and is given up if the listing differs.
        listing = _listings.submit(store.files.list_under, [f"runs/{request.run_id}"])
        train, states = self._training(settings, store), runs.ResumeStates(store, request.run_id, ())
        store_run = partial(_store_run, request, settings, _environment(settings), store)

        def check_is_new() -> None:
            if any(each == key or is_resume_state(each) for each in listing.result()):
                raise _AlreadyBegun

        def check_if_listed() -> None:
            if listing.done():
                check_is_new()

        def on_event(event: Event) -> None:
            check_if_listed()
            self.on_event(event)

        def save_state(state: bytes) -> None:
            check_is_new()
            states.save(state)

        with suppress(_AlreadyBegun):
            check_if_listed()  # Giving up a user's code ends its process, and the next must import PyTorch again.
            outcome = train(on_event=on_event, save_state=save_state)
            check_is_new()
            return partial(store_run, outcome, states)

        if key in listing.result():
            try:
                return _result(RunRecord.from_bytes(store.read(key), key), request)
            except DamageError:
                runs.set_aside(store, request.run_id)
        states = runs.ResumeStates(store, request.run_id, listing.result())
        return partial(store_run, self._resume(train, states), states)

    def _resume(self, train: Callable[..., Outcome], states: runs.ResumeStates) -> Outcome:
        """Train from the newest state that can be used, or else from the start."""

        def continued(resume: bytes) -> Outcome:
            self._warn("continuing from its last saved state")
            return train(resume=resume, save_state=states.save)

        def warn(_: str, error: InputError) -> None:
            self._warn(f"that state cannot be used: {error}")

        return resume_newest(continued, states.newest_first(), warn) or train(save_state=states.save)

    def _replay(self, settings: Settings, store: Store) -> RunResult:
        """Train a stored run again and compare, unless this machine could not be expected to give the same bits."""
        request, key = self.request, record_key(self.request.run_id)
        record = RunRecord.from_bytes(store.read(key), key)
        if reason := _why_bits_may_differ(record, settings):
            return RunResult(request.run_id, RunStatus.SKIPPED, reason)
        outcome = self._training(settings, store)()
        then = {"weights": record.extra.get("weights_sha256"), **asdict(record.figures)}
        again = {"weights": outcome.extra.get("weights_sha256"), **asdict(outcome.figures)}
        if differing := [name for name in then if then[name] != again[name] and name != "seconds"]:
            return RunResult(
                request.run_id, RunStatus.DRIFTED, f"these differ from the stored run: {', '.join(differing)}"
            )
        return RunResult(request.run_id, RunStatus.REPRODUCED, "the bits match the stored run")


def _why_bits_may_differ(record: RunRecord, settings: Settings) -> str | None:
    if (now := numerics_version(settings)) != record.numerics_version:
        return f"the numerics version was {record.numerics_version} and is {now}"
    try:
        checks.check_device(settings)
    except InputError as error:
        return str(error)
    if settings.device != "cpu" and record.environment.get("deterministic") != "true":
        return "it was not trained with deterministic algorithms"
    here = _environment(settings)
    changed = sorted(key for key, value in record.environment.items() if here.get(key) != value)
    return f"its environment has changed ({', '.join(changed)})" if changed else None


def _environment(settings: Settings) -> dict[str, str]:
    """That of the process that trains. For a user's code, this one need not import PyTorch."""
    return dict(isolated(settings.code_by_kind(), environment, settings))


@cache
def _store(url: str, sweep_id: str) -> Store:
    store = Store(url)
    if store.read(plan_key(sweep_id)) is None:
        raise TinyGPTError(f"the worker on {platform.node()} does not see the sweep in {url}. Use an s3:// store.")
    return store


def _store_run(
    request: RunRequest,
    settings: Settings,
    environment: dict[str, str],
    store: Store,
    outcome: Outcome,
    states: runs.ResumeStates,
) -> RunResult:
    files = {
        **outcome.files,
        "curve.json": Curve(points=outcome.curve, metrics=outcome.metric_curves).to_bytes(),
        "audit.json": Audit(ranges=outcome.ranges).to_bytes(),
    }
    parent = ParentFile(**request.parent) if request.parent else None
    record = RunRecord(
        run_id=request.run_id,
        config_id=request.config_id,
        parent_run_id=parent.run_id if parent else None,
        parent=parent,
        sweep=request.sweep,
        sweep_id=request.sweep_id,
        status=outcome.status,
        corpus=request.corpus,
        corpus_sha256=request.corpus_sha256,
        tokens=request.tokens,
        numerics_version=request.numerics_version,
        settings=settings.model_dump(mode="json"),
        figures=outcome.figures,
        extra=outcome.extra | {"final_metrics": outcome.final_metrics},
        environment=environment,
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


def _result(record: RunRecord, request: RunRequest) -> RunResult:
    figures = record.figures
    detail = f"diverged at step {record.extra.get('diverged_at')}"
    if record.status == RunStatus.COMPLETED:
        split, loss = "validation", figures.validation_loss
        if loss is None:
            split, loss = "training", figures.training_loss
        right = record.extra.get("chance") and record.extra["final_metrics"]["accuracy"]["validation"]
        accuracy = f", accuracy {right:.3f}" if isinstance(right, float) else ""
        detail = f"{split} loss {loss:.4f}{accuracy} in {figures.seconds:.1f} s"
    return RunResult(request.run_id, record.status, detail, trained=record.sweep_id == request.sweep_id)


@cache
def _provenance() -> dict[str, str]:
    packages = {"tinygpt": RELEASE} | {name: version(name) for name in ("numba", "numpy", "torch")}
    return packages | {"python": platform.python_version(), "host": platform.node(), "machine": platform.machine()}


def fetch_dataset(request: RunRequest, store: Store, scratch: Path) -> tuple[Corpus, Path | None]:
    """The corpus, and the file of its tokens unless those are its bytes."""
    folder = Path(request.scratch) if request.scratch else scratch
    corpus = fetch_corpus(store, request.corpus_sha256, folder, request.corpus)
    return corpus, fetch_tokens(store, request.tokens, folder) if request.tokens else None


def allow_code(settings: Settings, store: Store) -> None:
    """The hashes come with the request, from the process that read the user's files. So only that code can run."""
    for code in settings.own_code().values():
        if not is_allowed(code):
            snapshot = fetch_code(store, str(code))
            if others := snapshot.other_versions():
                raise TinyGPTError(f"the worker on {platform.node()} has {', '.join(others)}. Install the same there.")
            allow(snapshot)


def fetch_parent(request: RunRequest, store: Store, scratch: Path) -> Checkpoint | None:
    """The checkpoint that the run starts from, if there is one."""
    if request.parent is None:
        return None
    sha256 = request.parent["sha256"]
    path = fetch_input(store, f"parents/{sha256}", Path(request.scratch or scratch) / sha256)
    return replace(read_checkpoint(path, "to start from"), run_id=request.parent["run_id"])
