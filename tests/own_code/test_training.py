"""A user's model and optimizer in the training loop, in checkpoints and in sampling."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import tinygpt
from tests.conftest import ROOT
from tests.own_code.conftest import BODY_LINE
from tinygpt.api.load import TrainedModel
from tinygpt.checkpoints.formats import checkpoint_bytes, read_checkpoint
from tinygpt.engines.registry import make_engine
from tinygpt.models.registry import layers
from tinygpt.outcomes import RunStatus
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.training.checkpoint_audit import audit_checkpoint
from tinygpt.training.loop import run

EXAMPLES = ROOT / "examples"
AWKWARD = """
import random
import numpy as np
import torch
from torch import nn

class Clock:
    now = 0

class Net(nn.Module):
    "Tied weights, buffers of every sort, a frozen weight, and draws from every global generator."
    def __init__(self, vocabulary, context):
        super().__init__()
        self.token, self.head, self.drop = nn.Embedding(vocabulary, 6), nn.Linear(6, vocabulary), nn.Dropout(0.3)
        self.head.weight = self.token.weight
        self.position = nn.Parameter(torch.tensor(np.random.randn(context, 6)) * random.random(), requires_grad=False)
        self.register_buffer("mask", torch.full((context, context), -torch.inf).triu(1))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("keep", torch.ones(6, dtype=torch.bool))
        self.clocks = [Clock()]
        self.unchanged = torch.compiler.disable(nn.Identity()), {1}, torch.float32

    def forward(self, tokens):
        x = self.drop(self.token(tokens.view(-1)).view(len(tokens), -1, 6) + self.position) * self.keep
        if self.training:
            x = self.unchanged[0](x)
            self.calls += 1
            self.steps = getattr(self, "steps", 0) + 1
            self.clocks[0].now += 1
            x = x + 0.1 * (self.steps + self.clocks[0].now)
            x = x * (1 + random.random() + np.random.rand())
        return self.head((x @ x.mT + self.mask).softmax(-1) @ x / (1 + self.calls))

