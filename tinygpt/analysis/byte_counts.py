"""Making `bits_per_byte` comparable between runs that counted a corpus's bytes differently.

The first release divided a byte model's bits by the bytes of the file as it was saved. All other runs divide by the
bytes of its clean text, which are fewer where lines end in CRLF.
"""

import json
from dataclasses import replace

import polars as pl

from tinygpt.analysis.caveats import counted
from tinygpt.analysis.selection import Selection
from tinygpt.data.datasets import BYTE_TOKENIZERS
from tinygpt.data.scored_text import own_stretch, scored_bytes
from tinygpt.settings.data import DataSettings
from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_corpus
from tinygpt.system.errors import DamageError
from tinygpt.system.paths import scratch_folder

_OF_BYTES = pl.col("tokenizer").is_in(BYTE_TOKENIZERS)
_SCORED_TEXT = pl.col("extra").str.json_path_match("$.scored_text")
_VALIDATION_TEXT = pl.col("settings").str.json_path_match("$.data.validation_sha256")


def with_comparable_bits(store: Store, selection: Selection) -> Selection:
    """The selection with such old values rescaled where they meet others, and with notes that say so."""
    runs = selection.runs.filter(pl.col("bits_per_byte").is_not_null(), _VALIDATION_TEXT.is_null())
    runs = runs.with_columns(scored_text=_SCORED_TEXT).with_columns(is_old=_OF_BYTES & pl.col("scored_text").is_null())
    factors: dict[str, float] = {}
    notes = []
    for (sha256,), its in runs.group_by("corpus_sha256", maintain_order=True):
        name, old, scored = its["corpus"][0], its.filter("is_old"), set(its["scored_text"])
        if "own" in scored and not its.select(_OF_BYTES.all()).item():
            notes.append(
                f"On {name}, tokenizers of bytes and of text hold out different text, so their bits_per_byte are not "
                "of the same text. Save the corpus as UTF-8 with LF line ends."
            )
        if 0 < old.height < its.height and "clean" not in scored:
            try:
                found = _factors(store, sha256, old)
            except DamageError:
                notes.append(f"On {name}, older runs of bytes may count bits_per_byte over other bytes than the rest.")
                continue
            factors |= found
            if found:
                notes.append(
                    f"On {name}, {counted(len(found), 'run')} from an earlier release counted bits_per_byte over the "
                    "file's bytes, not over its clean text. They are rescaled here, and score a slightly different "
                    "stretch of text."
                )
    factor = pl.col("run_id").replace_strict(factors, default=1.0, return_dtype=pl.Float64) if factors else 1.0
    rescaled = selection.runs.with_columns(pl.col("bits_per_byte") * factor)
    return replace(selection, runs=rescaled, bits_notes=notes)


def _factors(store: Store, sha256: str, old: pl.DataFrame) -> dict[str, float]:
    """By run id, for the runs whose text needs cleaning."""
    factors: dict[str, float] = {}
    with scratch_folder() as scratch:
        corpus = fetch_corpus(store, sha256, scratch)
        for _, its in old.group_by("config_id"):
            data = DataSettings.model_validate(json.loads(its["settings"][0])["data"])
            if scored_bytes(corpus, data):
                stretch = own_stretch(corpus, data)
                factors |= dict.fromkeys(its["run_id"], stretch.raw_bytes / stretch.clean_bytes)
    return factors
