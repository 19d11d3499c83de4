"""`tinygpt.load`: loading a trained model to generate text with."""

import os
import reprlib
from collections.abc import Iterator

from pydantic import ValidationError

from tinygpt.analysis.best_run import resolve_best
from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.inference.sampling import sample_pieces, usable_prompt
from tinygpt.settings.run import GenerationSettings
from tinygpt.system.errors import InputError, reason_of
from tinygpt.training.responses import restore_checked
from tinygpt.training.sources import fetch, with_tokenizer


class TrainedModel:
    """A loaded model that generates text.

    `model` is the PyTorch module, from token ids [B,T] to logits [B,T,V]; `tokenizer` encodes and decodes.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.allow_code()
        self.settings = checkpoint.settings
        self.tokenizer = checkpoint.tokenizer
        self._model = restore_checked(checkpoint)
        self.model = self._model.plain

    def generate(
        self,
        prompt: str | None = None,
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        window: int | None = None,
    ) -> str:
        """Return the prompt followed by `tokens` generated tokens. Defaults come from the run's `[generation]`.

        Temperature 0 is greedy, and `top_k` 0 draws among all tokens. `window` limits how many tokens the model
        sees at once; by default a GPT sees its context, and BDH the whole text.
        """
        return "".join(
            self.stream(prompt, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed, window=window)
        )

    def stream(
        self,
        prompt: str | None = None,
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        window: int | None = None,
    ) -> Iterator[str]:
        """The text of `generate`, piece by piece as it is drawn. The first piece is the prompt."""
        saved = self.settings.generation
        chosen = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "seed": seed}
        try:
            generation = GenerationSettings(**saved.model_dump() | {k: v for k, v in chosen.items() if v is not None})
        except ValidationError as error:
            problems = (f"{it['loc'][0]} is {reprlib.repr(it['input'])}, but {reason_of(it)}" for it in error.errors())
            raise InputError(*problems) from None
        if window is not None and (not isinstance(window, int) or not 1 <= window < 2**31):
            raise InputError(f"window is {window!r}, but should be a whole number from 1 to {2**31 - 1:,}")
        if prompt is None:
            prompt = usable_prompt(saved.prompt, self.tokenizer)
        elif not isinstance(prompt, str):
            raise InputError(f"the prompt should be text, not {type(prompt).__name__}")
        return sample_pieces(self._model, self.tokenizer, generation.model_copy(update={"prompt": prompt}), window)


def load(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str] | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> TrainedModel:
    """Load a checkpoint's file, a URL, a run id in `store`, or GPT-2 weights as a safetensors file or a folder.

    `tokenizer` is the file for a model that was trained on token ids.
    A model that is a user's own code is refused unless `trust_code` lets the code stored with it run.
    """
    location = None if store is None else os.fspath(store)
    checkpoint = fetch(resolve_best(os.fspath(source), location), location, trust_code=trust_code)
    return TrainedModel(with_tokenizer(checkpoint, None if tokenizer is None else os.fspath(tokenizer)))
