"""The one training loop. It decides when to train, evaluate, report and save; an engine does the arithmetic."""

import logging
import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from tinygpt.checkpoints.checkpoint import Arrays, Checkpoint, weights_sha256
from tinygpt.checkpoints.formats import checkpoint_bytes, checkpoint_suffix
from tinygpt.data.datasets import Dataset, scored_text
from tinygpt.engines.interface import Engine, Floats
from tinygpt.engines.registry import environment, make_engine
from tinygpt.models.registry import flops_per_token, model_spec, non_embedding_parameters, parameter_count
from tinygpt.outcomes import Event, LossPoint, MetricPoint, Metrics, Outcome, RunStatus, Split
from tinygpt.own_code.loading import allowed_snapshot
from tinygpt.settings.identity import run_id, stream_seed
from tinygpt.settings.run import Settings
from tinygpt.training import parents
from tinygpt.training.evaluation import accuracies, audit, bits_per_byte, evaluate, predict, validation_metrics
from tinygpt.training.history import History, differences, pack_state, unpack_state
from tinygpt.training.naming import describe_run, name_configuration
from tinygpt.training.responses import record_responses
from tinygpt.training.sample import sample
from tinygpt.training.saving import Packer, StateSaver
from tinygpt.training.schedules import learning_rates, run_length

BATCH_EVENT_STEPS = 500

_log = logging.getLogger(__name__)
_CALL_SECONDS = 0.2
_PROGRESS_SECONDS = 0.4
_MOST_STEPS_PER_CALL = 2**16
_ACCURACY_POINTS, _FEW_EXAMPLES = 10, 64
_STATE_BYTES_PER_PARAMETER = 12  # a weight and two moments


