"""The distributions of a GPT's initial weights.

Values are drawn in float64, so that a seed gives the same start at every precision. Matrices are drawn as [in, out], as
the `leanexe` trainer draws them.
"""

import math

import torch
from torch import Generator, Tensor, nn

from tinygpt.settings.model import TRUNCATED_STD, ModelSettings


def draw_table(settings: ModelSettings, rows: int, std: float | None, generator: Generator) -> Tensor:
    table, scale = _blank(rows, settings.width), settings.init_scale
    if std is None:
        if settings.init == "xavier":
            return table.uniform_(-scale, scale, generator=generator)
        std = {"normal": scale, "scaled-normal": scale / rows**0.5, "lecun": settings.width**-0.5}[settings.init]
    return table.normal_(0, std, generator=generator)


def draw_matrix(settings: ModelSettings, inputs: int, outputs: int, generator: Generator) -> Tensor:
    matrix = _blank(inputs, outputs)
    match settings.init:
        case "normal":
            return matrix.normal_(0, settings.init_scale, generator=generator)
        case "scaled-normal":
            return matrix.normal_(0, settings.init_scale / math.sqrt(inputs), generator=generator)
        case "lecun":
            std = 1 / math.sqrt(inputs) / TRUNCATED_STD
            return nn.init.trunc_normal_(matrix, 0, std, -2 * std, 2 * std, generator=generator)
        case "xavier":
            bound = math.sqrt(6 / (inputs + outputs))
            return matrix.uniform_(-bound, bound, generator=generator)


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64)
