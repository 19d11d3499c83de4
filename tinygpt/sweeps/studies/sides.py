"""The two sides of a try: the champion, as the record has it, and the idea, held to the champion's terms."""

import logging
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tinygpt.analysis.grouping.texts import TOKENIZER_KEYS, differences
from tinygpt.data.examples import trained_share
from tinygpt.data.splits import held_out_by
from tinygpt.data.warnings import roughly, shared_share
from tinygpt.models.registry import flops_per_token
from tinygpt.own_code.loading import allow, allowed_snapshot
from tinygpt.own_code.sizes import sizes_of
from tinygpt.settings.data import READING_KEYS, DataSettings
from tinygpt.settings.identity import digest
from tinygpt.settings.own_code import PIECES
from tinygpt.settings.resolve import LENGTHS, is_option, value_of
from tinygpt.settings.run import Settings
from tinygpt.settings.section import MOST_STEPS
from tinygpt.store.inputs import code_hashes, fetch_code
from tinygpt.store.records import Configuration, Range, Space
from tinygpt.store.store import Store
from tinygpt.store.studies import Entrant, Idea
from tinygpt.sweeps.planning.configurations import Configurer
from tinygpt.sweeps.planning.points import Point, why_ignored
from tinygpt.sweeps.spec.tune_table import checked_examples
from tinygpt.system.errors import InputError
from tinygpt.system.paths import cache_folder, write_whole
from tinygpt.training.schedules import Length, run_length, tokens_read

_log = logging.getLogger(__name__)
_ALSO_SCORED: dict[str | None, Sequence[str]] = {
    "training_loss": ("corpora", "evaluation.rough_windows"),
    "best_validation_loss": ("evaluation.every",),
}
"""By metric, what else decides what it measures."""
_ANY_UNITS = (None, "bits_per_byte", "seconds")
"""The metrics that are fair across tokenizers and contexts. The default becomes bits per byte."""
_MORE_SHARED = 0.01
"""How much more of the validation text an idea's training text may have. Unrelated texts share stock phrases."""
_START_OVER = "Put that back, or start another study with --name."


def _trust_file(idea: Idea) -> Path:
    return cache_folder() / "tried" / digest([it.settings for it in idea.configurations], 64)


def remember_as_tried(idea: Idea) -> None:
    """Note on this machine that this user submitted an idea's code, so that it may later run from the store."""
    if code_hashes(idea.configurations):
        with suppress(OSError):
            write_whole(_trust_file(idea), b"")


def check_trusted(champion: Idea, trust_code: bool) -> None:
    if trust_code:
        remember_as_tried(champion)
    elif code_hashes(champion.configurations) and not _trust_file(champion).exists():
        raise InputError(
            f"the champion, idea {champion.number}, has Python code that was not tried on this machine. Read it with "
            "`tinygpt ideas --restore best --to DIR`, and give --trust-code once to let it run."
        )


def example(configurer: Configurer, point: Point) -> Configuration:
    """A point's configuration, or for a tuned one that of an example from its space."""
    return configurer.configurations(point, point.settings, [0])[0]


def scored_text(configuration: Configuration) -> str:
    data = DataSettings.model_validate(configuration.settings["data"])
    text = data.validation_sha256 or f"{configuration.corpus_sha256} {held_out_by(data)}"
    return f"{text} {configuration.scored_on.part}" if data.has_examples else text


def check_fair(
    idea: Sequence[Configuration], tuned: set[str], champion: Idea, asked: str | None, maximize: bool
) -> set[str]:
    """Refuse an idea that would change what is scored, or start further on.

    `tuned` has the settings that either side searches. Returns those and the others in which the two sides differ, from
    which the default metric is chosen.
    """
    theirs = champion.configurations
    if (asked, maximize) != (champion.asked_metric, champion.maximize):
        metric = f"{champion.asked_metric or 'the default metric'}, {'higher' if champion.maximize else 'lower'}"
        raise InputError(f"the study is judged by {metric} being better, and this changes that. {_START_OVER}")
    if list(map(scored_text, idea)) != list(map(scored_text, theirs)):
        raise InputError(
            f"this changes what is scored: the champion validates on {_texts(theirs)}, and the idea on "
            f"{_texts(idea)}. {_START_OVER}"
        )
    pairs = list(zip(idea, theirs, strict=True))
    # A fitted tokenizer depends on its corpus's bytes, whatever that is called.
    unlike = tuned | differences([it.model_copy(update={"corpus": it.corpus_sha256}) for it in pair] for pair in pairs)
    unfair = unlike & {"evaluation.windows", "evaluation.overlap"}
    unfair |= set() if asked in _ANY_UNITS else unlike & {*TOKENIZER_KEYS, "context"}
    for mine, its in ([it.values | {"corpora": it.corpus_sha256} for it in pair] for pair in pairs):
        unfair |= {key for key in _ALSO_SCORED.get(asked, ()) if mine.get(key) != its.get(key)}
    if unfair:
        raise InputError(f"this changes {', '.join(sorted(unfair))}, and so what is scored. {_START_OVER}")
    if any(len({it.parent and it.parent.fingerprint for it in pair}) > 1 for pair in pairs):
        raise InputError(f"this starts from other weights than the champion, whose cost is unknown. {_START_OVER}")
    return unlike


