"""The sample that some recipes take after training."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.engines.interface import Engine, Floats
from tinygpt.engines.registry import engine_spec, make_engine
from tinygpt.inference.sampling import NextLogits, rereading, sample_text
from tinygpt.models.registry import model_spec


def sample(checkpoint: Checkpoint) -> str:
    return sample_text(_next_logits(checkpoint), checkpoint.tokenizer, checkpoint.settings.generation)


def _next_logits(checkpoint: Checkpoint) -> NextLogits:
    """A run whose engine needs no PyTorch samples on that engine, so that it never imports PyTorch."""
    settings, vocabulary = checkpoint.settings, checkpoint.tokenizer.vocabulary
    # A checkpoint in the original trainer's format names no engine.
    multiple = None if settings.engine == "auto" else engine_spec(settings).sampling_multiple(settings)
    if multiple is None:
        from tinygpt.inference.decoder import Decoder
        from tinygpt.models.build import restore_model

        return Decoder(restore_model(settings.model, vocabulary, settings.context, checkpoint.weights)).logits_after

    one_window = settings.training.model_copy(update={"batch_size": 1})

    @lru_cache(maxsize=1)
    def engine_for(context: int) -> Engine:
        engine = make_engine(settings.model_copy(update={"training": one_window, "context": context}), vocabulary, 0)
        engine.load_weights(dict(model_spec(settings.model).for_context(checkpoint.weights, context)))
        return engine

    def last_logits(tokens: Sequence[int]) -> Floats:
        # A kernel computes its whole context, so a text that is still short gets a shorter one.
        engine = engine_for(min(settings.context, math.ceil(len(tokens) / multiple) * multiple))
        logits: Floats = engine.logits(np.array([tokens]), len(tokens) - 1)[0, 0]
        return logits

    return rereading(last_logits, settings.context)
