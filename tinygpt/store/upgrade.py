"""Reading what earlier releases stored. Nothing is rewritten: what a file lacks is worked out as it is read.

From 0.3.0 on, a plan has its `release`, and a run's record has it in `provenance`. Both 0.1.0 and 0.2.0 called
themselves 0.1.0, so their files are known by what they lack. A field that a later release added has a default in
`records.py`, and only what needs more than a default is here. `tests/promises` has a store from each release.
"""

import codecs
import io
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import polars as pl
from numpy.typing import NDArray

from tinygpt.data.splits import Span, pieces, split
from tinygpt.models.registry import flops_per_token, non_embedding_parameters, parameter_count
from tinygpt.settings.data import DataSettings
from tinygpt.settings.layers import flatten
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.run import Settings
from tinygpt.store.groups import group_id_of, scored_text_of
from tinygpt.store.inputs import code_hashes
from tinygpt.store.records import Configuration, Plan, RunEntry
from tinygpt.system.urls import redacted_values

_MOST_APART = 0.01
"""Two scored texts count as the same if they begin within this share of their length."""


def without_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 stored the URL of a tokenizer file whole, with any token in it."""
    return settings | {"data": redacted_values(settings["data"])}


def rows_without_tokens(runs: pl.DataFrame) -> pl.DataFrame:
    """The same for stored rows of the table `runs`."""
    if not runs["settings"].str.contains("://", literal=True).any():
        return runs
    cleaned = [json.dumps(without_tokens(json.loads(it)), ensure_ascii=False) for it in runs["settings"]]
    return runs.with_columns(pl.Series("settings", cleaned))


def unrecorded_size(settings: Mapping[str, Any], parameters: int, tokens_seen: int) -> tuple[float, int]:
    """A run's FLOPs and non-embedding parameters, which 0.1.0 did not record."""
    model, context = ModelSettings.model_validate(settings["model"]), settings["context"]
    # No row has the vocabulary, but each further token adds the same number of parameters.
    with_none, with_one = (parameter_count(model, vocabulary, context) for vocabulary in (0, 1))
    sizes = model, (parameters - with_none) // (with_one - with_none), context
    return flops_per_token(*sizes) * tokens_seen, non_embedding_parameters(*sizes)


def bits_correction(raw: NDArray[Any], data: DataSettings, *, is_common: bool) -> tuple[float | None, bool]:
    """How to compare the `bits_per_byte` of a model that trained on `raw`, a corpus's bytes as they were saved.

    Returns a factor, or None where the value must be left out, and whether it is of other text than tokenizers of text
    score. Those see the clean text, which is shorter, and so is split at a slightly different place.

    0.1.0 scored a model's own validation text over its saved length, as the format `bytes` still does. 0.2.0 looked up
    the text that the others score (`is_common`), although the model may have trained on its start.
    """
    encoding = (data.encoding or "utf-8").removesuffix("-sig")
    if encoding.startswith(("utf-16", "utf-32")) or raw[:2].tobytes() in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return None, False

    def clean_size(spans: list[Span]) -> int:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
        chunks = chain((it.tobytes() for it in pieces(raw, spans, is_text=False)), [b""])
        return sum(len(decoder.decode(it, not it).replace("\ufeff", "").encode(errors="replace")) for it in chunks)

    if (whole := clean_size([(0, len(raw))])) == len(raw):
        return 1.0, False
    spans = split(len(raw), data)
    stretch = max(1, clean_size(spans.stretch))
    # How far the common text begins after the model's own.
    lead = split(whole, data).stretch[0][0] - clean_size(spans.training[:1])
    if is_common:  # A cut within a character moves back by up to three bytes.
        return None if lead < (4 if raw[spans.stretch[0][0]] >= 0x80 else 0) else 1.0, False
    is_own = data.split != "tail" or lead < -_MOST_APART * stretch
    factor = sum(end - start for start, end in spans.stretch) / stretch
    return factor if is_own or lead <= _MOST_APART * stretch else None, is_own


def is_unchecked(configuration: Configuration) -> bool:
    """Whether 0.2.0 trained it with a user's code, which it neither isolated nor checked after training."""
    return configuration.numerics_version == 1 and bool(code_hashes([configuration]))


def replaced_configurations(plans: Sequence[Plan]) -> set[str]:
    """The config_ids of unchecked runs whose sweep has been submitted again. They count toward no verdict."""
    renewed = {plan.sweep for plan in plans for it in plan.configurations if code_hashes([it]) and not is_unchecked(it)}
    old = (it for plan in plans if plan.sweep in renewed for it in plan.configurations)
    return {it.config_id for it in old if is_unchecked(it)}


def exposed_runs(entries: Mapping[str, RunEntry], plans: Sequence[Plan]) -> list[str]:
    """Of these stored runs, those that may be wrong, and must not be reused.

    0.2.0 trained a sweep's torch runs in the same processes as its users' code, which could patch PyTorch there.
    """
    exposed = {
        (plan.sweep_id, name)
        for plan in plans
        if any(map(is_unchecked, plan.configurations))
        for each in plan.configurations
        if each.settings["engine"] == "torch"
        for name in each.run_ids()
    }
    return [name for name, entry in entries.items() if (entry.owner, name) in exposed]


def with_groups(plan: Plan) -> Plan:
    """The plan with each configuration's group, scored text and main rate, which 0.1.0 and 0.2.0 did not record.

    Nor does a plan that `verify --repair` has made. Configurations at one point of the grid are one group if they
    differ only in their engine or their parent. 0.2.0 also let runs of another precision stand in at a point, and
    there the precision becomes an axis.
    """
    if all(it.group_id for it in plan.configurations):
        return plan
    precisions: dict[str, set[str]] = {}
    for each in (it for it in plan.configurations if it.seeds and not it.only_tunes):
        precisions.setdefault(repr([each.corpus, each.varied]), set()).add(each.settings["precision"])
    group_ids, configurations = dict[str, str](), []
    for each in plan.configurations:
        origin, varied = each.parent and each.parent.fingerprint, redacted_values(each.varied)
        found = _unrecorded(json.dumps(each.settings), each.corpus_sha256, each.numerics_version, origin)
        if len(precisions.get(repr([each.corpus, each.varied]), ())) > 1:
            varied |= {"precision": each.settings["precision"]}
        point = repr([each.corpus, flatten(each.settings) | {"engine": None} | varied])
        found = found | {"varied": varied, "group_id": group_ids.setdefault(point, found["group_id"])}
        configurations.append(each if each.group_id else Configuration(**dict(each) | found))
    return plan.model_copy(update={"configurations": configurations})


@lru_cache(maxsize=1024)  # Every night of a schedule has the same configurations.
def _unrecorded(stored: str, corpus_sha256: str, numerics_version: int, origin: str | None) -> dict[str, Any]:
    settings = Settings.model_validate(cleaned := without_tokens(json.loads(stored)))
    return {
        "settings": cleaned,
        "group_id": group_id_of(settings, corpus_sha256, numerics_version, origin),
        "scored_on": scored_text_of(settings, None),
        "main_rate": "optimizer.muon_learning_rate" if settings.optimizer.kind == "muon" else "optimizer.learning_rate",
    }
