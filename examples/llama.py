"""A Llama with fresh weights, from a `transformers` config. Any further option goes to that config."""

from transformers import LlamaConfig, LlamaForCausalLM


def Llama(vocabulary, context, width=64, layers=2, heads=4, **config):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": heads}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": context, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes | config))
