"""The rest of an idea: what `forward` returns, metrics, a loss, a schedule, and an optimizer that takes the model."""

import json
from textwrap import dedent

import numpy as np
import pytest

import tinygpt
from tests.own_code.test_training import EXAMPLES
from tests.rigs.stores import bits, sweep_here, table
from tinygpt.data.reading.corpora import read_corpus
from tinygpt.engines.registry import make_engine
from tinygpt.outcomes import TAKEN_NAMES
from tinygpt.store.tables.schemas import SCHEMAS
from tinygpt.system.errors import InputError
from tinygpt.training.checks import check_dataset
from tinygpt.training.isolated_run import run_isolated
from tinygpt.training.loop import Stopped, run

PARTS = """\
    import torch
    import torch.nn.functional as F
    calls = 0
    def plain(logits, targets):
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), targets.view(-1))
    def raised(logits, targets):
        return plain(logits, targets) + 100
    def restless(logits, targets):
        global calls
        calls += 1
        return plain(logits + torch.randn_like(logits) / calls, targets)
    def rate(step, steps):
        return 1 - step / steps
    def by_name(model, lr):
        rest = [it for name, it in model.named_parameters() if "token" not in name]
        return torch.optim.Adam(rest, lr)
    """
ALL = "training.loss=parts.py:restless optimizer.schedule=parts.py:rate optimizer.kind=parts.py:by_name"
METRICS = "return {'logits': self.head(x), 'metrics': {'token': tokens.float().mean(), 'windows': len(tokens)}}"


@pytest.mark.parametrize(
    "returned",
    [
        "self.head(x), None",
        "type('Result', (), {'logits': self.head(x), 'loss': None})()",
        "{'logits': F.pad(self.head(x), (0, 5), value=9), 'hidden': x, 'metrics': {'one': 1}}",
    ],
)
def test_other_ways_to_return_logits_train_alike(write, job, returned):
    write()
    plain = run(*job())
    write(body=f"return {returned}")
    other = run(*job())
    assert (other.curve, other.extra["weights_sha256"]) == (plain.curve, plain.extra["weights_sha256"])


def test_metrics_are_those_of_whole_batches(write, job):
    write(body=METRICS)
    settings, dataset = job("training.batch_size=3 evaluation.windows=4 evaluation.every=4 training.batches=sequential")
    found = {point[:3]: point.value for point in run(settings, dataset).metric_curves}
    assert found[2, "batch", "token"] == pytest.approx(dataset.training[24:48].mean())
    assert [key[0] for key, value in found.items() if key[1:] == ("validation", "windows") and value == 3] == [0, 4, 8]
    starts, engine = np.arange(6) * 8, make_engine(settings, dataset.tokenizer.vocabulary, 0)
    assert engine.metrics(dataset.validation, starts)["token"] == pytest.approx(dataset.validation[:48].mean())
    assert set(SCHEMAS["runs"]) <= TAKEN_NAMES


def test_a_metric_that_is_a_weight_has_its_value_at_each_step_unless_that_is_not_finite(write, job):
    metrics = "{'bias': self.head.bias[0], 'broken': float('nan')}"
    write(init="nn.init.zeros_(self.head.bias)", body=f"return {{'logits': self.head(x), 'metrics': {metrics}}}")
    points = run(*job()).metric_curves
    biases = [it.value for it in points if it[1:3] == ("batch", "bias")]
    assert biases[0] == 0 and len(set(biases)) == 8
    assert {it.name for it in points} == {"bias", "gradient_norm"}


def test_a_loss_is_trained_on_and_never_scored(write, job):
    write(), write("parts.py", PARTS)
    usual, raised, other = (run(*job(f"training.loss={it}")) for it in ("none", "parts.py:raised", "parts.py:restless"))
    assert usual.curve == raised.curve != other.curve
    assert [it for it in usual.curve if it.step <= 1] == [it for it in other.curve if it.step <= 1]


