import pytest

from tinygpt.data.datasets import prepare_dataset
from tinygpt.data.reading.sources import read_for_run
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve
from tinygpt.training.checks import resolve_auto


@pytest.fixture
def prepared(tmp_path, tmp_path_factory, monkeypatch):
    """The settings and the dataset that `tinygpt train` would have. A keyword is a setting of `[data]`."""
    monkeypatch.chdir(tmp_path)

    def call(source, context=32, settings=(), **data):
        values = {f"data.{key}": it for key, it in data.items() if not isinstance(it, dict)}
        values |= {f"data.{key}.{k}": v for key, it in data.items() if isinstance(it, dict) for k, v in it.items()}
        values |= {"data.examples": data.get("examples", 3000)} if source.startswith("task:") else {}
        layers = [Layer({"recipe": "speedrun-3", "context": context, **dict(settings), **values})]
        corpus, found = read_for_run(source, layers, scratch := tmp_path_factory.mktemp("scratch"))
        resolved = resolve_auto(resolve([*layers, found]))
        return resolved, prepare_dataset(corpus, resolved, scratch)

    return call
