"""`tinygpt.train`: one run on this machine, with no server and no store."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.checkpoints.formats import checkpoint_suffix, read_checkpoint
from tinygpt.data.datasets import Dataset, dataset_key, prepare_dataset
from tinygpt.data.reading.corpora import locate
from tinygpt.data.reading.sources import read_for_run, validation_of
from tinygpt.data.warnings import warn_of_data
from tinygpt.engines.registry import engine_spec
from tinygpt.outcomes import Event, Outcome, RunStatus
from tinygpt.settings.identity import identifying_settings
from tinygpt.settings.layers import Layer, flatten, read_layer
from tinygpt.settings.resolve import resolve, warn_of_replaced_values
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.limits import allowed_threads
from tinygpt.system.paths import scratch_folder
from tinygpt.training import parents
from tinygpt.training.checks import check_dataset, check_device, check_memory, resolve_auto, with_fallback
from tinygpt.training.history import DamagedState, resume_newest, run_of_state
from tinygpt.training.isolated_run import run_isolated
from tinygpt.training.loop import Stopped, run
from tinygpt.training.output import Output, finished_outcome
from tinygpt.training.own_code import identified
from tinygpt.training.schedules import passes

Location = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def train(
    corpus: Location,
    output: Location,
    *,
    recipe: Location | None = None,
    steps: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    context: int | None = None,
    engine: str | None = None,
    device: str | None = None,
    validation: Location | None = None,
    config: Location | Sequence[Location] = (),
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    start_from: Location | None = None,
    store: str | None = None,
    trust_code: bool = False,
    callback: Callable[[Event], None] | None = None,
) -> Outcome:
    """Train one model and write its checkpoint to `output`, as `tinygpt train` does.

    `overrides` is `--set` as a dictionary, such as `{"model.width": 64}`, and `start_from` is `--from`.
    `callback` is given each event as a dictionary. Bad input raises InputError before any work starts.
    A run that diverges writes no checkpoint, and returns an outcome whose `status` says so.
    """
    arguments = {
        "recipe": recipe and os.fspath(recipe),
        "seed": seed,
        "context": context,
        "engine": engine,
        "device": device,
        "data.validation": validation and os.fspath(validation),
        "training.steps": steps,
        "training.batch_size": batch_size,
        "optimizer.learning_rate": learning_rate,
    }
    layers = [
        *(read_layer(Path(file)) for file in ([config] if isinstance(config, str | os.PathLike) else config)),
        Layer(flatten(overrides or {}), "overrides"),
        Layer({key: value for key, value in arguments.items() if value is not None}),
    ]
    return train_layers(
        layers,
        corpus,
        output,
        resume=resume,
        start_from=start_from,
        store=store,
        trust_code=trust_code,
        callback=callback,
    )


def train_layers(
    layers: Sequence[Layer],
    corpus: Location,
    output: Location,
    *,
    resume: bool,
    start_from: Location | None,
    store: str | None,
    trust_code: bool,
    callback: Callable[[Event], None] | None,
) -> Outcome:
    """Like `train`, with the settings already read into layers. The command calls this."""
    warn_of_replaced_values(layers)
    parent = None
    if start_from is not None:
        from tinygpt.analysis.best_run import resolve_best
        from tinygpt.training.sources import fetch_parent

        parent = fetch_parent(resolve_best(os.fspath(start_from), store), store, layers, trust_code=trust_code)
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(scratch_folder())
        settings, dataset, files = _prepare(layers, os.fspath(corpus), output, parent, scratch, resume=resume)
        if resume and (done := finished_outcome(files, settings, dataset, parent)):
            return done
        if settings.own_code():
            key = dataset_key(dataset.corpus.sha256, settings, parent.tokenizer if parent else None)
            training = partial(run_isolated, settings, dataset.corpus, scratch / key if key else None)
        else:  # A mapped file stays readable once deleted, so the folder goes now, and a killed run leaves nothing.
            cleanup.close()
            training = partial(run, settings, dataset)
        cores, received = allowed_threads(), cleanup.enter_context(_stop_signals())
        attempt = partial(
            training,
            parent=parent,
            on_event=callback,
            save_state=files.save_state,
            on_kept=files.keep,
            should_stop=lambda: bool(received),
            threads=lambda: cores,
        )
        try:
            outcome = _resumed(attempt, files) if resume else _afresh(attempt, files)
        except Stopped as stopped:
            advice = "" if files.is_stream else " Run the same command with --resume to go on."
            _log.warning("stopped after step %d.%s", stopped.step, advice)
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0]) from None
        if outcome.status == RunStatus.COMPLETED:
            suffix = checkpoint_suffix(settings)
            parent_file = Path(os.path.realpath(os.path.expanduser(start_from))) if start_from else None  # noqa: PTH111
            files.write(outcome.files[f"checkpoint{suffix}"], suffix, parent_file)
        files.drop_states()
    return outcome


def _prepare(
    layers: Sequence[Layer], source: str, output: Location, parent: Checkpoint | None, scratch: Path, *, resume: bool
) -> tuple[Settings, Dataset, Output]:
    """Resolve the settings, tokenize the corpus and check the output. All problems are reported at once."""
    problems = Problems()
    with problems.gather():
        corpus, found = read_for_run(source, layers, scratch, has_tokenizer=parent is not None)
        layers = [*layers, found]
    with problems.gather():
        asked = parents.inherit(parent, layers, None if problems.found else corpus) if parent else resolve(layers)
        settings = resolve_auto(asked)
        with problems.gather():
            check_device(settings)
        if parent:
            parents.check_fit(parent, settings)
    with problems.gather():
        files = _checked_output(output, source, layers)
    problems.check()
    if parent:
        parents.check_unseen(parent, settings, corpus)
    dataset = prepare_dataset(corpus, settings, scratch, parent.tokenizer if parent else None)
    with problems.gather():
        settings = with_fallback(asked, lambda _: dataset.tokenizer.vocabulary)
        check_dataset(settings, dataset, corpus.name)

    if resume:
        settings = _as_begun(files, asked, settings)
    suffix = checkpoint_suffix(settings)
    if settings.checkpoint.keep_state is None:
        checkpoint = settings.checkpoint.model_copy(update={"keep_state": suffix == ".safetensors"})
        settings = settings.model_copy(update={"checkpoint": checkpoint})
    with problems.gather():
        check_memory(settings, dataset)
    problems.check()
    settings = identified(settings, dataset.tokenizer.vocabulary)
    if files.path.suffix in {".json", ".safetensors"} - {suffix}:
        _log.warning("this model's checkpoint is %s, whatever the name %s suggests", suffix[1:], files.name)
    warn_of_data([(settings, dataset, passes(settings, dataset.training_tokens, dataset.tokenizer.vocabulary))])
    return settings, dataset, files


def _checked_output(output: Location, source: str, layers: Sequence[Layer]) -> Output:
    files = Output(output)
    files.check_writable()
    for what, location in {"corpus": locate(source, Path.cwd()), "validation text": validation_of(layers)}.items():
        if location and Path(os.path.realpath(location)) == files.path:
            raise InputError(f"--output {files.name} is the {what}. Choose another file.")
    if files.path.suffix.lower() == ".toml" and files.path.exists():
        raise InputError(f"--output {files.name} would overwrite a file of settings. Choose another file.")
    return files


def _as_begun(files: Output, asked: Settings, chosen: Settings) -> Settings:
    """The settings with the engine and precision that `auto` chose for the run to be resumed, on whatever machine."""
    begun = next(filter(None, (run_of_state(path.read_bytes()) for path in files.saved_states())), None)
    if begun is None and files.path.is_file():
        with suppress(InputError):
            begun = identifying_settings(read_checkpoint(files.path, files.name).settings)
    if begun is None:
        return chosen
    # A description leaves out defaults. The engine's is `auto`, as the original's checkpoints name none.
    then = {"engine": begun.get("engine", chosen.engine), "precision": begun.get("precision", Settings().precision)}
    same = chosen.model_copy(update={key: value for key, value in then.items() if getattr(asked, key) == "auto"})
    return chosen if engine_spec(same).obstacles(same) else same


def _afresh(attempt: Callable[..., Outcome], files: Output) -> Outcome:
    files.start_afresh()
    return attempt()


def _resumed(attempt: Callable[..., Outcome], files: Output) -> Outcome:
    """Train from the newest undamaged resume state, or from step 0 if there is none."""

    def skip_if_damaged(path: str, error: InputError) -> None:
        if not isinstance(error, DamagedState):
            raise InputError(f"cannot resume {files.name}: {error}. To start again, leave out --resume.") from None
        _log.warning("%s is damaged, and is not used", path)

    states = ((str(path), path.read_bytes()) for path in files.saved_states())
    if outcome := resume_newest(attempt, states, skip_if_damaged):
        return outcome
    _log.warning("no state of %s was saved, so it starts from step 0", files.name)
    return _afresh(attempt, files)


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Note Ctrl-C or SIGTERM, so that the run can stop between updates. A second one acts at once."""
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
