import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.windows import shuffled_starts
from tinygpt.engines.registry import make_engine, numerics_version
from tinygpt.settings.identity import config_id, run_id
from tinygpt.system.errors import InputError
from tinygpt.training.checkpoint_audit import audit_checkpoint
from tinygpt.training.evaluation import bits_per_byte, evaluate
from tinygpt.training.loop import Stopped, run

BUSY = "evaluation.every=5 checkpoint.keep_newest=2 checkpoint.keep_best=true checkpoint.keep_state=true"
VARIANTS = [
    ("leanexe", "optimizer.schedule=cosine"),
    ("leanexe", "engine=torch"),
    ("flax-tinygpt", "model.dropout=0.3"),
    ("char-gpt-tiny", "training.epoch_steps=7"),
    ("speedrun", "precision=bfloat16"),
    ("speedrun-2", "training.batches=shuffled training.batch_size=100"),
    ("leanexe", "training.batches=shuffled training.batch_size=100"),
    ("bdh", "model.neuron_ratio=4 generation.tokens=4"),
]


def timeless(outcome):
    return replace(outcome, figures=replace(outcome.figures, seconds=0))


def checkpoint_of(outcome, stem="checkpoint"):
    [content] = [content for name, content in outcome.files.items() if name.startswith(f"{stem}.")]
    return read_checkpoint(content, stem)


@pytest.mark.parametrize(
    "recipe", ["leanexe", "gpt2-nano", "flax-tinygpt", "char-gpt-tiny", "nanogpt-cpu", "nanogpt-gpu", "speedrun"]
)
def test_every_recipe_learns_and_its_checkpoint_passes_its_audit(job, recipe):
    changes = "training.steps=40 optimizer.learning_rate=0.01 optimizer.warmup_steps=0 generation.tokens=5"
    settings, dataset = job(recipe, changes)
    events = []
    outcome = run(settings, dataset, on_event=events.append)

    figures, checkpoint = outcome.figures, checkpoint_of(outcome)
    assert outcome.status == "completed"
    assert figures.training_loss < figures.training_loss_before - 0.3
    assert (figures.steps, figures.tokens_seen) == (40, 40 * 4 * 8)
    assert figures.parameters == sum(array.size for array in checkpoint.weights.values())
    assert (figures.bits_per_byte is None) == (recipe == "gpt2-nano")
    assert ("sample" in outcome.extra) == settings.generation.enabled
    assert ("predictions" in outcome.extra) == (recipe == "flax-tinygpt")
    assert checkpoint.run_id == run_id(
        config_id(settings, dataset.corpus.sha256, numerics_version(settings)), settings.seed
    )
    assert all(row["matches"] for row in audit_checkpoint(checkpoint, dataset.corpus))
    json.dumps([events, outcome.extra, asdict(figures), outcome.ranges], allow_nan=False)


