"""The sizes of a user's model. Another process measures them, once for each set of options."""

from typing import NamedTuple

from tinygpt.own_code.isolation import try_out
from tinygpt.own_code.loading import Factory


class Sizes(NamedTuple):
    """Work and activations are those of one window."""

    layers: list[tuple[str, tuple[int, ...], int, int]]
    """Each module's name, the shape of its largest parameter, its number of parameters, and its FLOPs."""
    shapes: dict[str, tuple[int, ...]]
    """Of the `state_dict()`."""
    roles: dict[str, str]
    """What each trained parameter is: a `table`, a `head`, a hidden `matrix`, or `other`."""
    matrix_inputs: dict[str, int]
    """For each hidden matrix, how many values an output sums over."""
    embeddings: int
    activations: int
    uncounted_share: float
    """Roughly the work that the layers' FLOPs leave out, as a multiple of them."""
    uncounted_operation: str
    """The one that does most of that work."""
    metrics: frozenset[str]
    """The names of the metrics that it returns, in training or in evaluation."""


known_sizes: dict[tuple[Factory, int, int], Sizes] = {}
"""By the arguments of `sizes_of`. A process that has run the model for another reason adds to it."""


def sizes_of(model: Factory, vocabulary: int, context: int) -> Sizes:
    if (key := (model, vocabulary, context)) not in known_sizes:
        known_sizes[key] = try_out({model.kind: model.code}, "tinygpt.own_code.measuring:measure", *key)
    return known_sizes[key]
