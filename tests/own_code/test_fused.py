"""Users' code on the fused engine: it trains as on PyTorch, and what a trace would get wrong goes to PyTorch."""

import json
from importlib import import_module

import numpy as np
import pytest

import tinygpt
from tests.conftest import ROOT
from tests.own_code.conftest import BODY_LINE, FORWARD_LINE
from tinygpt.data.reading.corpora import read_corpus
from tinygpt.engines.fused.tracing import rules
from tinygpt.engines.fused.tracing.building import obstacle
from tinygpt.engines.registry import engine_spec, make_engine
from tinygpt.own_code import isolation
from tinygpt.system.errors import InputError, Rejected, TinyGPTError
from tinygpt.training.checks import with_fallback
from tinygpt.training.isolated_run import run_isolated

EXAMPLES = ROOT / "examples"
TOKENS = np.random.default_rng(0).integers(5, size=500).cumsum() % 20
TINY = "model.options={width=16,layers=1,heads=2}"
MUON = "optimizer.kind=muon optimizer.weight_decay=0.5 optimizer.epsilon=1e-3"
PARTS = """\
    import torch
    import torch.nn.functional as F
    def smoothed(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.2)
    class Replacing(torch.optim.SGD):
        "Assigns new tensors, keeps a gradient and a weight without copying them, and needs both contiguous."
        def step(self):
            for weight in self.param_groups[0]["params"]:
                last, self.state[weight]["last"] = self.state[weight].get("last", 0), weight.grad.view(-1)
                moved = weight.data.view(-1) - self.param_groups[0]["lr"] * (weight.grad.view(-1) + last)
                moved += 0.5 * (weight.data - self.state[weight].get("before", weight.data)).view(-1)
                self.state[weight]["before"], weight.data = weight.data, moved.view_as(weight)
    class Hooking(torch.optim.SGD):
        def __init__(self, model, lr):
            super().__init__(model.parameters(), lr)
            model.head.register_forward_hook(lambda *_: None)
    class Meddling(torch.optim.SGD):
        def __init__(self, model, lr, change, after=0):
            super().__init__(model.parameters(), lr)
            self.model, self.change, self.left = [model], change, after
        def step(self):
            super().step()
            self.left -= 1
            if self.left < 0:
                exec(self.change, {"model": self.model[0], "names": self.model[0].forward.__globals__})
    """
TRANSFORMERS = """\
    import transformers
    def Net(vocabulary, context, family):
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
        sizes |= {} if family == "gpt2" else {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3}
        config = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, **sizes)
        attention = "eager" if "gemma" in family else None
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    """


@pytest.fixture
def engines(settings_of, write):
    """The same run on each of these engines."""
    write("parts.py", PARTS)
    odd = "self.stack = nn.Parameter(torch.randn(3, 6, 20) / 5); self.unused = nn.Linear(6, 6)"
    write(
        init=f"{odd}; self.register_buffer('mix', torch.randn(6, 6)); self.head.weight = self.token.weight",
        body="x = torch.einsum('btd,edh,ekh->btk', x, self.stack, self.stack) @ self.mix",
    )

    def make(changes, *names, seed=1):
        recipe = "bdh" if "bdh" in changes else "nanogpt-cpu"
        return [make_engine(settings_of(f"precision=float32 {changes} engine={it}", recipe), 20, seed) for it in names]

    return make


