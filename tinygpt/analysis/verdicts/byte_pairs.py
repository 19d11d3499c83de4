"""The score of a table of byte pairs: what a model must beat to have learned more than which byte follows which."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.grouping.selection import Scores
from tinygpt.analysis.verdicts.comparison import Comparison
from tinygpt.analysis.verdicts.overlap import StoredTexts
from tinygpt.data.splits import Span, held_out_by
from tinygpt.settings.data import DataSettings
from tinygpt.store.records import Configuration
from tinygpt.store.store import Store

_MOST_COUNTED = 4 * 2**20
_PIECES = 16


def byte_pair_bits(training: Sequence[bytes], scored: Sequence[bytes]) -> float | None:
    """Bits per byte on `scored`, predicting each byte from the one before by the counts in `training`.

    The smoothing is Witten and Bell's: the more kinds of byte have followed a byte, the likelier is a new one.
    """
    counts, wanted = _pair_counts(training), _pair_counts(scored)
    singles = (counts.sum(axis=0) + 1) / (counts.sum() + 256)
    kinds = np.maximum(1, np.count_nonzero(counts, axis=1))[:, None]
    chances = (counts + kinds * singles) / (counts.sum(axis=1, keepdims=True) + kinds)
    return float(-(wanted * np.log2(chances)).sum() / wanted.sum()) if wanted.any() else None


def _pair_counts(pieces: Sequence[bytes]) -> NDArray[np.int64]:
    counts = np.zeros(256 * 256, np.int64)
    for piece in pieces:
        text = np.frombuffer(piece.replace(b"\r\n", b"\n"), np.uint8)
        counts += np.bincount(text[:-1].astype(np.uint16) * 256 + text[1:], minlength=counts.size)
    return counts.reshape(256, 256)


def _sampled(spans: Sequence[Span]) -> Sequence[Span]:
    """All of a short text, and evenly spaced pieces of a long one."""
    if sum(end - start for start, end in spans) <= _MOST_COUNTED:
        return spans
    size = _MOST_COUNTED // _PIECES
    pieces = [(at, min(end, at + size)) for start, end in spans for at in range(start, end, size)]
    return pieces[:: math.ceil(len(pieces) / _PIECES)]


def _score(texts: StoredTexts, sha256: str, data: DataSettings, scores: Scores | None) -> float | None:
    """None for examples, and if a text is missing or is not saved as UTF-8, whose bytes `bits_per_byte` counts."""
    if data.has_examples or (scores and scores.text.kind != "text"):
        return None
    spans = texts.spans(sha256, data)
    training = texts.read(sha256, _sampled(spans.training)) if data.encoding in (None, "utf-8", "utf-8-sig") else []
    if not training or training[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    if scores:
        text = np.memmap(scores.text.path, np.uint8, "r")
        return byte_pair_bits(training, [text[start:end].tobytes() for start, end in _sampled([(0, len(text))])])
    return byte_pair_bits(training, texts.read(data.validation_sha256 or sha256, spans.stretch))


def with_byte_pairs(store: Store, comparison: Comparison, scores: Scores | None = None) -> Comparison:
    """Add the table's score to each group that has `bits_per_byte`, and a sentence for each text."""
    texts, known = StoredTexts(store), dict[tuple[str, str, str | None], float | None]()

    def bits_of(each: Configuration) -> float | None:
        data = DataSettings(**each.settings["data"])
        if (key := (each.corpus_sha256, held_out_by(data), data.encoding)) not in known:
            known[key] = _score(texts, each.corpus_sha256, data, scores)
        return known[key]

    found: dict[str, dict[Group, float]] = {}
    for group in (it for it in comparison.groups if it.scored("bits_per_byte")):
        tables = set(map(bits_of, group.configurations))
        if len(tables) == 1 and (bits := tables.pop()) is not None:
            found.setdefault(group.scored_on, {})[group] = bits
    column = [found.get(group.scored_on, {}).get(group) for group in comparison.groups]
    table = comparison.table.with_columns(pl.Series("byte_pair_bits", column, pl.Float64))
    return replace(comparison, table=table, byte_pairs={text: _sentence(its) for text, its in found.items()})


def _sentence(tables: Mapping[Group, float]) -> str:
    """Where groups trained on different texts, and so have different tables, it gives the best."""
    best = min(tables, key=tables.__getitem__)
    bits, is_one = tables[best], len(set(tables.values())) == 1
    subject = "a table of byte pairs" if is_one else f"the best table of byte pairs, counted on {best.corpus},"
    winners = sum(fmean(group.by_seed("bits_per_byte").values()) < bits for group in tables)
    if len(tables) == 1:
        outcome = "The model beats it." if winners else "The model does not beat it."
    else:
        counts = {0: "No group beats it.", len(tables): "Every group beats it."}
        outcome = counts.get(winners, f"It beats {len(tables) - winners:,} of the {len(tables):,} groups.")
    return f"On this text {subject} scores {bits:.3f} bits ({bits * math.log(2):.3f} nats) per byte. {outcome}"
