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


def computed_strips(settings: ModelSettings, length: int) -> list[tuple[range, list[range]]]:
    """For each row of tiles: its tokens, and the runs of tokens that they read. Plain attention is one tile.

    A tile is read if it is active, not in the future, and not wholly faded.
    """
    size, slowest = settings.tile or length, min(slopes(settings))
    reach = int(min(length, FADED / slowest)) if slowest else length
    spans = [range(start, min(start + size, length)) for start in range(0, length, size)]
    active = sorted(set(settings.active_tiles or ()))
    strips = []
    for row, readers in enumerate(spans):
        first = max(0, (readers.start - reach) // size)
        runs = [] if active else [range(spans[first].start, readers.stop)]
        for read in (spans[column] for tile_row, column in active if tile_row == row and column >= first):
            start = runs.pop().start if runs and runs[-1].stop == read.start else read.start
            runs.append(range(start, read.stop))
        strips.append((readers, runs))
    return strips
