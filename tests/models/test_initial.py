import pytest
import torch

from tinygpt.models.build import build_model
from tinygpt.settings.model import ModelSettings

QKV, ATTENTION, CONTRACT = (f"blocks.1.{name}.weight" for name in ("qkv", "attention", "contract"))


def build(seed=0, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(seed)
    return build_model(ModelSettings(width=64, **options), 400, 100, dtype, generator).state_dict()


@pytest.mark.parametrize(
    ("options", "deviations"),
    [
        ({"position_std": 0.01}, {"token": 0.02, "position": 0.01, QKV: 0.02, CONTRACT: 0.02}),
        ({"residual_init": "scaled"}, {QKV: 0.02, ATTENTION: 0.01, CONTRACT: 0.01}),
        ({"init": "scaled-normal"}, {"token": 0.001, "position": 0.002, QKV: 0.02 / 8, CONTRACT: 0.02 / 16}),
        ({"init": "lecun", "tied_head": False}, {"token": 1 / 8, "position": 1 / 8, CONTRACT: 1 / 16, "head": 1 / 8}),
        ({"init": "xavier"}, {"token": 0.02 / 3**0.5, QKV: 1 / 8, CONTRACT: (2 / 320) ** 0.5}),
        (
            {"residual_init": "zero", "head_init": "zero", "tied_head": False, "token_std": 1},
            {"token": 1, QKV: 0.02, ATTENTION: 0, CONTRACT: 0, "head": 0},
        ),
        ({"kind": "bdh", "neuron_ratio": 4, "token_std": 1}, {"token": 1, "encoder": 0.02, "head": 0.02}),
    ],
)
def test_each_scheme_has_its_deviations(options, deviations):
    state = build(**options)
    assert {name: float(state[name].std()) for name in deviations} == pytest.approx(deviations, rel=0.04)


def test_lecun_is_cut_at_two_deviations():
    assert build(init="lecun")[QKV].abs().max() <= 2 / 8 / 0.8796


def test_biases_start_at_zero_and_scales_at_one():
    vectors = {name: values for name, values in build(head_bias=True).items() if values.ndim == 1}
    assert len(vectors) == 19
    assert all((values == (0 if name.endswith("bias") else 1)).all() for name, values in vectors.items())


@pytest.mark.parametrize("options", [{}, {"init": "lecun"}, {"kind": "bdh", "neuron_ratio": 4}])
def test_weights_depend_on_the_generator_alone_at_any_precision(options):
    before = torch.get_rng_state()
    single, double, other = build(**options), build(dtype=torch.float64, **options), build(seed=1, **options)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(single[name], double[name].float()) for name in single)
    assert not torch.equal(single["token"], other["token"])
