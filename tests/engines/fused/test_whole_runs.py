"""Whole runs on the fused engine: without PyTorch, and continued from either engine's checkpoint."""

import subprocess
import sys

import numpy as np
import pytest

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer
from tinygpt.engines.registry import choose_engine, make_engine
from tinygpt.settings.layers import parse_assignments
from tinygpt.settings.resolve import resolve
from tinygpt.training.parents import start_from
from tinygpt.training.sample import sample

SMALL = "context=8 training.steps=5 training.batch_size=4 evaluation.windows=8 audit.windows=2 generation.tokens=20"

COMMANDS = """
import sys
from tinygpt.cli.main import main

corpus, first, second, *options = sys.argv[1:]
for sys.argv[1:] in (
    ["train", "--corpus", corpus, "--output", first, *options],
    ["audit", first, "--corpus", corpus],
    ["train", "--corpus", corpus, "--from", first, "--output", second],
):
    try:
        main()
    except SystemExit as end:
        assert not end.code, sys.argv
assert not {"torch", "numba"} & set(sys.modules)
"""


def settings_of(changes):
    return choose_engine(resolve([parse_assignments(f"{SMALL} {changes}".split())]))


@pytest.mark.parametrize(("recipe", "suffix"), [("speedrun", "safetensors"), ("leanexe", "json")])
def test_training_sampling_auditing_and_continuing_never_import_pytorch(recipe, suffix, tmp_path):
    changes = f"{SMALL} recipe={recipe} engine=fused generation.enabled=true evaluation.predictions=true"
    options = [word for change in changes.split() for word in ("--set", change)]
    outputs = [tmp_path / f"{name}.{suffix}" for name in ("first", "second")]
    done = subprocess.run([sys.executable, "-c", COMMANDS, "builtin:prose", *outputs, *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert all(output.is_file() for output in outputs)


@pytest.mark.parametrize(
    "recipe", ["speedrun", *(f"{it} context=100 generation.tokens=110" for it in ("leanexe", "char-gpt-tiny"))]
)
def test_the_sample_is_the_one_that_pytorch_draws(recipe, text):
    settings = settings_of(f"recipe={recipe} engine=fused generation.prompt=the")
    engine = make_engine(settings, 256, 0)
    engine.advance(text, np.full(30, 0.01))
    runs = (settings, settings.model_copy(update={"engine": "torch"}))
    found, expected = (sample(Checkpoint(run, ByteTokenizer(), engine.weights())) for run in runs)
    assert found == expected
    assert len(found) > 15


@pytest.mark.parametrize(("before", "after"), [("torch", "fused"), ("fused", "torch"), ("fused", "fused")])
@pytest.mark.parametrize(
    ("batches", "size"), [("sequential", 4), ("shuffled", 4), ("random", 4), ("random", 208), ("random", 150)]
)
def test_the_optimizer_and_the_batches_continue_from_either_engine(before, after, batches, size, text):
    changes = "recipe=speedrun precision=float32 model.width=16 optimizer.epsilon=1e-4"
    changes += f" training.batches={batches} training.batch_size={size}"  # 3 × 208 draws use up the generator's words.
    old, new = (settings_of(f"{changes} engine={name}") for name in (before, after))
    tokens, rates = text, np.full(3, 1e-3)
    parent, child = make_engine(old, 256, 0), make_engine(new, 256, 1)
    parent.advance(tokens, rates)
    assert start_from(Checkpoint(old, ByteTokenizer(), parent.weights(), state=parent.state()), child, new)
    np.testing.assert_allclose(child.advance(tokens, rates)[0], parent.advance(tokens, rates)[0], atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        "optimizer.weight_decay=0.1",
        "optimizer.kind=adamw optimizer.weight_decay=0.3 optimizer.decayed=matrices optimizer.clip=0.5",
        "optimizer.kind=adamw optimizer.weight_decay=0.3 optimizer.clip=1000",
    ],
)
def test_the_leanexe_kernel_decays_and_clips_as_the_torch_engine_does(changes, text):
    ours, theirs = (make_engine(settings_of(f"{changes} engine={name}"), 256, 5) for name in ("fused", "torch"))
    found, expected = (engine.advance(text, np.full(10, 0.01)) for engine in (ours, theirs))
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-11)
    np.testing.assert_allclose(found.metrics["gradient_norm"], expected.metrics["gradient_norm"], rtol=1e-9)
    for name, tensor in theirs.weights().items():
        np.testing.assert_allclose(ours.weights()[name], tensor, rtol=0, atol=1e-9, err_msg=name)
    inputs = text[:66].reshape(11, 6)
    np.testing.assert_allclose(ours.logits(inputs, 2), theirs.logits(inputs, 2), rtol=0, atol=1e-8)
