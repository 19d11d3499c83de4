"""The check before training, in its real child process."""

import re

import pytest

from tests.own_code.conftest import BODY_LINE, FORWARD_LINE, INIT_LINE
from tinygpt.own_code import isolation
from tinygpt.own_code.loading import loaded_modules
from tinygpt.system.errors import InputError
from tinygpt.training.description import describe
from tinygpt.training.own_code import check_own_code

FUTURE = f"line {FORWARD_LINE}: the model can see the future"
ATTENTION = "F.scaled_dot_product_attention(x, x, x{})"
ZERO = "self.out = nn.Linear(6, 6, bias=False); nn.init.zeros_(self.out.weight)"


@pytest.mark.parametrize(
    ("init", "body", "message"),
    [
        ("import absent", "pass", f"line {INIT_LINE}: ModuleNotFoundError: No module named 'absent'. Install it"),
        ("pass", "x = x @ x", f"line {BODY_LINE}: RuntimeError"),
        ("pass", "x = x[:, -1]", rf"line {FORWARD_LINE}: .* = \[2, 8, 11\], and have \[2, 11\]"),
        ("pass", "return self.head(x), x.sum()", f'line {FORWARD_LINE}: forward should return the logits.*"penalty"'),
        ("pass", "return {'logits': self.head(x), 'aux_loss': x.sum()}", r"weight \* aux_loss"),
        ("pass", "return {'logits': self.head(x), 'balance': x.sum()}", "balance, which would be neither trained on"),
        ("pass", "return {'logits': self.head(x), 'metrics': {'size': x}}", "metric 'size' should be a single number"),
        ("pass", "return {'logits': self.head(x), 'metrics': {'gradient_norm': 1}}", "another name"),
        ("pass", "return {'logits': self.head(x), 'metrics': {} if self.training else {'=a': 1}}", "is named '=a'"),
        ("pass", "x = x / 0", "not finite"),
        ("pass", "return self.head(x).detach()", f"line {FORWARD_LINE}: no gradient reaches the parameters"),
        ("pass", "x = x + " + ATTENTION.format(""), FUTURE),
        (ZERO, f"x = x + self.out({ATTENTION.format('')})", f"{FUTURE}.*first in the output of out"),
        ("pass", "x = x + 1e-2 * x.mean(1, keepdim=True)", FUTURE),
        ("pass", "x = x + F.embedding(tokens.roll(-1, 1), self.token.weight).detach()", FUTURE),
        ("pass", "x = x + x.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)", FUTURE),
        ("self.norm = nn.BatchNorm1d(6)", "x = self.norm(x.mT).mT", f"{FUTURE} while it trains.*BatchNorm"),
        ("pass", "x = x * (x >= x.detach().quantile(0.7)) if self.training else x", "while it trains.*capacity"),
        ("pass", "self.extra = 0 * x.square().mean()", 'self.extra looks like a loss.*"penalty"'),
        ("pass", "self.z = x.logsumexp(-1)", "self.z looks like a loss"),
        ("self.log = type('Log', (), {})()", "self.log.terms = [x.sum()]", "self.log.terms looks like a loss"),
        ("self.terms = []", "self.terms.append(x.sum())", "self.terms looks like a loss"),
        ("pass", "return {'logits': self.head(x), 'penalty': x}", "penalty should be a single number"),
        ("self.rnn = nn.GRU(6, 6)", "x = self.rnn(x)[0]", "Is batch_first=True missing"),
        ("self.last = 0", "x = x + self.last; self.last = x.mean().item()", "remembers earlier calls"),
        ("open(__file__.replace('idea.py', 'sizes.json'))", "pass", "reads sizes.json, but `__file__` names no"),
        ("self.rest = [nn.Linear(6, 6)]", "x = self.rest[0](x)", "would never be trained.*ModuleList"),
        ("self.lazy = nn.LazyLinear(6)", "x = self.lazy(x)", "lazy layers"),
        ("raise SystemExit", "pass", f"line {INIT_LINE}: it exits"),
        ("print('hello'); input()", "pass", f"line {INIT_LINE}: EOFError"),
    ],
)
def test_a_mistake_in_a_model_gets_its_file_and_line(write, settings_of, init, body, message):
    write(init=init, body=body)
    loaded = loaded_modules()
    with pytest.raises(InputError, match=message) as refusal:
        check_own_code(settings_of(), 11)
    assert re.match(r"idea\.py, line \d+: ", str(refusal.value))
    assert loaded_modules() == loaded