class Stopped(Exception):
    """The run was asked to stop, and has saved its state."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


class _Diverged(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


def run(
    settings: Settings,
    dataset: Dataset,
    *,
    on_event: Callable[[Event], None] | None = None,
    resume: bytes | None = None,
    save_state: Callable[[bytes], None] | None = None,
    should_stop: Callable[[], bool] | None = None,
    on_kept: Callable[[dict[str, bytes]], None] | None = None,
    parent: Checkpoint | None = None,
    threads: Callable[[], int] = lambda: 1,
    on_trained: Callable[[Engine], None] = lambda engine: None,
) -> Outcome:
    """Train one run. Its settings must be checked, with no `auto` left. Divergence is an outcome, not an error.

    `save_state` is called now and then with bytes that can be passed back as `resume`, for a large model in another
    thread.
    `on_kept` is given the newest and best checkpoints whenever they change. `threads` is asked between updates how
    many threads the engine may use, which changes no result. `on_trained` may look at the engine once it is scored.
    Once `should_stop` returns true, the state is saved and Stopped is raised.
    """
    training = _Run(settings, dataset, parent, on_event, save_state, should_stop, on_kept, threads)
    training.begin(resume)
    try:
        training.train()
        on_trained(training.engine)
        return training.complete()
    except _Diverged as diverged:
        return training.outcome({"diverged_at": diverged.step})
    finally:
        if training.saver:  # The caller may now delete the states, so none must arrive later.
            training.saver.close()


class _Run:
    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        parent: Checkpoint | None,
        on_event: Callable[[Event], None] | None,
        save_state: Callable[[bytes], None] | None,
        should_stop: Callable[[], bool] | None,
        on_kept: Callable[[dict[str, bytes]], None] | None,
        threads: Callable[[], int],
    ) -> None:
        self.threads = threads
        self.settings, self.dataset, self.parent = settings, dataset, parent
        self.on_event, self.should_stop, self.on_kept = on_event, should_stop, on_kept
        self.clock = self.reported_at = time.monotonic()
        self.description = describe_run(settings, dataset.corpus.sha256, parent)
        self.length = run_length(settings, dataset.training_tokens, dataset.tokenizer.vocabulary)
        self.parameters = parameter_count(settings.model, dataset.tokenizer.vocabulary, settings.context)
        self.history = History(environment=environment(settings))
        size = _STATE_BYTES_PER_PARAMETER * self.parameters
        self.saver = StateSaver(save_state, settings.checkpoint.save_seconds, size) if save_state else None
        self.latest: Event = {"loss": None, "learning_rate": None}

        # The run is evaluated at every multiple of any of `evaluation_steps`.
        every, training = settings.evaluation.every, settings.training
        self.evaluation_steps = [self.length.epoch if every == "epoch" else every or self.length.steps]
        self.evaluation_steps += [self.length.epoch] if every and training.epochs else []
        # With no evaluations on the way, the accuracies of a few examples are taken at these multiples, for a curve.
        self.accuracy_steps = [-(-self.length.steps // _ACCURACY_POINTS)] if dataset.examples and not every else []
        self.has_epochs = every == "epoch" or training.epochs is not None or training.batches == "sequential"
        # A run that starts from a checkpoint must not draw its parent's batches over again.
        seed = stream_seed(settings.seed, self.description["parent"]) if parent else settings.seed
        self.engine = make_engine(settings, dataset.tokenizer.vocabulary, seed, self.heartbeat)

    def begin(self, resume: bytes | None) -> None:
        """Restore the resume state or load the parent's weights, if there is either, and emit the `start` event."""
        if resume is not None:
            now = self.history.environment
            self.history, state = unpack_state(resume, self.description)
            self.engine.restore(state)
            if self.on_kept:
                self.on_kept(self.history.kept)
            if changes := differences(self.history.environment, now):
                _log.warning("resuming in another environment, so the last bits may differ: %s", changes)
        elif parent := self.parent:
            text = self.dataset.corpus.sha256, self.dataset.training_tokens
            same = text == (parent.corpus_sha256, parent.training_tokens)
            self.history.optimizer_continued = parents.start_from(parent, self.engine, self.settings, is_same_text=same)
        self.emit(
            "start",
            **{key: getattr(self.settings, key) for key in ("recipe", "engine", "device", "precision")},
            parameters=self.parameters,
            vocabulary=self.dataset.tokenizer.vocabulary,
            training_tokens=self.dataset.training_tokens,
            validation_tokens=self.dataset.validation_tokens,
        )

    def train(self) -> None:
        """Train to the last step, and evaluate wherever that is due."""
        history, last = self.history, self.length.steps
        per_call = 1
        while True:
            self.engine.use_threads(self.threads())
            is_due = history.step == last or any(history.step % steps == 0 for steps in self.evaluation_steps)
            if is_due and not history.is_evaluated():
                self.evaluate()
            if not is_due and any(history.step % steps == 0 for steps in self.accuracy_steps):
                self.record_accuracies(most=_FEW_EXAMPLES)
            if history.step == last:
                return
            # One call to the engine makes many updates, but never passes an evaluation or the end of an epoch.
            pauses = [*self.evaluation_steps, *self.accuracy_steps, *([self.length.epoch] if self.has_epochs else [])]
            count = min(per_call, last - history.step, *(pause - history.step % pause for pause in pauses))
            started = time.monotonic()
            self.advance(count)
            # Size the next call to take about _CALL_SECONDS, so that the run can report, save and stop in time.
            affordable = int(count * _CALL_SECONDS / max(time.monotonic() - started, 1e-6))
            per_call = max(1, min(affordable, 8 * per_call, _MOST_STEPS_PER_CALL))
            self.heartbeat()

    def advance(self, count: int) -> None:
        """Make `count` updates. Raises _Diverged at the first loss that is not finite."""
        history = self.history
        rates = learning_rates(self.settings, self.length.schedule, history.step, count)
        losses, windows, metrics = self.engine.advance(self.dataset.training, rates)
        finite = np.isfinite(losses)
        good = count if finite.all() else int(finite.argmin())
        history.tokens_seen += int(windows[:good].sum()) * self.settings.context
        self.record(losses[:good], rates, metrics)
        if good < count:
            raise _Diverged(history.step + 1)

    def record(self, losses: Floats, rates: Floats, metrics: dict[str, Floats]) -> None:
        """Add these updates to the history: the curve's points (about 100 a run) and each epoch's mean loss."""
        history, last = self.history, self.length.steps
        steps = history.step + 1 + np.arange(len(losses))
        on_curve = (steps % max(1, last // 100) == 0) | (steps == 1) | (steps == last)
        for i in np.flatnonzero(on_curve):
            history.curve.append(LossPoint(int(steps[i]), "batch", float(losses[i]), float(rates[i])))
            self.record_metrics(int(steps[i]), "batch", {name: float(it[i]) for name, it in metrics.items()})
        for i in np.flatnonzero((steps % BATCH_EVENT_STEPS == 0) | (steps == last)):
            self.emit("batch", step=int(steps[i]), loss=float(losses[i]), learning_rate=float(rates[i]))
        if not len(losses):
            return
        history.step = int(steps[-1])
        self.latest = {"loss": float(losses[-1]), "learning_rate": float(rates[len(losses) - 1])}
        if self.has_epochs:
            # Summed one by one, so that rounding does not depend on how updates were divided among calls.
            history.epoch_sum = float(np.cumsum(np.append(history.epoch_sum, losses))[-1])
            self.check_finite(history.epoch_sum)
            if history.step % self.length.epoch == 0 or history.step == last:
                mean = history.epoch_sum / (history.step % self.length.epoch or self.length.epoch)
                history.epoch_losses.append(mean)
                history.epoch_sum = 0.0
                is_whole = history.step % self.length.epoch == 0
                self.emit("epoch", epoch=len(history.epoch_losses), loss=mean, whole=is_whole)

    def record_metrics(self, step: int, split: Split, values: dict[str, float]) -> None:
        finite = sorted(name for name, value in values.items() if math.isfinite(value))
        self.history.metric_curves += [MetricPoint(step, split, name, values[name]) for name in finite]

    def record_accuracies(self, *, untrained: bool = False, most: int | None = None) -> dict[str, float]:
        """Returns those on the validation split."""
        found = accuracies(self.engine, self.settings, self.dataset, untrained=untrained, most=most)
        for split, values in found.items():
            self.record_metrics(self.history.step, split, values)
        return found.get("validation", {})

    def evaluate(self) -> None:
        history, step = self.history, self.history.step
        losses = evaluate(self.engine, self.settings, self.dataset, untrained=step == 0)
        self.check_finite(losses.training, losses.validation)
        metrics = validation_metrics(self.engine, self.settings, self.dataset, untrained=step == 0)
        self.record_metrics(step, "validation", metrics)
        right = self.record_accuracies(untrained=step == 0)
        rate = float(learning_rates(self.settings, self.length.schedule, step - 1, 1)[0]) if step else None
        history.curve += [
            LossPoint(step, "training", losses.training, rate),
            LossPoint(step, "validation", losses.validation, rate),
        ]
        self.emit("evaluation", **asdict(losses), **right)
        if step and self.settings.evaluation.predictions:
            text, predicted = predict(self.engine, self.settings, self.dataset, step)
            history.predictions = {"step": step, "text": text, "predicted": predicted}
            self.emit("predictions", **history.predictions)
        if step:
            self.keep()

    def keep(self) -> None:
        """Keep the checkpoint of this evaluation, if it is among the newest or the best."""
        wanted, history, suffix = self.settings.checkpoint, self.history, checkpoint_suffix(self.settings)
        is_best = wanted.keep_best and (best := history.best()) is not None and best.step == history.step
        if not (wanted.keep_newest or is_best):
            return
        content = checkpoint_bytes(self.checkpoint())
        newest = [f"step-{step}{suffix}" for step in history.evaluations() if step][::-1][: wanted.keep_newest]
        files = history.kept | {f"step-{history.step}{suffix}": content}
        if is_best:
            files[f"best{suffix}"] = content
        history.kept = {name: files[name] for name in sorted([*newest, f"best{suffix}"]) if name in files}
        if self.on_kept:
            self.on_kept(history.kept)

    def checkpoint(self) -> Checkpoint:
        evaluations, weights = self.history.evaluations(), self.engine.weights()
        self.check_finite(self.largest_weight(weights))
        config = name_configuration(self.settings, self.dataset, self.description["parent"])
        sizes = self.dataset.tokenizer.vocabulary, self.settings.context
        return Checkpoint(
            self.settings,
            self.dataset.tokenizer,
            weights,
            run_id=run_id(config, self.settings.seed),
            parent=parents.name_of(self.parent) if self.parent else None,
            steps=self.history.step,
            tokens_seen=self.history.tokens_seen,
            corpus_sha256=self.dataset.corpus.sha256,
            corpus_bytes=self.dataset.corpus.size,
            training_tokens=self.dataset.training_tokens,
            loss_before=evaluations[0],
            loss_after=evaluations[self.history.step],
            code={table: allowed_snapshot(code) for table, code in self.settings.own_code().items()},
            responses=record_responses(self.engine.logits, *sizes) if self.settings.model.is_own else None,
        )

    def largest_weight(self, weights: Arrays) -> float:
        model, vocabulary = self.settings.model, self.dataset.tokenizer.vocabulary
        trained = model_spec(model).parameters_among(weights, model, vocabulary, self.settings.context)
        return float(np.max([np.abs(array).max() for array in trained.values()]))

    def complete(self) -> Outcome:
        """Finish a trained run: measure bits per byte and activation ranges, take the sample, and build the outcome."""
        settings, dataset = self.settings, self.dataset
        checkpoint = self.checkpoint()
        assert checkpoint.loss_after
        bits = bits_per_byte(self.engine, settings, dataset, checkpoint.loss_after.validation)
        ranges = audit(self.engine, settings, dataset.tokenizer.vocabulary, dataset.training, self.heartbeat)
        self.check_finite(bits or 0.0, *(end for ends in ranges.values() for end in ends))
        state = self.engine.state() if settings.checkpoint.keep_state else {}
        state = {name: array for name, array in state.items() if name.startswith(("optimizer/", "random/"))}
        if not settings.optimizer.is_own:  # A user's may hold infinities by design.
            self.check_finite(*(float(np.abs(array).max()) for array in state.values()))
        checkpoint = replace(checkpoint, ranges=ranges, state=state)
        extra: dict[str, Any] = {
            "weights_sha256": weights_sha256(checkpoint.weights),
            "largest_weight": self.largest_weight(checkpoint.weights),
        }
        extra |= scored_text(dataset, settings.data)
        if settings.generation.enabled:
            extra["sample"] = sample(checkpoint)
        return self.outcome(extra, checkpoint, bits)

    def outcome(
        self, extra: dict[str, Any], checkpoint: Checkpoint | None = None, bits: float | None = None
    ) -> Outcome:
        """Build the run's outcome. No checkpoint means that it diverged, and it then has no final metrics."""
        history = self.history
        self.count_time()
        before, after = history.evaluations().get(0), checkpoint.loss_after if checkpoint else None
        best = history.best() if checkpoint else None
        if best and self.settings.evaluation.every:
            extra["best_step"] = best.step
        if history.epoch_losses:
            extra["epoch_losses"] = history.epoch_losses
        sizes = self.settings.model, self.dataset.tokenizer.vocabulary, self.settings.context
        extra["flops"] = flops_per_token(*sizes) * history.tokens_seen
        extra["non_embedding_parameters"] = non_embedding_parameters(*sizes)
        extra["passes"] = history.tokens_seen / self.dataset.training_tokens
        if self.dataset.examples:
            extra["chance"] = self.dataset.examples.chance
        if history.predictions:
            extra["predictions"] = history.predictions
        if self.parent:
            extra |= {
                "parent": asdict(parents.name_of(self.parent)),
                "optimizer_continued": history.optimizer_continued,
            }
        metrics = Metrics(
            steps=history.step,
            parameters=self.parameters,
            tokens_seen=history.tokens_seen,
            training_loss_before=before.training if before else None,
            validation_loss_before=before.validation if before else None,
            training_loss=after.training if after else None,
            validation_loss=after.validation if after else None,
            best_validation_loss=best.loss if best else None,
            bits_per_byte=bits,
            seconds=history.seconds,
        )
        if checkpoint is None:
            return Outcome(RunStatus.DIVERGED, metrics, history.curve, {}, history.kept, extra, history.metric_curves)
        files = {f"checkpoint{checkpoint_suffix(self.settings)}": checkpoint_bytes(checkpoint), **history.kept}
        return Outcome(
            RunStatus.COMPLETED, metrics, history.curve, checkpoint.ranges, files, extra, history.metric_curves
        )

    def heartbeat(self) -> None:
        """Report progress, save the resume state or stop, if any is due. Called often, by the engine too."""
        if time.monotonic() - self.reported_at >= _PROGRESS_SECONDS:
            self.reported_at = time.monotonic()
            self.emit("progress", tokens_seen=self.history.tokens_seen, **self.latest)
        stopping = self.should_stop is not None and self.should_stop()
        if self.saver and (stopping or self.saver.is_due()):
            self.saver.save(self.copy_state)
        if stopping:
            if self.saver:
                self.saver.wait()
            raise Stopped(self.history.step)

    def copy_state(self) -> Packer:
        self.count_time()
        return partial(pack_state, self.description, deepcopy(self.history), self.engine.state())

    def emit(self, event: str, **facts: Any) -> None:
        if self.on_event:
            self.on_event({"event": event, "step": self.history.step, "steps": self.length.steps, **facts})

    def check_finite(self, *values: float) -> None:
        if not all(map(math.isfinite, values)):
            raise _Diverged(self.history.step)

    def count_time(self) -> None:
        now = time.monotonic()
        self.history.seconds += now - self.clock
        self.clock = now