def test_a_schedule_gives_every_rate_and_keeps_the_fused_engine(write, job, caplog):
    write("parts.py", PARTS)
    gpt = "model.kind=gpt model.width=16 model.layers=1 engine=fused optimizer.learning_rate=0.5"
    own = run(*job(f"{gpt} optimizer.schedule=parts.py:rate optimizer.warmup_steps=3"))
    assert "warmup_steps does not apply to parts.py:rate" in caplog.text
    assert [it.learning_rate for it in own.curve if it.split == "batch"] == [0.5 - step / 16 for step in range(8)]
    linear = "optimizer.schedule=linear optimizer.warmup_steps=0 optimizer.final_share=0 optimizer.decay_steps=none"
    assert own.curve == run(*job(f"{gpt} {linear}")).curve


def test_an_optimizer_is_given_the_model(write, job):
    write(), write("parts.py", PARTS)
    settings, dataset = job("optimizer.kind=parts.py:by_name optimizer.groups.g.match=*.bias optimizer.groups.g.rate=0")
    check_dataset(settings, dataset, "prose")
    engine = make_engine(settings, dataset.tokenizer.vocabulary, 0)
    before = engine.weights()
    engine.advance(dataset.training, np.full(2, 0.01))
    assert [name for name, it in engine.weights().items() if (it != before[name]).any()] == ["head.weight"]


def test_all_of_it_resumes_exactly(write, job, text_file):
    write(body=METRICS), write("parts.py", PARTS)
    settings, _ = job(f"{ALL} data.tokenizer=bytes evaluation.every=4 training.steps=12")
    arguments, states, steps = (settings, read_corpus(str(text_file), text_file.parent), None), [], [0]
    whole = run_isolated(*arguments)
    watch = {"on_event": lambda event: steps.append(event["step"]), "should_stop": lambda: steps[-1] >= 4}
    with pytest.raises(Stopped):
        run_isolated(*arguments, save_state=states.append, **watch)
    resumed = run_isolated(*arguments, resume=states[-1])
    assert (resumed.files, resumed.curve, resumed.metric_curves) == (whole.files, whole.curve, whole.metric_curves)


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("training.loss", "return F.cross_entropy(a, b)", r"line 4: .*logits\.flatten\(0, 1\)"),
        ("training.loss", "return a.mean(-1)", "line 3: the loss should be one finite number"),
        ("training.loss", "return a.detach().mean()", "has no gradient"),
        ("optimizer.schedule", "return 1 / (7 - a)", "line 4: ZeroDivisionError"),
        ("optimizer.schedule", "return 1 if a < b - 1 else None", r"rate\(step=7, steps=8\) is None"),
        ("optimizer.schedule", "return random.random()", "another rate when it is asked again"),
    ],
)
def test_mistakes_are_found_before_training(write, job, key, source, message):
    write(), write("parts.py", f"import random\nimport torch.nn.functional as F\ndef part(a, b):\n    {source}")
    with pytest.raises(InputError, match=message):  # With as many positions as tokens, PyTorch would not complain.
        check_dataset(*job(f"{key}=parts.py:part data.tokenizer=bytes context=256"), "prose")


def test_the_lines_that_an_error_shows_adapt_the_model(write, job):
    source = """\
        from dataclasses import dataclass
        from torch import nn
        import torch.nn.functional as F
        @dataclass
        class ModelArgs:
            max_seq_len: int = 99
            vocab_size: int = 5
        class Model(nn.Module):
            def __init__(self, config):
                super().__init__()
                self.table = nn.Embedding(config.vocab_size, config.vocab_size)
                self.last_loss = None
            def forward(self, ids, targets=None):
                if targets is None:
                    return self.table(ids[:, [-1]]), None
                logits = self.table(ids)
                self.last_loss = F.cross_entropy(logits.mT, targets)
                return logits, self.last_loss
        """
    for name, message in (("Model", "vocab_size=vocabulary, max_seq_len=context"), ("Adapted", "last position")):
        write(text=source)
        with pytest.raises(InputError, match=message) as refusal:
            check_dataset(*job(f"model.kind=idea.py:{name}"), "prose")
        source = dedent(source) + dedent(str(refusal.value).partition("\n")[2]) + "\n"
    write(text=source)
    check_dataset(*job("model.kind=idea.py:WithoutTargets"), "prose")