@pytest.mark.parametrize(
    "changes",
    [
        f"{MUON} optimizer.groups.g.match=head.bias optimizer.groups.g.rate=3 training.batches=sequential context=100",
        f"{MUON} model.kind={EXAMPLES}/shifted_gpt.py:Net {TINY} training.loss=parts.py:smoothed",
        f"optimizer.epsilon=1e-3 model.kind={EXAMPLES}/experts.py:Net {TINY} training.batches=shuffled",
        f"{MUON} model.kind=bdh model.width=8 model.neuron_ratio=4 model.dropout=0 model.tile=3 model.layers=2",
        f"optimizer.kind=parts.py:Replacing training.batches=shuffled model.kind={EXAMPLES}/shifted_gpt.py:Net {TINY}",
        f"optimizer.kind={EXAMPLES}/schedule_free.py:ScheduleFree model.kind=gpt model.width=8 model.layers=1",
    ],
)
def test_a_run_is_that_of_the_torch_engine_and_resumes_exactly(engines, changes):
    ours, theirs = engines(changes, "fused", "torch")
    before, rates, starts = theirs.weights(), np.array([1e-3, 3e-3, 2e-3]), np.arange(8) * 9
    assert list(ours.weights()) == list(before)
    found, expected = ours.advance(TOKENS, rates), theirs.advance(TOKENS, rates)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-4)
    for name, values in expected.metrics.items():
        np.testing.assert_allclose(found.metrics[name], values, rtol=1e-3)
    for name, it in theirs.weights().items():
        assert np.linalg.norm(ours.weights()[name] - it) <= 0.02 * np.linalg.norm(it - before[name]) + 1e-5, name
    assert ours.loss(TOKENS, starts) == pytest.approx(theirs.loss(TOKENS, starts), rel=1e-4)
    assert ours.metrics(TOKENS, starts) == pytest.approx(theirs.metrics(TOKENS, starts))
    inputs = TOKENS[None, : theirs.model.context]
    assert ours.ranges(inputs) == {name: pytest.approx(it, 1e-2, 1e-4) for name, it in theirs.ranges(inputs).items()}

    [resumed] = engines(changes, "fused", seed=2)  # Another seed draws another buffer, which loading must replace.
    resumed.restore(ours.state())
    resumed.use_threads(2)
    assert resumed.advance(TOKENS, rates).losses.tolist() == ours.advance(TOKENS, rates).losses.tolist()
    assert all(np.array_equal(it, resumed.weights()[name]) for name, it in ours.weights().items())


@pytest.mark.slow
def test_the_families_of_transformers_are_traced(write, settings_of):
    write(text=TRANSFORMERS)
    for family in ("gpt2", "llama", "qwen3", "gemma2"):
        assert obstacle(settings_of(f"precision=float32 model.options.family={family}"), 20) is None
    assert obstacle(settings_of(f"precision=float32 model.kind={EXAMPLES}/llama.py:Llama"), 20) is None


PASSES = "{'forward': staticmethod(lambda _, x: x.round()), 'backward': staticmethod(lambda _, d: d)}"
ROUNDING = f"type('Rounding', (torch.autograd.Function,), {PASSES})"


@pytest.mark.parametrize(
    ("init", "body", "line", "reason"),
    [
        ("self.rnn = nn.LSTM(6, 6, batch_first=True)", "x = self.rnn(x)[0]", BODY_LINE, "uses `lstm`"),
        ("pass", "x = x + torch.randn_like(x) * self.training", BODY_LINE, "uses `randn_like`"),
        ("pass", "x = x * 2 if x.abs().max() > 99 else x", BODY_LINE, "reads a tensor's value"),
        ("pass", "x = x * (tokens.tolist()[0][0] < 99)", BODY_LINE, "reads a tensor's value"),
        ("pass", "x = x.index_put([tokens > 3], x[tokens > 3] * 2)", BODY_LINE, "shape depends on the tokens"),
        ("pass", "x = x.bfloat16().float()", BODY_LINE, "computes in bfloat16"),
        (f"self.f = {ROUNDING}", "x = self.f.apply(x)", 9, "autograd.Function"),
        ("pass", "x = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True)", BODY_LINE, "use_reentrant"),
        ("pass", "x.requires_grad and x.register_hook(torch.neg)", FORWARD_LINE, "another gradient of token.weight"),
        ("self.head.bias.register_hook(lambda it: it + 0)", "pass", FORWARD_LINE, "has hooks"),
        (
            "self.steps = 0",
            "self.steps += self.training; x = x * (self.steps < 99)",
            FORWARD_LINE,
            "changes self.steps",
        ),
        ("self.register_buffer('n', torch.zeros(()))", "self.n += self.training", FORWARD_LINE, "changes self.n"),
        ("self.m = 0", "self.m = 0.999 * self.m + 0.001 * x.detach().mean()", FORWARD_LINE, "changes self.m"),
        ("self.last = 0", "x, self.last = x + self.last, x.detach().mean()", FORWARD_LINE, "another loss"),
        ("pass", "import random; x = x * (random.random() < 0.999)", FORWARD_LINE, "Python's or NumPy's random"),
        ("pass", "import numpy; x = x * (numpy.random.rand(312).min() < 1)", FORWARD_LINE, "NumPy's random"),
        ("pass", "import numpy; x = x * (numpy.random.default_rng().random() < 1)", FORWARD_LINE, "NumPy's random"),
        ("self.n = (i for i in range(999))", "x = x * (next(self.n) < 99)", FORWARD_LINE, "changes self.n"),
        ("Net.forward.n = 0", "Net.forward.n += 1", FORWARD_LINE, "changes Net.forward"),
        ("pass", "self.head.bias.data = self.head.bias.data.clamp(-9, 9)", BODY_LINE, "assigns to a tensor's `data`"),
        ("self.is_new = True", "self.is_new = self.is_new and x.sum().item() > 1e9", BODY_LINE, "reads a tensor's"),
        ("pass", "x = x * (2 if len(x) > 3 else 1)", FORWARD_LINE, "another loss"),
        ("pass", "self.head.weight.data.clamp_(-9, 9)", BODY_LINE, "changes a weight or a buffer in place"),
        (
            "pass",
            "x = torch.stack([x[:, t].repeat(1, 99).sin()[:, :6] for t in range(8)], 1)",
            BODY_LINE,
            "loop over time",
        ),
    ],
)
def test_what_a_trace_would_get_wrong_is_named(write, settings_of, init, body, line, reason):
    write(init=init, body=body)
    found = obstacle(settings_of("precision=float32"), 20)
    assert found.startswith(f"idea.py, line {line}: the model ") and reason in found


