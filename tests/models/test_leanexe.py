import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tinygpt.models.build import build_model, restore_model
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL, from_leanexe, to_leanexe
from tinygpt.settings.resolve import resolve


def read_golden(path):
    golden = json.loads(path.read_text())
    tensors = {
        name: np.frombuffer(bytes.fromhex("".join(entry["bits"])), ">f8").astype(float).reshape(entry["shape"])
        for name, entry in golden["weights"].items()
    }
    return golden, tensors


def test_the_default_recipe_is_this_model():
    assert resolve([]).model == LEANEXE_MODEL


def test_tensors_convert_both_ways_in_the_original_order(shared):
    _, tensors = read_golden(shared / "golden/shakespeare-context64-steps100.json")
    again = to_leanexe(from_leanexe(tensors))
    assert list(again) == list(tensors)
    assert all(np.array_equal(again[name], tensors[name]) for name in tensors)


def test_one_generator_gives_the_original_weights_and_then_its_batches(shared):
    golden, tensors = read_golden(shared / "golden/names-context4-steps300.json")
    training, text = golden["training"], (shared / "corpora/names.txt").read_bytes()
    windows = torch.tensor(list(text[: len(text) * 9 // 10])).unfold(0, 5, 1)
    generator = torch.Generator().manual_seed(training["seed"])
    model = build_model(LEANEXE_MODEL, 256, 4, torch.float64, generator)
    optimizer = torch.optim.Adam(model.parameters(), training["learning_rate"])
    for _ in range(training["steps"]):
        batch = windows[torch.randint(len(windows), (training["batch_size"],), generator=generator)]
        optimizer.zero_grad()
        F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
    for name, trained in to_leanexe({key: value.numpy() for key, value in model.state_dict().items()}).items():
        np.testing.assert_allclose(trained, tensors[name], rtol=0, atol=1e-4)  # this run amplifies rounding


def test_the_probe_sees_the_original_ranges_under_the_original_names(shared):
    golden, tensors = read_golden(shared / "golden/shakespeare-context4-steps4000.json")
    text = (shared / "corpora/tiny-shakespeare.txt").read_bytes()
    windows = torch.tensor(list(text[: len(text) * 9 // 10])).unfold(0, 5, 1)
    inputs = [
        windows[torch.linspace(0, len(windows) - 1, 16384, dtype=torch.float64).long(), :4],
        torch.arange(256)[:, None].expand(256, 4),
        torch.randint(256, (16384, 4), generator=torch.Generator().manual_seed(1729)),
    ]
    model, seen = restore_model(LEANEXE_MODEL, 256, 4, from_leanexe(tensors)), {}
    with torch.no_grad():
        for batch in torch.cat(inputs).split(1024):
            model(batch, lambda name, values: seen.setdefault(name, []).extend(map(float, values.aminmax())))
    expected = golden["range_audit"]["ranges"]
    assert list(seen) == list(expected)
    for name, ends in seen.items():
        assert {"min": min(ends), "max": max(ends)} == pytest.approx(expected[name], rel=0, abs=1e-9)
