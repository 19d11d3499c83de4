"""GPT-2's names for the GPT's tensors and activations. Its blocks' matrices are [in, out]; ours are [out, in]."""

ACTIVATIONS = {"gelu-tanh": "gelu_new", "gelu": "gelu", "relu": "relu", "relu-squared": "relu2"}
END_OF_TEXT = "<|endoftext|>"

_PARTS = {
    "norm1": "ln_1",
    "qkv": "attn.c_attn",
    "attention": "attn.c_proj",
    "norm2": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}


def tensor_names(layers: int) -> dict[str, str]:
    """A map from our tensors' names to GPT-2's, without their `transformer.` prefix."""
    modules = {f"blocks.{i}.{ours}": f"h.{i}.{theirs}" for i in range(layers) for ours, theirs in _PARTS.items()}
    modules["norm_final"] = "ln_f"
    names = {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in modules.items() for kind in ("weight", "bias")}
    return {"token": "wte.weight", "position": "wpe.weight", **names, "head": "lm_head.weight"}
