"""Initial weights, drawn from one generator.

They are drawn in float64 and as [in, out], in the order of the forward pass. That is `leanexe`'s stream, and it
gives a seed the same start at every precision.
"""

import math

import torch
from torch import Generator, Tensor, nn

from tinygpt.models.bdh import BDH
from tinygpt.models.gpt import GPT, Block
from tinygpt.settings.model import ModelSettings

_TRUNCATED_STD = 0.87962566103423978  # of a standard normal cut at ±2


@torch.no_grad()
def initialise_gpt(model: GPT, generator: Generator) -> None:
    settings = model.settings
    model.token.copy_(_table(settings, model.vocabulary, settings.token_std, generator))
    if model.position is not None:
        model.position.copy_(_table(settings, model.context, settings.position_std, generator))

    def fill(weight: Tensor, factor: float = 1.0) -> None:
        outputs, inputs = weight.shape
        drawn = _matrix(settings, inputs, outputs, generator)
        weight.copy_(drawn.T * factor if factor else torch.zeros(()))

    residual = {"plain": 1.0, "scaled": 1 / math.sqrt(2 * settings.layers), "zero": 0.0}[settings.residual_init]
    for block in model.blocks:
        assert isinstance(block, Block)
        for weight in block.qkv.weight.chunk(3):
            fill(weight)
        fill(block.attention.weight, residual)
        if block.expand is not None:
            fill(block.expand.weight)
        fill(block.contract.weight, residual)
    if model.head is not None:
        fill(model.head, 0.0 if settings.head_init == "zero" else 1.0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()


@torch.no_grad()
def initialise_bdh(model: BDH, generator: Generator) -> None:
    settings = model.settings
    for parameter in model.parameters():
        std = settings.token_std if parameter is model.token else None
        parameter.copy_(_blank(*parameter.shape).normal_(0, std or settings.init_scale, generator=generator))


def _table(settings: ModelSettings, rows: int, std: float | None, generator: Generator) -> Tensor:
    table, scale = _blank(rows, settings.width), settings.init_scale
    if std is None:
        if settings.init == "xavier":
            return table.uniform_(-scale, scale, generator=generator)
        std = {"normal": scale, "scaled-normal": scale / rows**0.5, "lecun": settings.width**-0.5}[settings.init]
    return table.normal_(0, std, generator=generator)


def _matrix(settings: ModelSettings, inputs: int, outputs: int, generator: Generator) -> Tensor:
    matrix = _blank(inputs, outputs)
    match settings.init:
        case "normal":
            return matrix.normal_(0, settings.init_scale, generator=generator)
        case "scaled-normal":
            return matrix.normal_(0, settings.init_scale / math.sqrt(inputs), generator=generator)
        case "lecun":
            std = 1 / math.sqrt(inputs) / _TRUNCATED_STD
            return nn.init.trunc_normal_(matrix, 0, std, -2 * std, 2 * std, generator=generator)
        case "xavier":
            bound = math.sqrt(6 / (inputs + outputs))
            return matrix.uniform_(-bound, bound, generator=generator)


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64)
