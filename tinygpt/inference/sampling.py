"""Text from a model: a prompt, and then its continuation."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tinygpt.data.tokenizers import LibraryTokenizer, Tokenizer
from tinygpt.inference.decoding import NextLogits, continuation
from tinygpt.inference.gpt2_names import END_OF_TEXT
from tinygpt.inference.streaming import stream_text
from tinygpt.settings.run import GenerationSettings
from tinygpt.system.errors import InputError, TinyGPTError

if TYPE_CHECKING:
    from tinygpt.models.interface import LanguageModel

_log = logging.getLogger(__name__)


def sample_pieces(
    model: "LanguageModel", tokenizer: Tokenizer, generation: GenerationSettings, window: int | None = None
) -> Iterator[str]:
    """The prompt, and then its continuation as it is drawn from a PyTorch model in evaluation mode."""
    from tinygpt.inference.decoder import Decoder  # This imports PyTorch.

    return _pieces(Decoder(model, window).logits_after, tokenizer, generation)


def _pieces(next_logits: NextLogits, tokenizer: Tokenizer, generation: GenerationSettings) -> Iterator[str]:
    """A prompt outside the vocabulary raises at once, before the first piece is asked for."""
    prompt = generation.prompt
    ids = tokenizer.encode(prompt)

    def pieces() -> Iterator[str]:
        yield prompt.encode(errors="surrogateescape").decode(errors="replace")
        tokens = continuation(next_logits, ids or [_opening(tokenizer)], generation)
        text = stream_text(tokenizer, ids, tokens)
        if prompt[-1:].isspace() and not tokenizer.decode(ids[-8:])[-1:].isspace():
            yield next(text, "").removeprefix(" ")  # the tokenizer dropped the prompt's space, and brings its own
        yield from text

    return pieces()


def sample_text(next_logits: NextLogits, tokenizer: Tokenizer, generation: GenerationSettings) -> str:
    """The sample after training. It cannot fail the run, and draws from no random stream but its own."""
    prompt = usable_prompt(generation.prompt, tokenizer)
    pieces = []
    try:
        for piece in _pieces(next_logits, tokenizer, generation.model_copy(update={"prompt": prompt})):
            pieces.append(piece)
    except (TinyGPTError, RuntimeError, MemoryError) as error:
        _log.warning("the sample stopped early: %s", error)
    return "".join(pieces)


def _opening(tokenizer: Tokenizer) -> int:
    """The unseen token that stands for an empty prompt: one after which a text is likely to begin."""
    end = tokenizer.library.token_to_id(END_OF_TEXT) if isinstance(tokenizer, LibraryTokenizer) else None
    if end is not None and end < tokenizer.vocabulary:
        return int(end)
    for text in ("\n", ".", "。", " "):
        with suppress(InputError):
            if ids := tokenizer.encode(text):
                return ids[-1]
    return 0


def usable_prompt(prompt: str, tokenizer: Tokenizer) -> str:
    """A recipe's prompt cannot know the corpus, so characters outside the vocabulary are left out."""

    def is_known(text: str) -> bool:
        try:
            tokenizer.encode(text)
        except InputError:
            return False
        return True

    return next(text for text in (prompt, "".join(filter(is_known, prompt)), "") if is_known(text))