def test_a_leak_is_put_down_to_the_block_that_has_it(write, settings_of):
    block = "from torch import nn\nclass Mix(nn.Module):\n    def forward(self, x):\n        return x.flip(1)"
    write("blocks.py", block), write(init="import blocks; self.mix = blocks.Mix()", body="x = self.mix(x)")
    with pytest.raises(InputError, match=r"^blocks\.py, line 3: the model can see the future"):
        check_own_code(settings_of(), 11)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            "model.options.depth=2",
            r"idea\.py, line 6: TypeError: .*'depth'. It is called as Net\(voc.*with depth=2",
        ),
        ("model.kind=idea.py:Nett", r"idea\.py has no Nett\. Did you mean 'Net'"),
        ("optimizer.kind=torch.optim:SGD optimizer.options.alpha=1", r"torch\.optim:SGD: TypeError.*'alpha'"),
        ("optimizer.kind=rules.py:Wrong", r"rules\.py, line 4: ZeroDivisionError"),
        ("optimizer.kind=rules.py:Opaque", r"rules\.py:Opaque: TypeError: its state holds a set"),
        ("optimizer.kind=rules.py:nothing", r"rules\.py, line 8: it should make a torch\.optim\.Optimizer"),
        ("optimizer.kind=rules.py:Fixed", "cannot follow the schedule"),
        ("optimizer.kind=rules.py:Stuck", "cannot follow the schedule"),
        ("optimizer.kind=rules.py:First optimizer.groups.g.match=*.bias", "head.bias the rate that optimizer.groups"),
        ("optimizer.kind=torch.optim:Rprop optimizer.groups.g={match='*',weight_decay=1}", "have no weight_decay"),
        ("optimizer.kind=rules.py:Forgetful", "a resumed run would differ"),
        ("model.kind=drawn.py:Net", "not in its state_dict"),
        ("model.kind=single.py:Net precision=float64", "The run is in float64; try precision=float32"),
    ],
)
def test_other_mistakes_get_their_cause(write, settings_of, changes, message):
    rules = """\
        import torch
        class Wrong(torch.optim.SGD):
            def step(self):
                1 / 0
        class Opaque(torch.optim.SGD):
            def step(self):
                self.state["seen"] = {1}
        def nothing(parameters, lr):
            pass
        class Fixed(torch.optim.SGD):
            def step(self):
                self.param_groups[0]["lr"] = 0.01
                super().step()
        class Stuck(Fixed):
            train = eval = lambda self: None
        class First(torch.optim.SGD):
            def step(self):
                self.param_groups[-1]["lr"] = self.param_groups[0]["lr"]
                super().step()
        class Forgetful(torch.optim.Adam):
            def state_dict(self):
                return super().state_dict() | {"state": {}}
        """
    write(), write("rules.py", rules), write("single.py", body="x = x.float()")
    write("drawn.py", init="self.fixed = torch.randn(6)", body="x = x * self.fixed")
    with pytest.raises(InputError, match=message):
        check_own_code(settings_of(changes), 11)


