"""Measuring how a validation split relates to the training split: too alike to test anything, or too unlike it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.datasets import Dataset
from tinygpt.data.splits import release
from tinygpt.data.tokenizers import ByteTokenizer, CharacterTokenizer
from tinygpt.data.windows import Starts, evenly_spaced, gather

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
    if count < _LEAST_BLOCKS:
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
