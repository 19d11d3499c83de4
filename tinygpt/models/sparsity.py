"""Which of BDH's neurons and attention tiles are computed, and how its scores decay."""

from tinygpt.settings.model import ModelSettings

FADED = 46.0
"""A decay below exp(−FADED), about 1e-20, counts as 0: it changes no result, and subnormal numbers are slow."""


def slopes(settings: ModelSettings) -> tuple[float, ...]:
    """Each head's rate of decay per token; 0 without ALiBi."""
    heads = range(settings.heads)
    return settings.alibi_slopes or tuple(2 ** (-head / settings.heads) if settings.alibi else 0.0 for head in heads)


def active_neurons(settings: ModelSettings) -> list[range]:
    """The runs of neurons that are computed in every head."""
    if settings.active_neuron_blocks is None:
        return [range(settings.neurons)]
    size = settings.neuron_block
    return [range(settings.neurons)[i * size : (i + 1) * size] for i in sorted(set(settings.active_neuron_blocks))]


def tile_spans(settings: ModelSettings, length: int) -> list[range]:
    """The positions in each tile of `length` tokens. Plain attention is one tile."""
    size = settings.tile or length
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def computed_tiles(settings: ModelSettings, length: int) -> list[tuple[int, int]]:
    """The (row, column) tiles that are active, not in the future, and not wholly faded."""
    spans, slowest = tile_spans(settings, length), min(slopes(settings))
    active = set(settings.active_tiles or ())
    return [
        (row, column)
        for row in range(len(spans))
        for column in range(row + 1)
        if (not active or (row, column) in active) and slowest * (spans[row][0] - spans[column][-1]) <= FADED
    ]
