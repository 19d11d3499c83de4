"""What is known of each configuration in a selection: its settings, its corpus, and how it differs from the rest."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from tinygpt.analysis.conditions import as_text
from tinygpt.analysis.selection import Selection
from tinygpt.settings.identity import is_identifying
from tinygpt.settings.layers import flatten

# Runs that differ only in these belong to the same experiment.
_NOT_OF_THE_EXPERIMENT = ("corpus", "sweep", "sweep_id", "night", "seed", "engine")
# With the seed and the corpus, these fix a run's initial weights and its batches.
_DRAWS = ("context", "device", "precision", "training.batch", "training.streams", "data.", "model.")
_LEAVES_DRAWS_ALONE = (
    *("model.activation", "model.alibi", "model.dropout", "model.norm_epsilon", "model.qk_norm"),
    *("model.rotary_base", "model.threshold", "model.tile", "data.tokenizer_file"),
)


@dataclass(frozen=True, eq=False)
class ConfigurationFacts:
    """A config_id as one sweep planned it."""

    config_id: str
    experiment: str
    """The same on both engines."""
    corpus: str
    """A name that only these bytes have in the selection."""
    varied: Mapping[str, Any]
    facts: Mapping[str, Any]
    """By dotted key: its settings (until a run is stored, only those that were varied), corpus, sweep and night."""
    stored: bool

    def effective_seed(self, seed: int) -> int:
        """The single random stream ignores a seed's bits above 31, so such seeds repeat each other."""
        return seed % 2**32 if self.facts.get("training.streams") == "single" else seed

    @cached_property
    def draws(self) -> str:
        """Equal for configurations whose runs of one seed share their initial weights and batches."""
        drawn = {key: value for key, value in self.facts.items() if key.startswith(_DRAWS)}
        return repr(sorted(item for item in drawn.items() if not item[0].startswith(_LEAVES_DRAWS_ALONE)))


def configurations(selection: Selection) -> dict[tuple[str, str], ConfigurationFacts]:
    """By sweep_id and config_id, in planned order."""
    examples = selection.runs.unique("config_id", keep="first").select(
        "config_id", "corpus_sha256", "settings", "extra"
    )
    planned = (
        selection.members.unique(["sweep_id", "config_id"], keep="first", maintain_order=True)
        .join(examples, on="config_id", how="left", maintain_order="left")
        .with_columns(pl.col("corpus_sha256").fill_null(strategy="forward").over("sweep_id", "corpus"))
        .with_columns(pl.col("corpus_sha256").fill_null(strategy="backward").over("sweep_id", "corpus"))
        .to_dicts()
    )
    names = _corpus_names(planned)
    found = {}
    for row in planned:
        varied = json.loads(row["varied"] or "{}")
        facts = flatten(json.loads(row["settings"] or "{}")) | varied
        facts |= {key: row[key] for key in ("context", "corpus", "sweep", "sweep_id")}
        facts |= {"night": row["night"] and row["night"].isoformat(), "seed": None}
        found[row["sweep_id"], row["config_id"]] = ConfigurationFacts(
            config_id=row["config_id"],
            experiment=json.loads(row["extra"] or "{}").get("experiment_id", row["config_id"]),
            corpus=names.get(row["corpus_sha256"], row["corpus"]),
            varied=varied,
            facts=facts,
            stored=row["settings"] is not None,
        )
    return found


def _corpus_names(planned: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """By hash. A corpus that was edited keeps its name for its first text; later texts get their hash added."""
    names: dict[str, str] = {}
    for row in planned:
        if (sha256 := row["corpus_sha256"]) and sha256 not in names:
            names[sha256] = f"{row['corpus']}@{sha256[:8]}" if row["corpus"] in names.values() else row["corpus"]
    return names


def differing(group: Iterable[ConfigurationFacts], keys: Iterable[str]) -> list[str]:
    """The keys with more than one value. An unknown value, as of a setting added in a later release, is not one."""
    facts = [configuration.facts for configuration in group]
    return [key for key in keys if len({repr(row[key]) for row in facts if key in row}) > 1]


def varied_keys(every: Iterable[ConfigurationFacts]) -> list[str]:
    """What any of the sweeps varied, other than the corpus."""
    keys = dict.fromkeys(key for configuration in every for key in configuration.varied)
    return [key for key in keys if key != "corpus" and not key.startswith(("checkpoint.", "generation."))]


def edited_keys(every: Iterable[ConfigurationFacts], varied: Iterable[str]) -> list[str]:
    """What no sweep varied but differs between them, leaving out what merely follows from the recipe."""
    stored = {configuration.config_id: configuration for configuration in every if configuration.stored}.values()
    by_recipe: dict[str, list[ConfigurationFacts]] = {}
    for configuration in stored:
        by_recipe.setdefault(as_text(configuration.facts.get("recipe")), []).append(configuration)
    found = differing(stored, ["context"])
    if len({configuration.experiment for configuration in stored}) > 1:
        found += differing(stored, ["recipe"])
    for alike in by_recipe.values():
        keys = [key for key in alike[-1].facts if is_identifying(key) and key not in _NOT_OF_THE_EXPERIMENT]
        found += differing(alike, keys)
    return [key for key in dict.fromkeys(found) if key not in varied]
