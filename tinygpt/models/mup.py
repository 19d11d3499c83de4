"""muP's rates: what keeps a rate that was tuned at `model.base_width` right at other widths.

An update should move each activation by as much at every width. The rates that do so follow from how each parameter's
shape differs from the base model's, so one rule serves the GPT and a user's model. The other parts of muP, the initial
weights and the divisors of scores and logits, belong to the model: see `ModelSettings` for the GPT's.
"""

import math

from tinygpt.models.registry import model_spec
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.optimizer import RateFactors
from tinygpt.system.errors import InputError


def rate_factors(model: ModelSettings, vocabulary: int, context: int) -> dict[str, RateFactors]:
    """By name, those of each parameter whose rate is not the base model's."""
    if model.base_width is None:
        return {}
    spec, base = model_spec(model), model.base_model
    try:
        base_shapes = spec.weight_shapes(base, vocabulary, context)
    except InputError as error:
        raise InputError(f"muP needs the model at model.base_width = {model.base_width} too. There: {error}") from None
    shapes = spec.weight_shapes(model, vocabulary, context)
    inputs, base_inputs = (spec.matrix_inputs(it, vocabulary, context) for it in (model, base))
    found = {}
    for name, role in spec.roles(model, vocabulary, context).items():
        shape, base_shape = shapes.get(name, ()), base_shapes.get(name, ())
        if len(shape) != len(base_shape):
            raise InputError(
                f"{model.kind} has no such {name} at model.base_width = {model.base_width}, so muP has no rate for it. "
                "Let the width change only the sizes of parameters."
            )
        fan_in, base_fan_in = inputs.get(name, math.prod(shape[1:])), base_inputs.get(name, math.prod(base_shape[1:]))
        is_convolution = role == "other" and sum(a != b for a, b in zip(shape, base_shape, strict=True)) > 1
        if role == "matrix" or is_convolution:
            # Adam moves each entry by the rate, and an output sums over them all. Muon fixes the update's spectral
            # norm, which should be √(outputs / inputs). It is, unless there are fewer outputs than inputs.
            aspect, base_aspect = math.prod(shape) / fan_in**2, math.prod(base_shape) / base_fan_in**2
            found[name] = RateFactors(base_fan_in / fan_in, math.sqrt(min(1, aspect) / min(1, base_aspect)))
        else:  # Each entry should move as far as in the base model, and Muon's steps shrink as its rows grow longer.
            found[name] = RateFactors(1.0, math.sqrt(fan_in / base_fan_in))
    return {name: it for name, it in found.items() if it != RateFactors()}