def test_values_that_are_only_kept_to_be_looked_at_stop_only_a_users_optimizer(write, settings_of):
    write(body="self.seen = x.detach()")
    assert obstacle(settings_of("precision=float32"), 20) is None
    assert "changes self.seen" in obstacle(settings_of("precision=float32 optimizer.kind=torch.optim:SGD"), 20)


def test_an_optimizer_that_watches_the_model_is_found_out(write, settings_of):
    write(), write("parts.py", PARTS)
    assert "has hooks" in obstacle(settings_of("precision=float32 optimizer.kind=parts.py:Hooking"), 20)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("model.heat*=0.9", "self.heat"),
        ("model.head.bias.add_(1)", "self.head.bias"),
        ("model.head.bias.requires_grad_()", "self.head.bias"),
        ("model.head.weight.requires_grad_(False)", "self.head.weight"),
        ("names.update(HEAT=2)", "HEAT"),
    ],
)
def test_an_optimizer_that_changes_the_model_is_found_out_early_or_late(write, settings_of, change, name):
    write(init="self.heat = 1.0; self.head.bias.requires_grad_(False)", body="x = x * self.heat")
    write("parts.py", PARTS)
    meddling = f"precision=float32 optimizer.kind=parts.py:Meddling optimizer.options.change={change}"
    late = make_engine(settings_of(f"{meddling} engine=fused optimizer.options.after=3"), 20, 0)
    late.advance(TOKENS, np.full(4, 0.01))
    with pytest.raises(TinyGPTError, match=f"changed {name}.*engine=torch"):
        late.state()
    if "HEAT" not in change:  # It has been set by now.
        assert f"changes {name}" in obstacle(settings_of(meddling), 20)


@pytest.mark.parametrize(
    "body",
    [
        "x = x + F.one_hot(rare * 6, 6)",
        "x = x + self.token(-rare)",
        "x = x + self.token.weight.view(4, 5, 6)[tokens % 3, rare * 5]",
        "x = x + x.gather(2, rare[..., None] * 6)",
        "x = x.scatter(2, -rare[..., None], 0.0)",
    ],
)
def test_an_index_that_is_out_of_range_on_rare_tokens_is_an_error(write, settings_of, body):
    write(body=f"rare = (tokens.eq(7).cumsum(1) > 5).long(); {body}")
    engine = make_engine(settings_of("precision=float32 engine=fused"), 20, 0)
    assert np.isfinite(engine.advance(TOKENS, np.full(1, 0.01)).losses).all()
    for work, argument in ((engine.loss, np.arange(2)), (engine.advance, np.full(2, 0.01))):
        with pytest.raises(TinyGPTError, match=f"idea.py, line {BODY_LINE}: "):
            work(np.full(99, 7), argument)


