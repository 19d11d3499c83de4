"""Text from tokens as they arrive, where a character can span tokens and a token can change the spacing before it."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tinygpt.data.tokenizers import Tokenizer

_LAG = 3  # tokens: the rest of a four-byte character
_KEPT = 32  # tokens decoded again with each new one, at least


def stream_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to the prompt's. Each piece comes once a few more tokens have left it unchanged."""
    ids = list(prompt[-_KEPT:])
    text = shown = tokenizer.decode(ids)
    readings = deque([text], maxlen=_LAG + 1)
    for token in tokens:
        ids.append(token)
        readings.append(text := tokenizer.decode(ids))
        if len(readings) <= _LAG:
            continue
        settled = os.path.commonprefix(list(readings))  # noqa: RUF071 - texts, not paths
        if piece := _beyond(settled, shown):
            yield piece
            shown = settled
        if len(ids) > 2 * _KEPT and text.startswith(shown):
            waiting = len(text) - len(shown)
            del ids[:-_KEPT]
            text = tokenizer.decode(ids)
            shown = text[: max(0, len(text) - waiting)]
            readings = deque([text], maxlen=_LAG + 1)
    if piece := _beyond(text, shown):
        yield piece


def _beyond(text: str, shown: str) -> str:
    """What follows the part already shown, even if that part's spacing has changed since."""
    if text.startswith(shown):
        return text[len(shown) :]
    marks = len("".join(shown.split()))
    found = re.match(rf"(?:\s*\S){{{marks}}}", text)
    return text[found.end() :] if found else ""
