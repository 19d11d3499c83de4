"""The claim that two groups share their batches, against the windows that the engines really train on."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import tinygpt
from tests.rigs.stores import TINY, plan_of, sweep_here
from tinygpt.analysis.grouping.pairing import batches_of
from tinygpt.data.windows import next_batches
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.registry import make_engine
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCH, OWN = {"engine": "torch"}, {"engine": "torch", "model.kind": f"{EXAMPLES}/lstm.py:LSTM"}
SMALL = {"recipe": "speedrun-2", "context": 8, "model.width": 16, "model.layers": 1, "model.heads": 2}
CHANGES = [
    {},
    TORCH,
    TORCH | {"precision": "float64"},
    {"model.width": 24},
    TORCH | {"model.width": 24},
    TORCH | {"model.feedforward_ratio": 1},
    TORCH | {"model.heads": 1, "model.dropout": 0.1, "model.residual_init": "scaled", "model.biases": "all"},
    {"optimizer.kind": "adamw", "optimizer.learning_rate": 0.1},
    TORCH | {"optimizer.kind": f"{EXAMPLES}/lion.py:Lion"},
    OWN | {"model.options.width": 4},
    OWN | {"model.options.width": 6},
    TORCH | {"training.batches": "shuffled"},
    TORCH | {"training.batches": "shuffled", "optimizer.kind": "adamw"},
    {"context": 6},
    {"training.batch_size": 4},
    TORCH | {"data.training_share": 0.8},
]


@pytest.mark.parametrize("recipe", [SMALL, {"recipe": "leanexe"}], ids=["separate streams", "a single stream"])
def test_groups_are_paired_exactly_when_the_engines_draw_the_same_windows(recipe, tmp_path, monkeypatch):
    drawn, found = [], []

    def recorded(*arguments):
        drawn.append((batches := next_batches(*arguments))[0])
        return batches

    for module in ("fused.float32", "pytorch"):
        monkeypatch.setattr(f"tinygpt.engines.{module}.engine.next_batches", recorded)
    randint = Twister.randint  # The leanexe kernel draws its own.
    if recipe is not SMALL:
        monkeypatch.setattr(Twister, "randint", lambda *given: drawn.append(randint(*given)) or drawn[-1])
    [planned] = plan_of('corpora = ["builtin:prose"]', tmp_path).configurations
    for change in CHANGES:
        engine = "fused" if recipe is SMALL or "model.width" not in change else "torch"
        settings = resolve([Layer(recipe | TINY | {"engine": engine}), Layer(change)])
        drawn.clear()
        tokens = np.zeros(round(1000 * settings.data.training_share), np.uint8)
        make_engine(settings, 256, 5).advance(tokens, np.full(2, 1e-3))
        its = planned.model_validate(planned.model_dump() | {"settings": settings.model_dump(mode="json")})
        found.append((change, batches_of([its]), np.concatenate(drawn).tolist()))
    for (first, claim, starts), (second, other_claim, other_starts) in combinations(found, 2):
        assert (claim == other_claim) == (starts == other_starts), (first, second)
    assert sum(starts == found[0][2] for *_, starts in found) == (11 if recipe is SMALL else 8)


def test_runs_from_checkpoints_are_paired_if_they_have_one_parent_or_each_seed_has_its_own(tmp_path):
    store, rates = tmp_path / "store", {"grid.optimizer.learning_rate": [0.001, 0.01]}
    for seed in (0, 1):
        tinygpt.train("builtin:prose", parent := tmp_path / f"{seed}.safetensors", seed=seed, overrides=TINY)
        sweep_here(store, "0-1", "tuned", start_from=str(parent), **rates)
    assert tinygpt.results(store).compare("tuned")["paired"].to_list() == [None, True, False, False]
    sweep_here(store, "0-1", "first", **rates)
    sweep_here(store, None, "second", start_from="first")
    assert tinygpt.results(store).compare("second")["paired"].to_list() == [None, True]
