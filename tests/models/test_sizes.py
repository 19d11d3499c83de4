import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tinygpt.engines.registry import process_bytes
from tinygpt.models import registry
from tinygpt.models.build import build_model
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.settings.layers import Layer, parse_assignments
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.resolve import resolve
from tinygpt.system.errors import InputError
from tinygpt.training.checks import check_model, resolve_auto

VOCABULARY, CONTEXT = 50, 20
BDH = {"kind": "bdh", "neuron_ratio": 8}
VARIANTS = [
    {},
    {"biases": "except-qkv", "tied_head": False, "head_bias": True, "feedforward_ratio": 2.5},
    {"feedforward": "swiglu", "feedforward_ratio": 2.5, "previous_token": True, "hashed_pairs": 3, "convolution": 4},
    {"feedforward": "linear", "dropout": 0.1, "dropout_on": "attention"},
    {"biases": "none", "activation": "relu", "dropout": 0.1, "head_bias": True},
    {"positions": "rotary", "qk_norm": True, "norm": "rms", "activation": "relu-squared"},
    BDH,
    BDH | {"tile": 8, "dropout": 0.1},
    BDH | {"tile": 4, "alibi": True, "alibi_slopes": [9] * 4},
    BDH | {"tile": 8, "active_tiles": [[0, 0], [2, 1]], "neuron_block": 24, "active_neuron_blocks": [0, 2]},
]


@pytest.fixture(params=VARIANTS, ids=str)
def model(request):
    settings = ModelSettings(width=32, **request.param)
    return build_model(settings, VOCABULARY, CONTEXT, torch.float32, torch.Generator())


def recipe(name):
    return resolve([Layer({"recipe": name})])


@pytest.mark.parametrize(
    ("name", "vocabulary", "parameters"),
    [
        ("leanexe", 256, 2_488),
        ("gpt2-nano", 1024, 531_968),
        ("flax-tinygpt", 5840, 11_313_872),
        ("char-gpt-tiny", 65, 108_417),
        ("char-gpt-2m", 65, 1_969_465),
        ("char-gpt-10m", 65, 10_770_881),
        ("bdh", 256, 25_296_896),
        ("bdh-small", 256, 10_715_136),
        ("bdh-large", 256, 85_131_264),
    ],
)
def test_recipes_have_the_sizes_of_their_originals(name, vocabulary, parameters):
    settings = recipe(name)
    assert registry.parameter_count(settings.model, vocabulary, settings.context) == parameters


def test_other_known_sizes():
    assert registry.parameter_count(LEANEXE_MODEL, 256, 128) == 2472 + 4 * 128
    assert registry.parameter_count(ModelSettings(width=768, layers=12, heads=12), 50257, 1024) == 124_439_808
    plain = recipe("bdh").model.model_copy(update={"tile": None})
    assert round(16 * sum(layer.flops for layer in registry.layers(plain, 256, 512)) / 1e9, 2) == 4175.78


def test_shapes_and_parameters_are_the_real_ones(model):
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    assert registry.weight_shapes(model.settings, VOCABULARY, CONTEXT) == shapes
    assert registry.parameter_count(model.settings, VOCABULARY, CONTEXT) == sum(p.numel() for p in model.parameters())


def test_flops_are_those_that_pytorch_counts(model):
    # A probe makes the GPT spell out its attention, which the counter cannot see inside the CPU's fused kernel.
    probe = (lambda *_: None) if model.settings.kind == "gpt" else None
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, CONTEXT, dtype=torch.long), probe)
    assert (
        sum(layer.flops for layer in registry.layers(model.settings, VOCABULARY, CONTEXT)) == counter.get_total_flops()
    )


def test_activation_values_are_near_what_autograd_keeps(model):
    def kept(windows):
        saved, tokens = [], torch.zeros(windows, CONTEXT, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(lambda values: saved.append(values), lambda _: None):
            F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        storages = [values.untyped_storage() for values in saved]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 4

    assert registry.activation_values(model.settings, VOCABULARY, CONTEXT) == pytest.approx(kept(3) - kept(2), rel=0.05)


def test_memory_is_sized_before_a_group_that_gives_muon_a_vector_is_refused():
    group = ['optimizer.groups.taps.match=["*convolution*"]', "optimizer.groups.taps.muon=true"]
    settings = resolve_auto(resolve([parse_assignments(["recipe=speedrun-3", "engine=fused", *group])]))
    assert process_bytes(settings, 11) > 0
    with pytest.raises(InputError, match=r"convolution1\.weight is not a matrix"):
        check_model(settings, 11)
