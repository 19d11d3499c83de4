"""Reading what a run trains and validates on, saying what was read, and passing that on to the run's settings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tinygpt.data.reading.corpora import Corpus, Split, locate, read_corpus
from tinygpt.data.reading.folders import is_held_out, is_split_folder
from tinygpt.data.reading.joining import Reading
from tinygpt.data.reading.mixtures import mix
from tinygpt.data.reading.tasks import TASK
from tinygpt.settings.data import READING_KEYS, SPLIT_KEYS, Columns, DataSettings, Format
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import fields, resolve
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.urls import redacted

_log = logging.getLogger(__name__)

_ROLES = {"train": "corpus", "validation": "validation text", "test": "text"}


@dataclass(frozen=True)
class CorpusSource:
    """A corpus as it was asked for. What is unset here comes from the `[data]` settings."""

    location: str
    """From `locate`. Empty for a mixture."""
    name: str | None = None
    column: Columns | None = None
    prompt: Columns | None = None
    answer: str | None = None
    config: str | None = None
    format: Format | None = None
    task_options: str = "[{}, {}]"
    """As JSON: a task's options, and those that differ for validation."""
    sha256: str | None = None
    """The hash that its text must have."""
    validation: "CorpusSource | None" = None
    mix: tuple[tuple["CorpusSource", float], ...] = ()
    """A mixture's corpora, with their weights."""
    stands_for: tuple["CorpusSource", ...] = ()
    """Corpora with hashes that it was given in place of, as by `--corpus` for a bundle. It must be one of them."""
    is_original: bool = False
    """Whether it is what a bundle's text was made from, so that the bundle's `data.format` does not apply to it."""


def data_settings(layers: Sequence[Layer]) -> DataSettings:
    """The `[data]` settings that decide how corpora are read, whatever mistakes the layers have in others."""
    keys = ["recipe", "data.encoding", *READING_KEYS, *SPLIT_KEYS]
    return resolve([replace(it, values={k: v for k, v in it.values.items() if k in keys}) for it in layers]).data


def validation_of(layers: Sequence[Layer]) -> str | None:
    """The location of `data.validation`. A relative path starts at the file that gave it."""
    location = data_settings(layers).validation
    folder = next((layer.folder for layer in reversed(layers) if "data.validation" in layer.values), Path.cwd())
    return None if location is None else locate(location, folder)


