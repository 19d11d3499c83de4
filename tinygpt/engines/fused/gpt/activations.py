"""The names of the audited activations: the torch engine's, in the order in which the forward pass shows them."""

from tinygpt.models.gpt.leanexe import has_leanexe_shape
from tinygpt.settings.model import ModelSettings


def activation_names(model: ModelSettings) -> list[str]:
    def norm(name: str) -> list[str]:
        return [f"{name}_variance" if model.norm == "layer" else f"{name}_mean_square", name]

    family = model.activation.partition("-")[0]
    feedforward = {
        "linear": [],
        "mlp": [f"{family}_input", f"{family}_output"],
        "swiglu": ["swiglu_input", "swiglu_gate", "swiglu_output"],
    }[model.feedforward]
    attention = ["query", "key", "value", "scores", "attended"]
    block = [*norm("norm1"), *attention, "residual1", *norm("norm2"), *feedforward, "residual2"]
    prefixes = [""] if has_leanexe_shape(model) else [f"layer{index}." for index in range(model.layers)]
    return ["embedding", *(prefix + name for prefix in prefixes for name in block), *norm("norm_final"), "logits"]
