"""The sample that some recipes take after training."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.engines.fused.gpt.grouping import round_up
from tinygpt.engines.fused.gpt.layout import TOKEN_MULTIPLE
from tinygpt.engines.interface import Engine, Floats
from tinygpt.engines.registry import make_engine
from tinygpt.inference.decoding import NextLogits, rereading
from tinygpt.inference.sampling import sample_text


def sample(checkpoint: Checkpoint) -> str:
    return sample_text(_next_logits(checkpoint), checkpoint.tokenizer, checkpoint.settings.generation)


def _next_logits(checkpoint: Checkpoint) -> NextLogits:
    """A fused run samples on its own kernel, so that it never imports PyTorch."""
    settings, vocabulary = checkpoint.settings, checkpoint.tokenizer.vocabulary
    if settings.engine != "fused":
        from tinygpt.inference.decoder import Decoder
        from tinygpt.models.build import restore_model

        return Decoder(restore_model(settings.model, vocabulary, settings.context, checkpoint.weights)).logits_after

    one_window = settings.training.model_copy(update={"batch_size": 1})

    @lru_cache(maxsize=1)
    def engine_for(context: int) -> Engine:
        engine = make_engine(settings.model_copy(update={"training": one_window, "context": context}), vocabulary, 0)
        engine.load_weights(
            {name: it[:context] if name == "position" else it for name, it in checkpoint.weights.items()}
        )
        return engine

    def last_logits(tokens: Sequence[int]) -> Floats:
        # A kernel computes its whole context, so a text that is still short gets a shorter one.
        engine = engine_for(min(settings.context, round_up(len(tokens), TOKEN_MULTIPLE)))
        logits: Floats = engine.logits(np.array([tokens]), len(tokens) - 1)[0, 0]
        return logits

    return rereading(last_logits, settings.context)