class CorpusReader:
    """Reads corpora into a scratch folder. A file that several of them use is reported once."""

    def __init__(self, scratch: Path, layers: Sequence[Layer]) -> None:
        self._scratch, self._data = scratch, data_settings(layers)
        location = validation_of(layers)
        self._validation = CorpusSource(location) if location else None
        self.summaries: list[str] = []
        """The lines that have said what was read."""
        self._read: dict[tuple[str, Reading, Split, frozenset[str]], Corpus | InputError] = {}

    def read(self, source: CorpusSource) -> Corpus:
        """The corpus with its validation text: the source's own, else `data.validation`, else its validation split."""
        asked = source.validation or self._validation
        if asked and any(it.location.startswith(TASK) for it in (source, asked)):
            raise InputError(
                "a task cannot have a validation text, or be one: it holds out examples of its own. To draw those with "
                "other options, set data.validation_options."
            )
        problems, used = Problems(), []
        parts, validation = [(part, weight) for part, weight in source.mix if weight] or [(source, 1)], None
        self.check_list([part for part, _ in parts])
        with problems.gather():
            validation = self.read_held_out(asked, "validation") if asked else None
        held_out = validation.origins if validation else frozenset()
        for part, weight in parts:
            with problems.gather():
                used.append((self._files(part, uses_split=not asked, held_out=held_out), weight))
        problems.check()
        if same := [it.name for it, _ in used if validation and it.sha256 == validation.sha256]:
            raise InputError(f"corpus {same[0]} is also the validation text. Validate on a text that does not train.")
        corpus = used[0][0]
        if len(used) > 1:
            self._report(corpus := mix(source.name or "mixture", used, self._scratch, self._data, validates=not asked))
        elif source.mix:
            self._report(replace(corpus, name=str(source.name), summary=f"all of it is {corpus.name}", validation=None))
        return replace(corpus, name=source.name or corpus.name, validation=validation or corpus.validation)

    def check_list(self, sources: Sequence[CorpusSource]) -> None:
        """Refuse a held-out file among several corpora, which is what a shell makes of `data/*`."""
        paths = {it: PurePosixPath(redacted(it.location)) for it in sources if it.location}
        folders = {path.parent for path in paths.values() if path.parent.name}
        for source, path in paths.items():
            name = "/".join(path.parts[-2:]) if len(folders) > 1 and is_split_folder(path.parent.name) else path.name
            is_meant = source.sha256 or (source.format or self._data.format) == "bytes"
            if (
                len(set(paths.values())) > 1
                and not source.location.startswith(TASK)
                and is_held_out(name)
                and not is_meant
            ):
                raise InputError(
                    f"corpus {redacted(source.location)} is named as held out, and is listed with others to train on. "
                    "Leave it out, give it as the validation text, or rename it."
                )

    def pinned(self, source: CorpusSource) -> CorpusSource:
        """A corpus that `stands_for` others, with the name, the hash and the validation text of the one that it is."""
        if not (originals := {it.sha256: it for it in reversed(source.stands_for)}):
            return source
        for each in () if source.mix else (source, replace(source, is_original=True)):
            if original := originals.get(self._copied(each).sha256):
                validation = source.validation or self._validation or original.validation
                if validation and original.validation:
                    validation = replace(validation, sha256=validation.sha256 or original.validation.sha256)
                return replace(each, name=source.name or original.name, sha256=original.sha256, validation=validation)
        wanted = ", ".join(f"{it.name or redacted(it.location)} ({it.sha256})" for it in source.stands_for)
        raise InputError(
            f"{redacted(source.location) or source.name} does not have the SHA-256 that the sweep file gives for "
            f"{wanted}. Use the original, with the same line ends, or remove that sha256 to train on this one."
        )

    def read_held_out(self, source: CorpusSource, split: Split) -> Corpus:
        """Read a text to score models on. Of a folder with splits it is that split."""
        return self._files(source, split=split)

    def _copied(self, source: CorpusSource, split: Split = "train", held_out: frozenset[str] = frozenset()) -> Corpus:
        data = self._data
        reading = Reading(
            source.format or (None if source.is_original else data.format),
            source.column or data.column,
            source.config or data.config,
            data.encoding,
            source.prompt or (None if source.column else data.prompt),
            source.answer or (None if source.column else data.answer),
            source.task_options,
        )
        if bool(reading.prompt) != bool(reading.answer):
            raise InputError("a prompt needs an answer, and the reverse. Name a column for each.")
        if (key := (source.location, reading, split, held_out)) not in self._read:
            try:
                self._read[key] = read_corpus(
                    source.location, self._scratch, source.name, reading, split=split, held_out=held_out
                )
            except InputError as error:
                self._read[key] = error
        if isinstance(found := self._read[key], InputError):
            raise found
        if reading.answer and found.kind == "text":
            raise InputError(f"corpus {found.name} is no table, so it has no prompts and answers. Leave those unset.")
        return replace(found, name=source.name or found.name)

    def _files(
        self,
        source: CorpusSource,
        split: Split = "train",
        *,
        uses_split: bool = False,
        held_out: frozenset[str] = frozenset(),
    ) -> Corpus:
        found = self._copied(source, split, held_out)
        self._report(found := found if uses_split else replace(found, validation=None), _ROLES[split])
        if source.sha256 not in (None, found.sha256):
            raise InputError(
                f"{redacted(source.location)} is not the text that the file names: its SHA-256 is {found.sha256}. "
                "Use the original, with the same line ends, or remove its sha256 to train on this one."
            )
        return found

    def _report(self, corpus: Corpus, role: str = "corpus") -> None:
        split = f"; its validation split is {corpus.validation.summary}" if corpus.validation else ""
        if (line := f"{role} {corpus.name}: {corpus.summary}{split}") not in self.summaries:
            self.summaries.append(line)
            _log.info("%s", line)

    def layer(self, source: CorpusSource, corpus: Corpus, *, has_tokenizer: bool = False) -> Layer:
        """What reading a corpus found out, as the last layer of its runs' settings.

        Settings that no longer have an effect go back to their defaults, so that they do not enter the runs' ids.
        `has_tokenizer` is for a run that takes its tokenizer from a checkpoint.
        """
        validation = corpus.validation
        values: dict[str, Any] = {"data.validation_sha256": validation and validation.sha256, "data.kind": corpus.kind}
        if validation:
            values |= {key: fields()[key].default for key in SPLIT_KEYS}
            if source.validation or not self._validation:
                values["data.validation"] = redacted((source.validation or source).location) or corpus.name
        if corpus.is_clean and (validation or corpus).is_clean:
            values["data.encoding"] = None
        if corpus.kind != "text":
            values |= {key: fields()[key].default for key in ("data.split", "data.stripes")}
        if (corpus.holds_ids or corpus.kind == "task") and not has_tokenizer:
            values["data.tokenizer"] = "ids"  # A tokenizer file still replaces it.
        return Layer(values, f"corpus {corpus.name}")


def read_for_run(
    source: str, layers: Sequence[Layer], scratch: Path, *, has_tokenizer: bool = False
) -> tuple[Corpus, Layer]:
    """Read one run's corpus, as a command names it, and return it with the layer to put after the others."""
    reader, asked = CorpusReader(scratch, layers), CorpusSource(locate(source, Path.cwd()))
    corpus = reader.read(asked)
    return corpus, reader.layer(asked, corpus, has_tokenizer=has_tokenizer)
