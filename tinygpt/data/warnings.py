"""Warnings, given before training, that a corpus will make a run's losses misleading."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.datasets import Dataset
from tinygpt.data.splits import held_out_by, release
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer, CharacterTokenizer
from tinygpt.data.windows import Starts, evenly_spaced, gather
from tinygpt.settings.run import Settings

PASSAGE_BYTES = 96
"""A passage counts as occurring in training if this many of its tokens' bytes do. Stock phrases are shorter."""

_STRIDE = 16
_PASSAGES = 1024
_CHUNK = 2**21
_FACTORS = np.random.PCG64(0).random_raw(PASSAGE_BYTES // _STRIDE + 1) | np.uint64(1)
_FILTER_BITS = 22

_BLOCK_BYTES = 128
_BYTES_PER_PIECE = 4
"""About what a token of a tokenizer of word pieces stands for."""
_BLOCKS = 512
_LEAST_BLOCKS = 6


def shared_share(training: NDArray[Any], validation: NDArray[Any]) -> float:
    """The share of the validation split's passages that also occur in the training split, estimated from a sample.

    Training is hashed only at every 16th byte, and each passage at 16 neighbouring starts, of which one meets that.
    """
    training, validation = training.view(np.uint8), validation.view(np.uint8)
    length = PASSAGE_BYTES + _STRIDE
    if len(validation) < length:
        return 0.0
    passages = _sample(validation, evenly_spaced(len(validation) - length + 1, _PASSAGES), length)
    hashes = np.hstack([_hashes(passages[:, shift : shift + PASSAGE_BYTES]) for shift in range(_STRIDE)])
    may_match = np.zeros(2**_FILTER_BITS, bool)
    may_match[hashes >> np.uint64(64 - _FILTER_BITS)] = True
    wanted = np.unique(hashes)
    is_found = np.zeros(len(wanted), bool)
    for start in range(0, len(training) - PASSAGE_BYTES + 1, _CHUNK):
        chunk = training[start : start + _CHUNK + PASSAGE_BYTES]
        found = _hashes(chunk[: len(chunk) // _STRIDE * _STRIDE])
        found = found[may_match[found >> np.uint64(64 - _FILTER_BITS)]]
        places = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == found]] = True
        release(training)
    return float(is_found[np.searchsorted(wanted, hashes)].any(axis=1).mean())


def _sample(tokens: NDArray[Any], starts: Starts, length: int) -> NDArray[Any]:
    """Like `gather`, a few at a time: touching one page of a file can map megabytes around it."""
    rows = []
    for first in range(0, len(starts), 16):
        rows.append(gather(tokens, starts[first : first + 16], length))
        release(tokens)
    return np.concatenate(rows)


def _hashes(content: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Along the last axis, a hash of the `PASSAGE_BYTES` that start at each multiple of the stride."""
    words = np.array(content).view(np.uint64)
    strides = words[..., 0::2] * _FACTORS[-1] + words[..., 1::2]
    strides ^= strides >> np.uint64(29)
    count = strides.shape[-1] - PASSAGE_BYTES // _STRIDE + 1
    hashes: NDArray[np.uint64] = np.zeros_like(strides[..., :count])
    for index, factor in enumerate(_FACTORS[:-1]):
        hashes += strides[..., index : index + count] * factor
    return hashes


def unlikeness(dataset: Dataset) -> float:
    """How many bits per byte better the validation text is predicted from itself than from as much training text.

    The predictors are tables of byte pairs. For two samples of one text it is about 0, however hard that text is.
    """
    is_fine = isinstance(dataset.tokenizer, ByteTokenizer | CharacterTokenizer)
    block = _BLOCK_BYTES if is_fine else _BLOCK_BYTES // _BYTES_PER_PIECE
    count = min(_BLOCKS, len(dataset.training) // block, len(dataset.validation) // block)
    if count < _LEAST_BLOCKS or dataset.examples:
        return 0.0
    # Each half of the validation sample is scored in turn, by the other half and by a sample of training.
    training, validation = (_blocks(dataset, it, count, block) for it in (dataset.training, dataset.validation))
    gaps = [
        _bits(training[half::2], validation[half::2]) - _bits(validation[1 - half :: 2], validation[half::2])
        for half in (0, 1)
    ]
    return sum(gaps) / 2


def _blocks(dataset: Dataset, tokens: NDArray[Any], count: int, block: int) -> list[NDArray[np.intp]]:
    """The byte pairs, as numbers below 256², of each of `count` evenly spaced stretches of a split's text."""
    pairs = []
    for text in _sample(tokens, evenly_spaced(len(tokens) // block, count) * block, block):
        if not isinstance(dataset.tokenizer, ByteTokenizer):
            text = np.frombuffer(dataset.tokenizer.decode(text.tolist()).encode(), np.uint8)
        pairs.append(256 * text[:-1].astype(np.intp) + text[1:])
    return pairs


def _bits(fitted: list[NDArray[np.intp]], scored: list[NDArray[np.intp]]) -> float:
    """Bits per byte of a table of pairs that falls back on single bytes (Witten-Bell smoothing)."""
    counts = np.bincount(np.concatenate(fitted), minlength=256**2).reshape(256, 256)
    singles = (counts.sum(axis=0) + 1 / 16) / (counts.sum() + 16)
    first, second = np.divmod(np.concatenate(scored), 256)
    kinds = np.maximum(1, np.count_nonzero(counts, axis=1))[first]
    chances = (counts[first, second] + kinds * singles[second]) / (counts.sum(axis=1)[first] + kinds)
    return float(-np.log2(chances).mean()) if len(chances) else 0.0


MOST_SHARED = 0.2
"""Above this share of the validation text, finding it in training is a warning. Any less is still said."""
MOST_UNLIKE = 0.5
"""In bits per byte, for the end of a corpus. Books, stories, code and lists of names have up to 0.25."""
MOST_UNLIKE_IF_CHOSEN = 2.0
"""A separate validation text may well be of another kind. Two kinds of English prose differ by up to 1."""
MOST_PASSES = 10
LARGE_VOCABULARY = 10_000

_log = logging.getLogger(__name__)


def warn_of_data(runs: Sequence[tuple[Settings, Dataset, float]]) -> dict[str, float]:
    """Give each warning at most once for these runs on one corpus. The number is the passes that a run makes.

    Returns how much of each validation text also occurs in training, by `held_out_by`.
    """
    splits = {held_out_by(it.data): (it, dataset) for it, dataset, _ in runs}
    corpus = runs[0][1].corpus
    name = corpus.name
    shares = {
        text: it.examples.shared_share if it.examples else shared_share(it.training, it.validation)
        for text, (_, it) in splits.items()
    }
    for sentence in dict.fromkeys(it.examples.left_out for _, it, _ in runs if it.examples and it.examples.left_out):
        _log.warning("corpus %s: %s", name, sentence)
    if share := max(shares.values()):
        _log.log(
            logging.WARNING if share > MOST_SHARED else logging.INFO,
            "corpus %s: %s of the validation text also occurs in the training text, so its loss rewards "
            "memorizing. Remove duplicate files or documents, or give another text with --validation",
            *(name, roughly(share)),
        )
    gap, is_chosen = max((unlikeness(dataset), bool(it.data.validation_sha256)) for it, dataset in splits.values())
    if gap > (MOST_UNLIKE_IF_CHOSEN if is_chosen else MOST_UNLIKE):
        remedies = (
            "Check that both are the files that you meant"
            if is_chosen
            else "It is the corpus's end, which may be a licence, an index or the last of a sorted list. Remove that, "
            "shuffle the corpus, set data.split=interleaved, or give another text with --validation"
        )
        _log.warning(
            "corpus %s: the validation text is unlike the training text (by %.1f bits per byte). %s",
            name,
            gap,
            remedies,
        )
    if any(it.recipe == "leanexe" and dataset.tokenizer.vocabulary > LARGE_VOCABULARY for it, dataset, _ in runs):
        _log.warning(
            "corpus %s: recipe leanexe is made for 256 bytes, and with this vocabulary its evaluation and audit take "
            "minutes. Try --recipe speedrun-3",
            name,
        )
    part, repeats = max(corpus.repeats, key=lambda it: it[1], default=("the training text", 1.0))
    if (passes := repeats * max(passes for *_, passes in runs)) > MOST_PASSES:
        _log.warning(
            "corpus %s: a run will read %s %s times over, so a model may memorize it. %s, or use fewer steps",
            *(
                name,
                part,
                f"{passes:,.0f}",
                "Raise data.examples" if runs[0][0].data.kind == "task" else "Use more text",
            ),
        )
    return shares


def roughly(share: float) -> str:
    return f"about {share:.{0 if share >= 0.01 else 1}%}"
