"""Runs on examples: what each engine scores and differentiates, the figures of a run, and resuming."""

import json
import math
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.examples import chance
from tinygpt.engines.registry import make_engine
from tinygpt.models.build import restore_model
from tinygpt.models.source import model_source
from tinygpt.system.errors import InputError
from tinygpt.training.checks import check_dataset
from tinygpt.training.evaluation import accuracies_on
from tinygpt.training.loop import Stopped, run

IDEA = """
import torch
import torch.nn.functional as F

def smoothed(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)

def focal(logits, targets):
    each = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (each * (1 - (-each).exp())).sum() / (targets != -100).sum()

def gathered(logits, targets):
    return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean()

def weighted(logits, targets):
    each = torch.linspace(1, 2, logits.shape[-1])[targets] * logits.logsumexp(-1)
    return each.mean()

def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr)
"""
PLAIN = {"model.residual_init": "plain", "model.head_init": "plain", "optimizer.epsilon": 1e-3}
PLAIN |= {"training.batch_size": 5, "optimizer.kind": "adamw"}


@pytest.fixture
def chats(prepared):
    """Examples with different numbers of scored targets."""
    turns = [[{"role": "user", "content": f"{n}"}, {"role": "gpt", "content": "é" * (n % 7) + "."}] for n in range(90)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": it}) + "\n" for it in turns))
    Path("idea.py").write_text(IDEA)
    return lambda settings, **data: prepared("chats.jsonl", 37, PLAIN | settings, **data)


@pytest.mark.parametrize(
    "changes",
    [
        {"training.batches": "random"},
        {"training.batches": "sequential", "training.batch_size": 64},
        {"training.loss": "idea.py:smoothed"},
        {"training.loss": "idea.py:focal"},
        {"optimizer.kind": "idea.py:sgd"},
    ],
    ids=str,
)
def test_the_kernels_train_as_pytorch_does(chats, changes):
    settings, dataset = chats(changes)
    vocabulary, rates, starts = dataset.tokenizer.vocabulary, np.full(4, 0.01), np.arange(len(dataset.validation))
    ours, theirs = (make_engine(settings.model_copy(update={"engine": it}), vocabulary, 0) for it in ("fused", "torch"))
    found, expected = (it.advance(dataset.training, rates) for it in (ours, theirs))
    assert found.windows.tolist() == expected.windows.tolist()
    np.testing.assert_allclose(found.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(found.metrics["gradient_norm"], expected.metrics["gradient_norm"], rtol=1e-3)
    losses = ours.token_losses(dataset.validation, starts)
    np.testing.assert_allclose(losses, theirs.token_losses(dataset.validation, starts), atol=2e-4)
    assert ((losses == 0) == (dataset.validation[:, 1] == -100)).all()


@pytest.mark.parametrize(("engine", "tokenizer"), [("fused", "bytes"), ("torch", "characters")])
def test_a_runs_figures_count_scored_targets_alone(chats, engine, tokenizer):
    settings, dataset = chats({"engine": engine, "training.steps": 40}, tokenizer=tokenizer)
    outcome = run(settings, dataset)
    weights = read_checkpoint(outcome.files["checkpoint.safetensors"], "it").weights
    model = restore_model(settings.model, dataset.tokenizer.vocabulary, settings.context, weights)
    inputs, targets = torch.tensor(dataset.validation).long().unbind(1)
    logits, is_scored = model(inputs).detach(), targets >= 0
    nats, is_right = (
        F.cross_entropy(logits[is_scored], targets[is_scored], reduction="none"),
        logits.argmax(-1) == targets,
    )
    size = len(dataset.tokenizer.decode(targets[is_scored].tolist()).encode())
    assert outcome.figures.validation_loss == pytest.approx(nats.mean().item(), abs=1e-5)
    assert outcome.figures.bits_per_byte == pytest.approx(nats.sum().item() / size / math.log(2), abs=1e-5)
    final = {name: its.get("validation") for name, its in outcome.final_metrics.items()}
    assert 0 < final["accuracy"] == pytest.approx(is_right[is_scored].double().mean().item())
    assert final["exact_match"] == pytest.approx((is_right | ~is_scored).all(1).double().mean().item())
    assert [it.step for it in outcome.metric_curves if it[1:3] == ("training", "accuracy")] == list(range(0, 41, 4))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_run_that_is_stopped_often_ends_as_an_unbroken_one(prepared, engine):
    settings, dataset = prepared("task:copy", 16, {"engine": engine, "training.steps": 20}, examples=50)
    whole, states, outcome = run(settings, dataset), [None], None
    while outcome is None:
        calls = count()
        try:
            outcome = run(
                settings,
                dataset,
                resume=states[-1],
                save_state=states.append,
                should_stop=lambda: next(calls) == 5 + len(states) // 9 * 99,  # noqa: B023
            )
        except Stopped:
            continue
    assert len(states) > 2
    assert (outcome.files, outcome.curve, outcome.metric_curves) == (whole.files, whole.curve, whole.metric_curves)


def test_accuracies_and_chance_by_hand():
    examples = np.array([[[1, 2], [1, 2]], [[1, 2], [1, 2]], [[3, 1], [-100, 1]], [[1, 0], [1, 3]]])
    copying = SimpleNamespace(logits=lambda inputs, first: np.eye(4)[inputs[:, first:]])
    assert accuracies_on(copying, examples, 4) == {"accuracy": 6 / 7, "exact_match": 3 / 4}
    assert chance(examples, examples) == {"accuracy": 4 / 7, "exact_match": 2 / 4}


def test_code_that_would_mistake_examples_is_refused(chats, prepared):
    for name, message in [("gathered", "not scored is -100"), ("weighted", "counts targets that are not scored")]:
        with pytest.raises(InputError, match=message):
            check_dataset(*chats({"training.loss": f"idea.py:{name}"}, tokenizer="bytes"), "chats")
    source = model_source(chats({})[0].model).replace("return self.head(", "logits = self.head(")
    Path("model.py").write_text(source + '        return {"logits": logits, "metrics": {"accuracy": x.mean()}}\n')
    with pytest.raises(InputError, match="returns accuracy, which tinygpt measures"):
        check_dataset(*prepared("task:copy", 8, {"model.kind": "model.py:Net", "engine": "torch"}), "copy")


def test_the_split_of_a_text_leaves_examples_alone(chats):
    (_, plain), (_, striped) = chats({}), chats({}, split="interleaved", stripes=7)
    assert np.array_equal(plain.training, striped.training) and np.array_equal(plain.validation, striped.validation)
