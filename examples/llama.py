"""A Llama with fresh weights, from a `transformers` config. Any further option goes to that config."""

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class Llama(nn.Module):
    def __init__(self, vocabulary, context, width=64, layers=2, heads=4, **config):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": heads}
        sizes |= {"vocab_size": vocabulary, "max_position_embeddings": context, "num_hidden_layers": layers}
        self.llama = LlamaForCausalLM(LlamaConfig(**sizes | config))

    def forward(self, tokens):
        return self.llama(tokens, use_cache=False).logits
