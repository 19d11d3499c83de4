"""Models of `transformers` at a small size, as a user would wrap them."""

from transformers import AutoConfig, AutoModelForCausalLM


def Net(vocabulary, context, family, width, layers, heads):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": context, "bos_token_id": 0, "eos_token_id": 0}
    if family != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": heads // 2, "head_dim": width // heads}
    if family == "gemma2":  # Only attention that is written out has its cap.
        sizes |= {"sliding_window": context // 2, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, use_cache=False, **sizes))
