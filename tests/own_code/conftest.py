"""A user's folder with a model in it, and small runs of what is there."""

from textwrap import dedent

import pytest

from tinygpt.data.datasets import prepare_dataset
from tinygpt.data.reading.builtin import NAMED
from tinygpt.data.reading.corpora import read_corpus
from tinygpt.settings.layers import parse_assignments
from tinygpt.settings.resolve import resolve
from tinygpt.training.checks import resolve_auto

SMALL = "context=8 training.batch_size=4 training.steps=8 evaluation.windows=8 audit.windows=2"
NET = """\
import torch
from torch import nn
import torch.nn.functional as F

class Net(nn.Module):
    def __init__(self, vocabulary, context, width=6):
        super().__init__()
        self.token, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        {init}

    def forward(self, tokens):
        x = self.token(tokens)
        {body}
        return self.head(x)
"""
INIT_LINE, FORWARD_LINE, BODY_LINE = 9, 11, 13


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file into the working folder. Without a text, it is the model above with these two lines."""
    monkeypatch.chdir(tmp_path)

    def write(name="idea.py", text=None, *, init="pass", body="pass"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(NET.format(init=init, body=body) if text is None else dedent(text))
        return path

    return write


@pytest.fixture
def settings_of():
    """The settings of a small run of `idea.py:Net` on PyTorch, with changes as space-separated KEY=VALUE text."""

    def make(changes="", recipe="nanogpt-cpu"):
        layers = [f"recipe={recipe} engine=torch optimizer.warmup_steps=2 {SMALL}", "model.kind=idea.py:Net", changes]
        return resolve_auto(resolve([parse_assignments(layer.split()) for layer in layers]))

    return make


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(NAMED["builtin:prose"]().decode()[:3000], encoding="utf-8")
    return path


@pytest.fixture
def job(settings_of, text_file, tmp_path):
    """The settings and the dataset of such a run."""

    def make(*arguments, **keywords):
        settings = settings_of(*arguments, **keywords)
        return settings, prepare_dataset(read_corpus(str(text_file), tmp_path), settings, tmp_path)

    return make
