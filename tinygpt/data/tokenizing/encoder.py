"""Tokenizing a corpus piece by piece, and counting the text that the tokenizer has no token for."""

import logging
import reprlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.tokenizing.tokenizers import ByteTokenizer, CharacterTokenizer, LibraryTokenizer, Tokenizer
from tinygpt.system.errors import InputError

CODE_POINTS = 0x110000
MOST_LOST = 0.1
"""The largest share of a corpus that may lack tokens.

Unknown tokens are easy to predict, so beyond this share the loss would mean nothing.
"""

_log = logging.getLogger(__name__)


def code_points(piece: NDArray[Any]) -> NDArray[Any]:
    return np.frombuffer(piece.tobytes().decode().encode("utf-32-le"), "<u4")


class Encoder:
    """Turns pieces of a corpus (raw bytes, or clean UTF-8 text) into token ids, and counts what it cannot encode."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._size, self.lost = tokenizer, 0, Counter[str | bytes]()
        if isinstance(tokenizer, ByteTokenizer | CharacterTokenizer):
            symbols = [symbol if isinstance(symbol, int) else ord(symbol) for symbol in tokenizer.symbols]
            # A lookup table from byte or code point to token id, with -1 for those outside the vocabulary.
            self._ids = np.full(CODE_POINTS, -1, np.int32)
            self._ids[symbols] = np.arange(len(symbols))

    def __call__(self, piece: NDArray[Any]) -> NDArray[Any]:
        self._size += len(piece)
        if isinstance(self._tokenizer, LibraryTokenizer):
            found, lost = self._tokenizer.encode_and_count_lost(piece.tobytes().decode())
            self.lost.update(dict[str | bytes, int](lost.items()))
            return np.array(found)
        of_bytes = isinstance(self._tokenizer, ByteTokenizer)
        symbols = piece if of_bytes else code_points(piece)
        ids: NDArray[Any] = self._ids[symbols]
        if ids.min() < 0:  # only with the tokenizer of a checkpoint
            self.lost.update(bytes([it]) if of_bytes else chr(it) for it in symbols[ids < 0].tolist())
        return ids

    def check_lost_text(self, corpus_name: str) -> None:
        """Report the text that had no token. Call it after the whole corpus has been encoded.

        With a tokenizer of the `tokenizers` library, up to `MOST_LOST` of the corpus gets a warning. Any more, or any
        at all with another tokenizer, raises InputError.
        """
        if not self.lost:
            return
        examples = ", ".join(reprlib.repr(text) for text, _ in self.lost.most_common(8))
        examples += ", …" if len(self.lost) > 8 else ""
        if not isinstance(self._tokenizer, LibraryTokenizer):
            raise InputError(
                f"corpus {corpus_name} has {examples}, which the checkpoint's vocabulary lacks. Remove them, or use "
                "a model of bytes or BPE, which lacks nothing."
            )
        share = sum(len(str(text).encode()) * count for text, count in self.lost.items()) / self._size
        what = f"corpus {corpus_name}: the tokenizer has no token for {100 * share:.3g}% of it ({examples})"
        if share > MOST_LOST:
            raise InputError(f"{what}. Use another tokenizer, such as data.tokenizer=characters without --from.")
        _log.warning("%s. That text is unknown or left out, which lowers the loss", what)