def check_unseen(idea: Point, champion: Point, configurer: Configurer) -> None:
    """Refuse an idea that would win by training on the text that scores it."""
    mine, theirs = (configurer.corpora.by_name[it.corpus] for it in (idea, champion))
    if not (mine and theirs and mine.validation) or mine.sha256 == theirs.sha256:
        return
    text, data = mine.validation, idea.settings.data
    share, before = (
        trained_share(text, it, data) if data.has_examples else shared_share(it.array(), text.array())
        for it in (mine, theirs)
    )
    if share > before + _MORE_SHARED:
        raise InputError(
            f"{roughly(share)} of the validation text also occurs in {mine.name}, which is more than the champion "
            "trains on, so the idea could win by memorizing. Remove those passages from the training text."
        )


def _texts(side: Sequence[Configuration]) -> str:
    names = (
        f"{it.scored_on.validation or it.corpus} ({(it.values['data.validation_sha256'] or it.corpus_sha256)[:8]}"
        + (f"; {it.scored_on.part})" if it.scored_on.part else ")")
        for it in side
    )
    return " and ".join(names)


def champion_point(entrant: Entrant, idea: Point, configurer: Configurer, store: Store) -> Point:
    """The champion, on the corpus that it has in place of the idea's, and tuned as much as the idea is."""
    stored, corpora = entrant.configuration, configurer.corpora
    values: dict[str, Any] = {}
    for piece in PIECES.values():
        if code := stored.values.get(piece.code_key):
            # Both sides run with the packages that are installed now.
            snapshot = fetch_code(store, code)
            values[piece.code_key] = allow(replace(snapshot, packages=_installed(snapshot.packages)))
    if (read := corpora.by_name[idea.corpus]) and read.sha256 == stored.corpus_sha256:
        corpus = idea.corpus
        values |= {key: value_of(idea.settings, key) for key in READING_KEYS}
    else:
        corpus = f"{stored.corpus}@{stored.corpus_sha256[:8]}" if stored.corpus in corpora.by_name else stored.corpus
        corpora.add_stored(corpus, stored.corpus_sha256)
    settings = _with_values(stored.settings, values)

    def settings_with(tuned: Mapping[str, Any]) -> Settings:
        return _with_values(settings.model_dump(mode="json"), tuned)

    point = replace(idea, corpus=corpus, settings=settings, settings_with=settings_with, space={}, examples=())
    if configurer.identified(point, settings).own_code() != settings.own_code():
        names = {name for code in code_hashes([stored]) for name in fetch_code(store, code).inputs.values()}
        raise InputError(f"the champion's code reads {', '.join(sorted(names)) or 'data'}, now changed. {_START_OVER}")
    space = _equal_space(point, entrant.space | idea.space, configurer) if idea.space else {}
    examples = checked_examples(space, settings_with)
    return replace(point, settings=examples[0] if examples else settings, space=space, examples=examples)


def _installed(packages: Mapping[str, str]) -> dict[str, str]:
    found = dict(packages)
    for name in packages:
        with suppress(metadata.PackageNotFoundError):  # The check of the code will say so.
            found[name] = metadata.version(name).partition("+")[0]
    return found


def _with_values(stored: Mapping[str, Any], values: Mapping[str, Any]) -> Settings:
    tree = dict(stored)
    if values.keys() & set(LENGTHS):
        values = dict.fromkeys(LENGTHS) | dict(values)
    for key, value in values.items():
        *tables, last = key.split(".")
        table = tree
        for name in tables:
            table[name] = dict(table.get(name) or {})
            table = table[name]
        table[last] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"the champion does not take that: {error.errors()[0]['msg']}") from None