class Rule(torch.optim.Optimizer):
    "State that PyTorch's own loading would cast or mangle."
    def __init__(self, parameters, lr):
        first, *rest = parameters
        super().__init__([{"params": [first], "lr": lr / 2}, {"params": rest}], {"lr": lr, "updates": 0})
        self.slow = {weight: weight.detach().clone() for weight in rest}

    @torch.no_grad()
    def step(self):
        for weight, slow in self.slow.items():
            weight.copy_(slow.lerp_(weight, 0.5))
        for group in self.param_groups:
            group["updates"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["word"] = state.get("word", "") + "a"
                state["bits"] = state.get("bits", torch.tensor(2**40)) + 1
                state["past"] = [*state.get("past", [])[-2:], weight.grad.bfloat16()]
                state["norm"] = state.get("norm", np.float32(1)) + np.float32(0.1)
                scale = (state["bits"] % 3 + len(state["word"]) + group["updates"]) / float(state["norm"])
                weight -= group["lr"] * scale * (sum(state["past"]) + 1e-3 * torch.randn_like(weight))

class Pair(torch.optim.Optimizer):
    "Wraps two optimizers, whose groups are replaced when they load a state."
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.both = {"a": torch.optim.Adam(parameters[:1], lr), "b": torch.optim.RMSprop(parameters[1:], lr)}
        self.param_groups = [it.param_groups[0] for it in self.both.values()]

    def step(self):
        self.both["a"].step(), self.both["b"].step()

    def state_dict(self):
        return {name: it.state_dict() for name, it in self.both.items()}

    def load_state_dict(self, state):
        for name, it in self.both.items():
            it.load_state_dict(state[name])

class Modes(torch.optim.Adam):
    "Scores three times the weights that it trains, which does not round-trip exactly."
    is_training = False

    def step(self):
        assert self.is_training
        super().step()

    def train(self):
        self.scale(1 / 3 if self.state and not self.is_training else 1)
        self.is_training = True

    def eval(self):
        self.scale(3 if self.state and self.is_training else 1)
        self.is_training = False

    def scale(self, factor):
        for weight in self.param_groups[0]["params"]:
            weight.data *= factor
"""


def checkpoint_of(outcome):
    return replace(read_checkpoint(outcome.files["checkpoint.safetensors"], "it"), is_trusted=True)


def disturb(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


@pytest.mark.parametrize(
    ("changes", "recipe"),
    [
        ("optimizer.kind=idea.py:Rule", "nanogpt-cpu"),
        ("optimizer.kind=idea.py:Pair", "nanogpt-cpu"),
        ("optimizer.kind=idea.py:Modes", "nanogpt-cpu"),
        ("", "leanexe"),
        (f"model.kind={EXAMPLES}/lstm.py:LSTM model.options.width=8 optimizer.kind=muon", "nanogpt-cpu"),
        (f"model.kind=gpt model.width=8 model.layers=1 optimizer.kind={EXAMPLES}/lion.py:Lion", "nanogpt-cpu"),
        (f"model.kind={EXAMPLES}/experts.py:Net optimizer.kind={EXAMPLES}/schedule_free.py:ScheduleFree", "speedrun-2"),
        ("optimizer.kind=idea.py:Pair optimizer.groups.g.match=*.bias optimizer.groups.g.rate=3", "nanogpt-cpu"),
        ("model.kind=gpt optimizer.kind=torch.optim:RMSprop optimizer.options.momentum=0.5", "leanexe"),
    ],
)
def test_resuming_gives_the_same_checkpoint_whatever_the_global_generators_hold(write, job, changes, recipe):
    write(text=AWKWARD)
    saving = "evaluation.every=2 checkpoint.save_seconds=1e-9 checkpoint.keep_state=true"
    settings, dataset = job(f"{changes} {saving}", recipe)
    states = []
    whole = run(settings, dataset, save_state=states.append)
    assert whole.status == RunStatus.COMPLETED and settings.engine == "torch"
    for number, state in enumerate([None, states[0], states[len(states) // 2]]):
        disturb(number)
        assert run(settings, dataset, resume=state).files == whole.files
        drawn = torch.rand(1), np.random.rand(), random.random()
        disturb(number)
        assert drawn == (torch.rand(1), np.random.rand(), random.random())


@pytest.mark.parametrize(
    ("init", "body"),
    [
        ("self.held = set()", "self.held.add(len(self.held))"),
        ("self.held = __import__('random').Random(0)", "self.held.random()"),
        ("seen = []; self.held = lambda: seen.append(1)", "self.held()"),
    ],
)
def test_a_run_does_not_resume_without_what_could_not_be_saved(write, job, init, body):
    write(init=init, body=body)
    settings, dataset = job("checkpoint.save_seconds=1e-9")
    states = []
    assert run(settings, dataset, save_state=states.append).status == RunStatus.COMPLETED
    with pytest.raises(InputError, match=r"lacks self\.held"):
        run(settings, dataset, resume=states[-1])


def test_an_optimizer_with_two_modes_is_scored_and_saved_at_its_evaluation_weights(write, job):
    write(text=AWKWARD)
    plain = checkpoint_of(run(*job("optimizer.kind=torch.optim:Adam")))
    settings, dataset = job("optimizer.kind=idea.py:Modes evaluation.every=2")
    tripled = checkpoint_of(run(settings, dataset))
    np.testing.assert_equal(tripled.weights["head.bias"], 3 * plain.weights["head.bias"])
    assert all(row["matches"] for row in audit_checkpoint(tripled, dataset.corpus))


def test_a_penalty_is_trained_on_and_never_scored(write, job):
    def trained(penalty):
        write(body=f"return {{'logits': self.head(x), 'penalty': {penalty}}}")
        return run(*job())

    plain, constant, decayed = map(trained, ["None", "100 + 0 * x.sum()", "100 * x.square().mean()"])
    assert plain.curve == constant.curve != decayed.curve


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_parameter_stays_still_in_updates_that_give_it_no_gradient(write, job, kind):
    layers = "self.used, self.once = nn.Linear(6, 6), nn.Linear(6, 6); self.register_buffer('calls', torch.tensor(0))"
    write(init=layers, body="x = self.used(x if self.calls else self.once(x)); self.calls += self.training")
    settings, dataset = job(f"optimizer.kind={kind}")
    engine = make_engine(settings, dataset.tokenizer.vocabulary, 0)
    first, second, third = ((engine.weights(), engine.advance(dataset.training, np.full(1, 0.01)))[0] for _ in range(3))
    for name in ("once.weight", "once.bias"):
        assert (first[name] != second[name]).all() and (second[name] == third[name]).all()
    assert (second["used.weight"] != third["used.weight"]).all()


@pytest.mark.parametrize(
    ("init", "body"),
    [
        ("self.turn = nn.Parameter(torch.randn(6, dtype=torch.cfloat))", "x = (x * self.turn).real"),
        ("self.token.sparse = True", "pass"),
        ("self.wte = nn.Embedding(vocabulary, 6)", "x = x + self.wte(tokens)"),
    ],
)
def test_unusual_weights_train_and_load_again(write, text_file, init, body):
    write(init=init, body=body)
    own = {"model.kind": "idea.py:Net", "evaluation.windows": 8, "audit.windows": 2}
    figures = tinygpt.train(text_file, "out", recipe="speedrun-2", context=8, steps=8, overrides=own).figures
    assert figures.validation_loss < figures.validation_loss_before - 0.1
    assert tinygpt.load("out", trust_code=True).generate("a", tokens=3)


def test_ties_and_buffers_survive_a_checkpoint_which_samples_and_passes_its_audit(write, job):
    write(text=AWKWARD)
    settings, dataset = job("generation.enabled=true generation.tokens=20")
    outcome = run(settings, dataset)
    trained = TrainedModel(checkpoint := checkpoint_of(outcome))
    assert type(trained.model).__name__ == "Net"
    assert trained.model.head.weight is trained.model.token.weight
    assert (trained.model.calls.item(), trained.model.mask[0, 1].item()) == (8, -np.inf)
    assert outcome.figures.parameters == sum(it.numel() for it in trained.model.parameters())
    initial = make_engine(settings, dataset.tokenizer.vocabulary, settings.seed).weights()
    np.testing.assert_equal(checkpoint.weights["position"], initial["position"])
    assert trained.generate() == outcome.extra["sample"] and len(outcome.extra["sample"]) == 21
    assert list(outcome.ranges) == ["token", "drop", "head", "logits"]
    assert all(row["matches"] for row in audit_checkpoint(checkpoint, dataset.corpus))


@pytest.mark.parametrize("recipe", ["leanexe", "nanogpt-cpu"])
def test_the_seed_governs_the_weights_and_the_batches_are_a_built_in_models(write, job, recipe):
    write(init="self.drop = nn.Dropout(0.5)", body="x = self.drop(x)")

    def trained(changes, seed):
        settings, dataset = job(f"engine=torch {changes}", recipe)
        engine, batches = make_engine(settings, dataset.tokenizer.vocabulary, seed), []
        engine.model.plain.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].tolist()))
        initial = next(iter(engine.weights().values())).tobytes()
        engine.advance(dataset.training, np.full(3, 1e-3))
        return initial, batches

    assert trained("", 1)[1] == trained("model.kind=gpt", 1)[1] != trained("", 2)[1]
    assert trained("", 1)[0] == trained("", 1)[0] != trained("", 2)[0]


def test_pytorchs_adamw_follows_the_schedule_and_clipping_as_the_built_in_one_does(write, job):
    write()
    shared = "precision=float64 optimizer.clip=0.05 optimizer.learning_rate=0.1"
    built_in = run(*job(f"{shared} optimizer.decayed=all"))
    options = "optimizer.options={betas=[0.9,0.99],weight_decay=0.1}"
    own = run(*job(f"{shared} optimizer.kind=torch.optim:AdamW {options}"))
    np.testing.assert_allclose([it.loss for it in own.curve], [it.loss for it in built_in.curve], rtol=1e-9)


def test_measured_sizes_equal_those_worked_out_by_hand(job):
    def totals(changes):
        settings, _ = job(changes)
        sizes = layers(settings.model, 50, 8)
        return sum(it.parameters for it in sizes), sum(it.flops for it in sizes)

    own = f"model.kind={EXAMPLES}/shifted_gpt.py:Net model.options={{width=16,shift=false}}"
    assert totals(own) == totals("model.kind=gpt model.width=16 model.layers=2 model.biases=all")
    lstm = totals(f"model.kind={EXAMPLES}/lstm.py:LSTM model.options.width=10")
    assert lstm == (50 * 10 + 8 * 10 * 11 + 50, 2 * 8 * (8 * 10 * 10 + 10 * 50))


def test_two_versions_of_the_same_files_run_side_by_side_after_both_are_gone(write, job):
    write(body="from helper import scale; x = scale * x")
    jobs = [(write("helper.py", f"scale = {scale}"), job())[1] for scale in (0, 1)]
    write().unlink(), write("helper.py", "raise SystemExit")
    blind, seeing = (run(*each).ranges["head"] for each in jobs)
    assert blind[1] - blind[0] < 1 < seeing[1] - seeing[0]


def test_an_error_in_the_middle_of_training_gets_its_line(write, job):
    write(body="assert len(tokens) != 4, 'not four'")
    with pytest.raises(TinyGPTError, match=rf"^idea\.py, line {BODY_LINE}: AssertionError: not four$"):
        run(*job())


def test_a_checkpoints_code_runs_only_when_trusted(write, job, text_file, tmp_path):
    write(init=f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    outcome = run(*job(f"optimizer.kind={EXAMPLES}/lion.py:Lion checkpoint.keep_state=true"))
    (tmp_path / "model").write_bytes(outcome.files["checkpoint.safetensors"])
    (tmp_path / "ran").unlink(), (tmp_path / "idea.py").rename("moved.py")
    for use in (
        lambda: tinygpt.load("model"),
        lambda: tinygpt.train(text_file, "more", start_from="model"),
        lambda: audit_checkpoint(read_checkpoint(tmp_path / "model", "model"), None),
    ):
        with pytest.raises(InputError, match=r"is Python code \(idea\.py:Net\).*--trust-code"):
            use()
    assert not (tmp_path / "ran").exists()

    more = tinygpt.train(text_file, "more", start_from="model", trust_code=True)
    assert more.extra["optimizer_continued"]
    assert more.figures.validation_loss_before == outcome.figures.validation_loss
    assert tinygpt.load("more", trust_code=True).generate("a", tokens=3)
    own_files = {"model.kind": "moved.py:Net", "optimizer.kind": "torch.optim:SGD"}
    assert not tinygpt.train(text_file, "mine", start_from="model", overrides=own_files).extra["optimizer_continued"]
    with pytest.raises(InputError, match=r"do not fit a model with another model\.options\.width"):
        tinygpt.train(text_file, "wide", start_from="model", overrides=own_files | {"model.options.width": 7})


def test_a_built_in_model_from_an_own_optimizer_needs_no_trust_and_altered_code_is_refused(write, job):
    outcome = run(*job(f"model.kind=gpt optimizer.kind={EXAMPLES}/lion.py:Lion", "leanexe"))
    checkpoint = replace(checkpoint_of(outcome), is_trusted=False)
    assert TrainedModel(checkpoint).generate("a", tokens=3)
    assert False not in [row["matches"] for row in audit_checkpoint(checkpoint, None)]
    assert str(EXAMPLES).encode() not in checkpoint_bytes(checkpoint)
    for altered in (
        checkpoint_bytes(checkpoint).replace(b"sign()", b"sinh()"),
        checkpoint_bytes(replace(checkpoint, code={})),
    ):
        with pytest.raises(InputError, match="its code is missing, or does not match its hash"):
            read_checkpoint(altered, "it")