@pytest.mark.parametrize(
    ("init", "body", "warning"),
    [
        ("pass", "x = x + " + ATTENTION.format(", dropout_p=0.5 * self.training, is_causal=True"), None),
        ("pass", "x = F.dropout(x, 0.3)", "Does F.dropout lack training=self.training"),
        ("self.b = nn.Linear(6, 6)", "x = x if self.training and torch.rand(()) < 0.6 else self.b(x)", None),
        ("pass", "x = torch.fft.irfft(torch.fft.rfft(x, 16, 1) * torch.fft.rfft(x, 16, 1), 16, 1)[:, :8]", None),
        ("pass", "x = x.clone(); x[tokens > 4] = F.dropout(x[tokens > 4], 0.5, self.training)", None),
        ("self.n = 0", "self.n += self.training; x = x * (1 + (self.n > 5)) if self.training else x", None),
        ("self.rare = nn.Linear(6, 6)", "x = x + 0 * self.rare(x) if (tokens[:, 0] < 3).any() else x", None),
        ("self.spare = nn.Linear(2, 2)", "pass", "no gradient reaches spare.weight"),
        (
            "torch.manual_seed(0); self.token.reset_parameters(); self.head.reset_parameters()",
            "pass",
            "whatever the seed",
        ),
        ("pass", "self.seen, self.size = x, x.norm().detach()", None),
        ("pass", "return {'logits': self.head(x), 'penalty': x.square().sum().item()}", "penalty has no gradient"),
        ("self.head = nn.Linear(6, 16)", "pass", "Is the head missing"),
        ("self.head = nn.Linear(6, vocabulary + 5)", "pass", None),
        ("pass", "return self.head(x).softmax(-1)", "seems to return probabilities"),
    ],
)
def test_a_causal_model_passes_and_a_doubtful_one_gets_a_warning(write, settings_of, caplog, init, body, warning):
    write(init=init, body=body)
    check_own_code(settings_of(), 11)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("name", ["make", "Lookahead"])
def test_an_averaging_optimizer_follows_the_schedule(write, settings_of, caplog, name):
    rules = """\
        import torch
        class Drifting(torch.optim.SGD):
            def train(self):
                pass
            def eval(self):
                for weight in self.param_groups[0]["params"]:
                    weight += 0.01 * self.param_groups[0].get("steps", 0)
            def step(self):
                self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
                super().step()
        def make(parameters, lr):
            return Drifting(parameters, lr)
        class Lookahead(torch.optim.Adam):
            @torch.no_grad()
            def step(self):
                old = {weight: weight.clone() for weight in self.param_groups[0]["params"]}
                super().step()
                for weight, state in self.state.items():
                    if int(state["step"]) % 5 == 0:
                        weight.copy_(state["slow"].lerp_(weight, 0.5))
                    state.setdefault("slow", old[weight])
        """
    write(), write("rules.py", rules)
    assert check_own_code(settings_of(f"optimizer.kind=rules.py:{name}"), 11) == [] and not caplog.text


def test_a_budget_of_flops_is_refused_where_most_work_is_not_counted(write, settings_of):
    write(body="x = (x[..., None] * x.repeat(1, 1, 20)[..., None, :]).tanh().mean(-1)")
    check_own_code(settings_of(), 11)
    with pytest.raises(InputError, match=r"more work than its FLOPs count.*training\.tokens"):
        check_own_code(settings_of("training.flops=1e6"), 11)


def test_a_crash_and_a_hang_are_reported(write, settings_of, monkeypatch):
    write(body="import os; os.abort()")
    with pytest.raises(InputError, match=r"idea\.py:Net ended its process \(SIGABRT\)"):
        check_own_code(settings_of(), 11)
    write(body="import time; time.sleep(600)")
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 2)
    with pytest.raises(InputError, match=f"line {BODY_LINE}: TimeoutError: it was still running after 2 s"):
        check_own_code(settings_of(), 11)


def test_describe_has_the_rates_that_an_optimizer_chose_and_what_it_left_out(write, settings_of, caplog):
    rules = """\
        import torch
        def partial(model, lr):
            groups = [{"params": [model.head.weight], "lr": 2 * lr, "weight_decay": 0.5}, {"params": [model.head.bias]}]
            return torch.optim.SGD(groups, lr)
        """
    write(), write("rules.py", rules)
    changes = "optimizer.kind=rules.py:partial optimizer.learning_rate=0.1"
    settings = settings_of(f"{changes} optimizer.groups.b.match=*bias optimizer.groups.b.rate=3")
    assert {row["name"]: list(row.values())[2:] for row in describe(settings, None)["updates"]} == {
        "token.weight": ["none", 0, None],
        "head.weight": ["rules.py:partial", 0.2, 0.5],
        "head.bias": ["rules.py:partial", 0.3, 0],
    }
    assert "leaves token.weight out of its param_groups" in caplog.text
