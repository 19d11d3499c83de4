"""What is known of each configuration in a selection: its settings, its corpus, and how it differs from the rest."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from tinygpt.analysis.conditions import as_text
from tinygpt.analysis.selection import Selection
from tinygpt.settings.identity import is_identifying
from tinygpt.settings.layers import flatten
from tinygpt.system.urls import redacted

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
    """One configuration as one sweep planned it. A configuration's runs differ only in their seed."""

    config_id: str
    experiment: str
    """An id like `config_id`, but the same whichever engine trained the runs."""
    corpus: str
    """The corpus's name, with its hash added if an earlier text in the selection has the same name."""
    varied: Mapping[str, Any]
    facts: Mapping[str, Any]
    """By dotted key: its settings (until a run is stored, only those that were varied), corpus, sweep and night."""
    stored: bool
    """Whether any of its runs is in the store."""

    def effective_seed(self, seed: int) -> int:
        """The part of a seed that affects the run: only its low 32 bits where `training.streams` is `single`."""
        return seed % 2**32 if self.facts.get("training.streams") == "single" else seed

    @cached_property
    def draws(self) -> str:
        """A key that is equal for configurations whose runs of one seed share their initial weights and batches."""
        drawn = {key: value for key, value in self.facts.items() if key.startswith(_DRAWS)}
        return repr(sorted(item for item in drawn.items() if not item[0].startswith(_LEAVES_DRAWS_ALONE)))


Known = dict[tuple[str, str], ConfigurationFacts]


def configurations(selection: Selection) -> Known:
    """Describe every configuration in a selection, keyed by (sweep_id, config_id), in planned order."""
    examples = selection.runs.unique("config_id", keep="first").select(
        "config_id", "corpus_sha256", "settings", "extra"
    )
    # A configuration with no stored run takes its corpus's hash from another of the same sweep and corpus.
    planned = (
        selection.members.unique(["sweep_id", "config_id"], keep="first", maintain_order=True)
        .join(examples, on="config_id", how="left", maintain_order="left")
        .with_columns(pl.col("corpus_sha256").fill_null(strategy="forward").over("sweep_id", "corpus"))
        .with_columns(pl.col("corpus_sha256").fill_null(strategy="backward").over("sweep_id", "corpus"))
        .to_dicts()
    )
    names = _corpus_names(planned)
    found: Known = {}
    for row in planned:
        varied = json.loads(row["varied"] or "{}")
        facts = flatten(json.loads(row["settings"] or "{}")) | varied
        if location := facts.get("data.tokenizer_file"):  # The first release stored its URL whole.
            facts["data.tokenizer_file"] = redacted(location)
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
    return _with_substitutes_joined(found)


def _with_substitutes_joined(found: Known) -> Known:
    """Give one experiment id to the configurations that a sweep planned for the same point of its grid.

    Under `auto`, a stored run of another engine or precision stands in for one that would be trained now.
    """
    first: dict[tuple[str, str, str], ConfigurationFacts] = {}
    joined: dict[str, str] = {}

    def root(experiment: str) -> str:
        return root(joined[experiment]) if experiment in joined else experiment

    for (sweep_id, _), each in found.items():
        other = first.setdefault((sweep_id, each.corpus, repr(each.varied)), each)
        is_same_point = other is not each and not differing([each, other], each.facts.keys() - {"engine", "precision"})
        if is_same_point and root(each.experiment) != root(other.experiment):
            joined[root(each.experiment)] = root(other.experiment)
    return {key: replace(it, experiment=root(it.experiment)) for key, it in found.items()} if joined else found


def _corpus_names(planned: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Map each corpus's hash to a unique name. If a corpus was edited, its later texts are named `NAME@HASH`."""
    names: dict[str, str] = {}
    for row in planned:
        if (sha256 := row["corpus_sha256"]) and sha256 not in names:
            names[sha256] = f"{row['corpus']}@{sha256[:8]}" if row["corpus"] in names.values() else row["corpus"]
    return names


def differing(group: Iterable[ConfigurationFacts], keys: Iterable[str]) -> list[str]:
    """Those of `keys` that have more than one value in `group`.

    A missing value, as of a setting added in a later release, does not count.
    """
    facts = [configuration.facts for configuration in group]
    return [key for key in keys if len({repr(row[key]) for row in facts if key in row}) > 1]


def varied_keys(every: Iterable[ConfigurationFacts]) -> list[str]:
    """The keys that any of the sweeps varied, other than the corpus and those that cannot change a result."""
    keys = dict.fromkeys(key for configuration in every for key in configuration.varied)
    return [key for key in keys if key != "corpus" and not key.startswith(("checkpoint.", "generation."))]


def edited_keys(every: Iterable[ConfigurationFacts], varied: Iterable[str]) -> list[str]:
    """The keys that differ between sweeps although none varied them, as when a sweep file was edited.

    Differences that merely follow from another recipe are left out.
    """
    stored = {(it.experiment, it.facts.get("recipe")): it for it in every if it.stored}.values()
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