def test_a_wrong_rule_behind_a_layer_that_starts_at_zero_is_found(write, settings_of, monkeypatch):
    write(init="self.out = nn.Linear(6, 6); self.out.weight.data.zero_()", body="x = x + self.out(x.tanh())")
    monkeypatch.setitem(rules.RULES, "tanh", rules.RULES["sin"])
    assert "in the kernel than in PyTorch" in obstacle(settings_of("precision=float32"), 20)


def test_rounding_that_tips_a_step_is_no_reason(write, settings_of):
    steps = "F.layer_norm(self.wide(x).cumsum(1), [600]).mul(999).floor().sin().mean(-1, True)"
    write(init="self.wide = nn.Linear(6, 600)", body=f"x = x * (1 + 99 * {steps})")
    assert obstacle(settings_of("precision=float32 context=64"), 20) is None


def test_a_run_is_rejected_if_the_kernel_is_wrong_only_on_trained_weights(write, job, text_file, monkeypatch):
    body = "return {'logits': self.head(x * self.gain.clamp_max(2)), 'penalty': -99 * self.gain}"
    write(init="self.gain = nn.Parameter(torch.tensor(0.5))", body=body)
    monkeypatch.setattr(isolation, "_is_isolated", True)
    monkeypatch.setitem(rules.RULES, "clamp_max", lambda x, _: x)
    settings, _ = job("engine=fused data.tokenizer=bytes optimizer.learning_rate=0.5 optimizer.schedule=constant")
    with pytest.raises(Rejected, match="PyTorch gives other logits than the kernel"):
        run_isolated(settings, read_corpus(str(text_file), text_file.parent), None)


def test_auto_says_why_it_takes_the_torch_engine_and_asking_for_the_other_is_refused(
    write, settings_of, tinygpt_here, caplog
):
    write(body="x = torch.fft.fft(x).real")
    why = f"idea.py, line {BODY_LINE}: the model uses `fft_fft`, which the kernel lacks"
    described = tinygpt_here("describe", "--recipe", "speedrun-2", "--set", "model.kind=idea.py:Net", "--json")
    assert json.loads(described.stdout)["engine"] == "torch"
    assert f"{why}, so it trains on the slower torch engine" in caplog.text
    with pytest.raises(InputError, match=f"^{why}"):
        with_fallback(settings_of("engine=fused"), lambda _: 20)
    asked = settings_of("precision=float64").model_copy(update={"engine": "auto"})
    assert with_fallback(asked, lambda _: 20).engine == "torch" and "needs float32 precision" in caplog.text


@pytest.mark.parametrize(
    ("module", "changes"),
    [
        ("pytorch.spec", "engine=torch"),
        ("pytorch.spec", "engine=fused optimizer.kind=torch.optim:SGD"),
        ("fused.program", "engine=fused optimizer.kind=torch.optim:SGD"),
        ("fused.program", "engine=fused"),
        ("fused.gpt", "engine=fused model.kind=gpt optimizer.schedule=parts.py:level"),
    ],
)
def test_raising_an_engines_version_raises_that_of_users_code(write, settings_of, monkeypatch, module, changes):
    write(), write("parts.py", "def level(step, steps): return 1.0")
    settings, engine = settings_of(f"precision=float32 {changes}"), import_module(f"tinygpt.engines.{module}")
    before = engine_spec(settings).numerics_version(settings)
    monkeypatch.setattr(engine, "NUMERICS_VERSION", engine.NUMERICS_VERSION + 1)
    assert engine_spec(settings).numerics_version(settings) > before > 1  # Version 1 marks the runs of 0.2.0.


def test_a_checkpoint_loads_into_the_users_module(write, text_file):
    write(body="x = F.dropout(x.cumsum(1), 0.1, self.training)")
    own = {"model.kind": "idea.py:Net", "evaluation.windows": 8, "audit.windows": 2, "generation.enabled": True}
    outcome = tinygpt.train(text_file, "out", recipe="speedrun-2", context=8, steps=8, overrides=own)
    model = tinygpt.load("out", trust_code=True)
    assert model.settings.engine == "fused" and outcome.extra["sample"] and model.generate("a", tokens=3)
