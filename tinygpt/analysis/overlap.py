"""Whether stored runs were trained on a text that they are about to be scored on."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from tinygpt.data.corpora import Corpus
from tinygpt.data.resemblance import shared_share
from tinygpt.data.splits import split
from tinygpt.data.warnings import MOST_SHARED
from tinygpt.settings.data import DataSettings
from tinygpt.store.store import Store

LARGEST_SEARCHED = 64 * 2**20
"""A larger corpus is not read from the store, and is recognized only by its hash."""

_log = logging.getLogger(__name__)


def warn_of_overlap(store: Store, runs: pl.DataFrame, text: Corpus) -> None:
    """One warning for each corpus of these rows of `runs` whose training split has much of the text."""
    listing = store.list_own(["corpora"])
    for run in runs.unique("corpus_sha256", keep="first", maintain_order=True).iter_rows(named=True):
        share = float(run["corpus_sha256"] == text.sha256)
        if (entry := listing.get(key := f"corpora/{run['corpus_sha256']}")) and entry.size <= LARGEST_SEARCHED:
            share = _share(text, store, key, entry.size, json.loads(run["settings"])["data"]) or share
        if share > MOST_SHARED:
            _log.warning(
                "about %.0f%% of %s also occurs in the training text of %s, so its scores reward memorizing",
                *(100 * share, text.name, run["corpus"]),
            )


def _share(text: Corpus, store: Store, key: str, size: int, data: Mapping[str, Any]) -> float:
    asked = DataSettings(**{name: data[name] for name in ("split", "training_share", "stripes")})
    spans = [(0, size)] if data.get("validation_sha256") else split(size, asked).training
    training = b"".join(store.files.read_spans(key, [(start, end) for start, end in spans if start < end]))
    return shared_share(
        np.frombuffer(training if text.holds_ids else training.replace(b"\r\n", b"\n"), np.uint8), text.array()
    )
