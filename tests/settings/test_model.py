import pytest

from tinygpt.settings.layers import parse_assignments
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.resolve import resolve
from tinygpt.system.errors import InputError


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("model.tile=8", "model.tile can be set only where model.kind is 'bdh'"),
        ("recipe=bdh model.qk_norm=true", "model.qk_norm can be set only where model.kind is 'gpt'"),
        ("model.kind=bdh", "start from another recipe"),
        ("model.heads=3", "must be a multiple of model.heads"),
        ("model.width=6 model.positions=rotary", "to be even, and it is 3"),
        ("model.tied_head=true model.head_init=zero", "needs model.tied_head = false"),
        ("recipe=bdh model.width=4 model.neuron_ratio=3", "whole, even number"),
        ("recipe=bdh model.alibi_slopes=[1,2]", "each of 4 heads, not 2"),
        ("recipe=bdh model.alibi=false model.alibi_slopes=[1,1,1,1]", "needs model.alibi = true"),
        ("recipe=bdh model.tile=none model.active_tiles=[[0,0]]", "needs model.tile"),
        ("recipe=bdh model.active_tiles=[[0,1]]", "would read the future"),
        ("recipe=bdh model.active_neuron_blocks=[128]", "blocks 0 to 127"),
        ("recipe=bdh model.active_neuron_blocks=[]", "should not be empty"),
        ("recipe=bdh model.neuron_block=3", "multiple of 2"),
    ],
)
def test_options_that_do_not_fit_are_explained(assignments, message):
    with pytest.raises(InputError, match=message):
        resolve([parse_assignments(assignments.split())])


def test_every_option_that_is_documented_for_one_kind_is_refused_for_the_other():
    changed = {
        "GPT:": {
            "positions": "rotary",
            "qk_norm": True,
            "norm": "rms",
            "feedforward": "linear",
            "feedforward_ratio": 2,
            "activation": "relu",
            "biases": "none",
            "tied_head": False,
            "head_bias": True,
            "init": "lecun",
            "dropout_on": "attention",
            "position_std": 1,
            "residual_init": "zero",
            "head_init": "zero",
            "previous_token": True,
            "hashed_pairs": 2,
            "convolution": 2,
        },
        "BDH:": {
            "neuron_ratio": 2,
            "threshold": 1,
            "alibi": True,
            "alibi_slopes": [1],
            "tile": 2,
            "active_tiles": [[0, 0]],
            "neuron_block": 2,
            "active_neuron_blocks": [0],
        },
    }
    for name, field in ModelSettings.model_fields.items():
        if (label := field.description[:4]) in changed:
            with pytest.raises(ValueError, match=f"model.{name} can be set only"):
                ModelSettings(kind="bdh" if label == "GPT:" else "gpt", **{name: changed[label][name]})


def test_settings_survive_json_with_every_default_written_out():
    settings = ModelSettings(kind="bdh", tile=4, active_tiles=[[1, 0]], alibi=True, alibi_slopes=[1, 0, 0.5, 2])
    assert ModelSettings.model_validate_json(settings.model_dump_json()) == settings