@pytest.mark.parametrize(("recipe", "changes"), VARIANTS)
def test_resuming_from_any_saved_state_gives_the_same_outcome(job, recipe, changes):
    settings, dataset = job(recipe, f"{BUSY} {changes} checkpoint.save_seconds=1e-9")
    states = []
    whole = timeless(run(settings, dataset, save_state=states.append))
    assert len(states) >= 5
    assert timeless(run(settings, dataset)) == whole
    for state in states[:: len(states) // 5]:
        torch.manual_seed(len(state))
        assert timeless(run(settings, dataset, resume=state)) == whole


def test_a_short_run_saves_no_state_unless_it_is_stopped(job):
    settings, dataset = job("leanexe")
    states = []
    whole = run(settings, dataset, save_state=states.append)
    assert states == []
    with pytest.raises(Stopped):
        run(settings, dataset, save_state=states.append, should_stop=lambda: True)
    assert timeless(run(settings, dataset, resume=states[0])) == timeless(whole)


def test_state_that_is_damaged_or_of_another_run_is_refused(job, tmp_path):
    settings, dataset = job("leanexe")
    states = []
    with pytest.raises(Stopped):
        run(settings, dataset, save_state=states.append, should_stop=lambda: True)
    [state] = states
    for damaged in (b"", state[:-1], state[:5000] + bytes([state[5000] ^ 1]) + state[5001:]):
        with pytest.raises(InputError, match="damaged"):
            run(settings, dataset, resume=damaged)
    with pytest.raises(InputError, match="seed was 17 and is now 3"):
        run(*job("leanexe", "seed=3"), resume=state)
    with pytest.raises(InputError, match="the corpus has changed"):
        run(*job("leanexe", corpus="builtin:prose"), resume=state)


@pytest.mark.parametrize("recipe", ["leanexe", "flax-tinygpt"])
def test_evaluating_and_saving_never_change_the_weights(job, recipe):
    plain = run(*job(recipe, "evaluation.every=none checkpoint.keep_newest=0"))
    busy = run(*job(recipe, f"{BUSY} audit.windows=9 generation.enabled=true generation.tokens=3"))
    assert busy.extra["weights_sha256"] == plain.extra["weights_sha256"]
    assert [point.step for point in busy.curve if point.split == "validation"] == [0, 5, 10, 12]


def test_the_callers_random_stream_is_neither_read_nor_moved(job):
    settings, dataset = job("flax-tinygpt")
    before = torch.get_rng_state()
    quiet = run(settings, dataset)
    assert torch.equal(torch.get_rng_state(), before)
    assert timeless(run(settings, dataset, on_event=lambda _: torch.rand(3))) == timeless(quiet)


def test_separate_streams_keep_the_batches_whatever_the_model(job):
    def batch_stream(changes):
        outcome = run(*job("flax-tinygpt", f"checkpoint.keep_state=true {changes}"))
        return checkpoint_of(outcome).state["random/twister"].tobytes()

    assert batch_stream("") == batch_stream("model.layers=2 model.dropout=0") != batch_stream(f"seed={2**32}")


def test_dropout_changes_training(job):
    hashes = {run(*job("flax-tinygpt", f"model.dropout={p}")).extra["weights_sha256"] for p in (0, 0.1)}
    assert len(hashes) == 2


def test_the_newest_and_the_best_checkpoints_are_kept(job):
    overfit = "training.steps=120 evaluation.every=10 optimizer.learning_rate=0.03 data.training_share=0.02"
    outcome = run(*job("speedrun", f"{overfit} checkpoint.keep_newest=2 checkpoint.keep_best=true"))
    assert {name.partition(".")[0] for name in outcome.files} == {"checkpoint", "best", "step-110", "step-120"}
    best = checkpoint_of(outcome, "best")
    assert best.steps == outcome.extra["best_step"] < 120
    assert best.loss_after.validation == outcome.figures.best_validation_loss < outcome.figures.validation_loss


def test_a_step_limit_stops_without_shortening_the_schedule(job):
    cosine = "optimizer.schedule=cosine evaluation.every=5 checkpoint.keep_newest=3"
    whole, cut = run(*job("leanexe", cosine)), run(*job("leanexe", f"{cosine} training.max_steps=5"))
    assert cut.curve == [point for point in whole.curve if point.step <= 5]
    assert checkpoint_of(cut).steps == 5
    np.testing.assert_equal(checkpoint_of(cut).weights, checkpoint_of(whole, "step-5").weights)


def test_a_sequential_epoch_reads_each_window_once(job):
    settings, dataset = job("char-gpt-tiny", "training.epochs=2 training.batch_size=100 generation.enabled=false")
    windows = (len(dataset.training) - 1) // 8
    assert windows % 100
    epoch = math.ceil(windows / 100)
    outcome = run(settings, dataset)
    assert (outcome.figures.steps, outcome.figures.tokens_seen) == (2 * epoch, 2 * windows * 8)
    losses = [point.loss for point in outcome.curve if point.split == "batch"]
    assert outcome.extra["epoch_losses"] == pytest.approx([np.mean(losses[:epoch]), np.mean(losses[epoch:])])
    untrained = make_engine(settings, dataset.tokenizer.vocabulary, settings.seed)
    assert losses[0] == pytest.approx(untrained.loss(dataset.training, np.arange(100) * 8))


@pytest.fixture
def read(monkeypatch):
    """The starts of the windows that either engine trains on."""
    found = []

    def recorded(*arguments):
        found.extend(starts := shuffled_starts(*arguments))
        return starts

    monkeypatch.setattr("tinygpt.data.windows.shuffled_starts", recorded)
    return found


SHUFFLED = "training.batches=shuffled training.batch_size=100 precision=float32 checkpoint.keep_state=true"


@pytest.mark.parametrize("streams", ["separate", "single"])
def test_shuffled_batches_are_whole_and_the_same_on_both_engines(job, read, streams):
    orders = []
    for changes in ("engine=fused", "engine=torch", "seed=1", "model.width=8"):
        settings, dataset = job("speedrun-2", f"{SHUFFLED} training.streams={streams} training.steps=14 {changes}")
        assert run(settings, dataset).figures.tokens_seen == 14 * 100 * 8
        windows = list(range(0, len(dataset.training) - 8, 8))
        assert sorted(read[: len(windows)]) == sorted(read[len(windows) : 2 * len(windows)]) == windows
        orders.append(read.copy())
        read.clear()
    assert [order == orders[0] for order in orders] == [True, True, False, streams == "separate"]


def test_a_continued_run_goes_on_with_its_shuffled_pass_unless_its_windows_are_others(job, read):
    run(*job("speedrun-2", f"{SHUFFLED} training.steps=15"))
    whole = read.copy()
    parent = checkpoint_of(run(*job("speedrun-2", f"{SHUFFLED} training.steps=3")))
    read.clear()
    run(*job("speedrun-2", SHUFFLED), parent=parent)
    assert read == whole[300:]
    for changes in ("context=7", "data.training_share=0.95"):
        read.clear()
        settings, dataset = job("speedrun-2", f"{SHUFFLED} {changes}")
        run(settings, dataset, parent=parent)
        windows = list(range(0, len(dataset.training) - settings.context, settings.context))
        assert sorted(read[: len(windows)]) == windows


@pytest.mark.parametrize("steps", [1, 199, 200, 4001])
def test_the_curve_is_dense_enough_and_bounded(job, steps):
    points = [p.step for p in run(*job("leanexe", f"training.steps={steps}")).curve if p.split == "batch"]
    assert points[-1] == steps
    assert len(points) <= 200
    assert np.diff([0, *points]).max() <= max(1, steps / 100)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_divergence_is_an_outcome_with_no_checkpoint_and_no_final_figures(job, engine):
    outcome = run(*job("leanexe", f"engine={engine} optimizer.schedule=noam optimizer.learning_rate=1e200"))
    assert (outcome.status, outcome.extra["diverged_at"], outcome.figures.steps) == ("diverged", 2, 1)
    assert outcome.files == {}
    assert outcome.figures.validation_loss is outcome.figures.best_validation_loss is None
    json.dumps([outcome.curve, asdict(outcome.figures)], allow_nan=False)


@pytest.mark.parametrize("changes", ["", "context=1", "context=7 evaluation.overlap=false evaluation.windows=999"])
def test_bits_per_byte_scores_each_validation_byte_once(job, changes):
    settings, dataset = job("leanexe", changes)
    engine = make_engine(settings, 256, 0)
    weights = engine.weights()
    bias = np.random.default_rng(0).normal(size=256)
    engine.load_weights(weights | {"head": 0 * weights["head"], "head_bias": bias})
    expected = np.mean(np.log(np.exp(bias).sum()) - bias[dataset.validation]) / math.log(2)
    validation = evaluate(engine, settings, dataset).validation
    assert bits_per_byte(engine, settings, dataset, validation) == pytest.approx(expected, abs=1e-12)


def test_bits_per_byte_counts_bytes_and_not_characters(job, tmp_path):
    (tmp_path / "han.txt").write_text("天地玄黃" * 100, encoding="utf-8")
    settings, dataset = job("speedrun", "model.head_init=zero", corpus=tmp_path / "han.txt")
    uniform = make_engine(settings, 4, 0)  # two bits a character, of three bytes
    assert bits_per_byte(uniform, settings, dataset, math.log(4)) == pytest.approx(2 / 3)