def _equal_space(champion: Point, wanted: Space, configurer: Configurer) -> Space:
    """The entries that the champion takes. Each includes its own value, so that a narrower search cannot weaken it."""
    space: Space = {}
    for key, entry in wanted.items():
        if key.endswith(".kind") or key in (it.name_key for it in PIECES.values()):
            continue  # Another kind is an idea, not a setting of the champion.
        with suppress(InputError):
            examples = checked_examples({key: entry}, champion.settings_with)
            if is_option(key) or ".groups." in key:
                configurer.checked_dataset(champion, examples[0])
            if not all(why_ignored(it, key) for it in examples):
                space[key] = _including(entry, value_of(champion.settings, key))
    return space


def _including(entry: Range | list[Any], value: Any) -> Range | list[Any]:
    if isinstance(entry, list):
        plain = list(value) if isinstance(value, tuple) else value
        return entry if plain is None or plain in entry else [*entry, plain]
    if not isinstance(value, int | float) or (entry.log and value <= 0):
        return entry
    return Range(low=min(entry.low, value), high=max(entry.high, value), log=entry.log)


def flops_of(point: Point, settings: Settings, configurer: Configurer) -> tuple[Length, Callable[[int], float]]:
    """A run's length, and what any number of its updates take."""
    dataset = configurer.checked_dataset(point, settings)
    vocabulary, tokens = dataset.tokenizer.vocabulary, dataset.training_tokens
    per_token = flops_per_token(settings.model, vocabulary, settings.context)
    return run_length(settings, tokens, vocabulary), lambda steps: per_token * tokens_read(settings, tokens, steps)


def with_flops(budget: float, point: Point, configurer: Configurer) -> Point:
    """The point with as many updates as these FLOPs pay for, whatever values its tuning tries."""

    def fitted(settings: Settings) -> Settings:
        asked, flops = flops_of(point, settings, configurer)
        steps, span = asked.steps, asked.schedule
        if (affordable := bisect(range(1, MOST_STEPS + 1), budget * (1 + 1e-9), key=flops)) == steps:
            return settings
        if not affordable:
            raise InputError("one update of this idea takes more FLOPs than the champion's whole run. Make it smaller.")
        length = dict.fromkeys(key.removeprefix("training.") for key in LENGTHS)
        length |= {"steps": round(span * affordable / steps), "max_steps": affordable if span > steps else None}
        return settings.model_copy(update={"training": settings.training.model_copy(update=length)})

    def settings_with(values: Mapping[str, Any]) -> Settings:
        return fitted(point.settings_with(values))

    examples = list(map(fitted, point.examples))
    return replace(point, settings=fitted(point.settings), settings_with=settings_with, examples=examples)


def check_work_is_counted(idea: Point, champion: Point, configurer: Configurer) -> None:
    """FLOPs count matrix products alone, so an idea could otherwise spend more on anything else, or beforehand."""

    def files_read(point: Point) -> dict[str, str]:
        codes = code_hashes([example(configurer, point)])
        inputs = (it for code in codes for it in allowed_snapshot(code).inputs.items())
        return {sha256: name for sha256, name in inputs if not (name.startswith("$") or name.endswith(".py"))}

    known = files_read(champion)
    if new := sorted(name for sha256, name in files_read(idea).items() if sha256 not in known):
        raise InputError(
            f"the idea's code reads {', '.join(new)}, which the champion's does not, and which may hold trained "
            "weights. Do without, or give --own-length to accept the cost."
        )

    def work(point: Point) -> tuple[float, str]:
        if not (settings := point.settings).model.is_own:
            return 1.0, ""
        vocabulary = configurer.checked_dataset(point, settings).tokenizer.vocabulary
        sizes = sizes_of(settings.model.factory, vocabulary, settings.context)
        return 1 + sizes.uncounted_share, sizes.uncounted_operation

    (mine, operation), (theirs, _) = work(idea), work(champion)
    what = f"for the same FLOPs this does about {mine / theirs:.2g} times the champion's work, much in `{operation}`"
    if mine > 2 * theirs:
        raise InputError(f"{what}. Make that cheaper, or give --own-length to accept the cost.")
    if mine > 1.25 * theirs:
        _log.warning("%s", what)