def test_a_sweep_stores_them_and_its_bundle_and_its_checkpoints_run_them_again(write, tmp_path, tinygpt_here):
    parts = write("parts.py", PARTS)
    file = write(
        "sweep.toml",
        """\
        recipe = "nanogpt-cpu"
        context = 8
        model = { width = 8, layers = 1 }
        arms.usual = {}
        arms.loss.training.loss = "parts.py:restless"
        arms.schedule.optimizer.schedule = "parts.py:rate"
        """,
    )
    summary = sweep_here(store := tmp_path / "store", seeds="0", files=[file])
    runs = {json.loads(it["settings"])["optimizer"]["schedule"]: it for it in table(store).iter_rows(named=True)}
    assert table(store)["validation_loss"].n_unique() == 3 and runs["parts.py:rate"]["engine"] == "fused"
    assert tinygpt.results(store).compare()["completed"].to_list() == [1, 1, 1]
    parts.unlink()
    tinygpt_here("verify", "--store", store)
    tinygpt_here("bundle", summary.sweep_id, "--store", store, "--output", "shared")
    sweep_here(tmp_path / "again", seeds="0", files=[tmp_path / "shared/sweep.toml"], corpora=None)
    assert bits(tmp_path / "again") == bits(store)

    checkpoint = runs["parts.py:rate"]["checkpoint"]
    tinygpt_here("evaluate", checkpoint, "--corpus", "builtin:prose")  # Scoring runs neither.
    with pytest.raises(InputError, match=r"schedule is Python code \(parts\.py:rate\)"):
        tinygpt.train("builtin:prose", "next.safetensors", start_from=checkpoint)
    outcome = tinygpt.train("builtin:prose", "next.safetensors", start_from=checkpoint, steps=2, trust_code=True)
    first, second = (it.learning_rate for it in outcome.curve if it.split == "batch")
    assert first == 2 * second


def test_the_penalty_of_the_example_evens_the_load_of_its_experts(job):
    def trained(balance):
        options = f"model.kind={EXAMPLES}/experts.py:Net model.options={{width=16,layers=1,balance={balance}}}"
        length = "training.steps=60 training.batch_size=16 optimizer.learning_rate=0.02 evaluation.windows=32"
        settings, dataset = job(f"{options} {length}")
        if balance:
            check_dataset(settings, dataset, "prose")
        outcome = run(settings, dataset)
        assert outcome.figures.validation_loss < outcome.figures.validation_loss_before - 0.5
        return outcome.final_metrics["busiest_expert"]["validation"]

    assert trained(0.1) < 0.4 < 0.5 < trained(0)  # An even load is 0.25.


def test_the_schedule_free_example_saves_the_average_of_its_iterates(write, job):
    write(
        text="""\
        import torch
        class Net(torch.nn.Module):
            def __init__(self, vocabulary, context):
                super().__init__()
                self.still, self.pushed = torch.zeros(vocabulary), torch.nn.Parameter(torch.zeros(()))
            def forward(self, tokens):
                return {"logits": self.still.expand(*tokens.shape, -1), "penalty": -self.pushed}
        """
    )
    settings, dataset = job(f"optimizer.kind={EXAMPLES}/schedule_free.py:ScheduleFree optimizer.clip=none")
    engine = make_engine(settings, dataset.tokenizer.vocabulary, 0)
    engine.advance(dataset.training, np.full(5, 0.1))  # The iterates are 0.1, 0.2, … 0.5.
    assert engine.model.plain.pushed.item() == pytest.approx(0.9 * 0.3 + 0.1 * 0.5)
    assert engine.weights()["pushed"] == pytest.approx(0.3)
