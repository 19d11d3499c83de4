"""The files that a stored sweep needs beside its sweep file, each with a path in the bundle."""

import codecs
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tinygpt.data.datasets import open_dataset
from tinygpt.data.reading.corpora import Corpus, default_name
from tinygpt.data.reading.tasks import Task
from tinygpt.own_code.snapshots import Reference, Snapshot
from tinygpt.settings.layers import flatten
from tinygpt.settings.own_code import PIECES
from tinygpt.settings.run import Settings
from tinygpt.store.inputs import fetch_code, fetch_input, fetch_tokens
from tinygpt.store.records import Configuration, ParentFile, sha256
from tinygpt.store.store import Store
from tinygpt.system.errors import InputError
from tinygpt.system.paths import scratch_folder
from tinygpt.system.store_paths import slug

Content = Callable[[Path], bytes | Path]
"""Gives a file's content, with the help of a scratch folder."""


class BundledFiles:
    """Nothing large is read until a file's content is asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.contents: dict[str, Content] = {}
        self.texts: dict[str, str] = {}
        """The hash of each corpus and validation text, by its path."""
        self.inputs: dict[str, str] = {}
        """The data that users' code reads, which a bundle does not hold."""
        self._kinds: dict[tuple[str, str], str] = {}

    def add(self, path: str, text: str) -> str:
        self.contents[path] = lambda _: text.encode()
        return path

    def corpus(self, configuration: Configuration) -> dict[str, Any]:
        """Its entry in `corpora`. The store has texts as they were trained on, so they are read as plain bytes."""
        data = configuration.settings["data"]
        if data.get("kind") == "task":
            return {"name": configuration.corpus, **self._task(configuration), "sha256": configuration.corpus_sha256}
        ending = "npy" if data["tokenizer"] == "ids" else "txt"
        path = self._text("corpora", configuration.corpus, ending, configuration.corpus_sha256)
        entry: dict[str, Any] = {"name": configuration.corpus, "path": path, "sha256": configuration.corpus_sha256}
        if held_out := data.get("validation_sha256"):
            name = default_name(data.get("validation") or "validation")
            entry["validation"] = {"path": self._text("validation", name, ending, held_out), "sha256": held_out}
        return entry

    def _task(self, configuration: Configuration) -> dict[str, Any]:
        with scratch_folder() as scratch:
            task = Task.from_file(self._stored("corpora", configuration.corpus_sha256, scratch))
        entry = {"task": self._code(task.name, task.code) if task.code else task.name, "options": task.options}
        return entry | ({"validation": {"options": task.validation_options}} if task.validation_options else {})

    def _text(self, folder: str, name: str, ending: str, digest: str) -> str:
        path = f"{folder}/{slug(name)}.{ending}"
        if any(other.lower() == path.lower() and its != digest for other, its in self.texts.items()):
            path = f"{folder}/{slug(name)}-{digest[:8]}.{ending}"
        self.texts[path], self.contents[path] = digest, partial(self._stored, "corpora", digest)
        return path

    def parent(self, file: ParentFile) -> str:
        self.contents["start.checkpoint"] = partial(self._stored, "parents", file.sha256)
        return "start.checkpoint"

    def _stored(self, folder: str, digest: str, scratch: Path) -> Path:
        return fetch_input(self._store, f"{folder}/{digest}", scratch / digest)

    def settings(self, configuration: Configuration) -> dict[str, Any]:
        """Its settings by dotted key, with those that name code or a tokenizer naming the bundle's copy."""
        values = flatten(configuration.settings)
        for piece in PIECES.values():
            if code := values.get(piece.code_key):
                values[piece.name_key] = self._kind(values[piece.name_key], code)
        if values["data.tokenizer_file"]:
            path = values["data.tokenizer_file"] = f"tokenizers/{values['data.tokenizer_sha256'][:8]}.json"
            self.contents[path] = partial(self._tokenizer, configuration)
        return values

    def _kind(self, kind: str, code: str) -> str:
        if (kind, code) not in self._kinds:
            self._kinds[kind, code] = self._code(kind, fetch_code(self._store, code))
        return self._kinds[kind, code]

    def _code(self, kind: str, snapshot: Snapshot) -> str:
        moved, sources = snapshot.as_folder(kind)
        self.inputs |= snapshot.inputs
        # A module is found beside the sweep file.
        folder = f"code/{snapshot.sha256[:8]}/" if Reference.parse(moved).is_file else ""
        for path, text in sources.items():
            self.add(folder + path, text)
        return folder + moved

    def _tokenizer(self, configuration: Configuration, scratch: Path) -> bytes:
        """The store has a tokenizer file only as text, inside the corpus that it tokenized."""
        settings = Settings.model_validate(configuration.settings)
        tokens = fetch_tokens(self._store, str(configuration.tokens), scratch)
        tokenizer = open_dataset(Corpus(configuration.corpus, tokens, "", 0), settings, tokens).tokenizer
        text: bytes = json.loads(tokenizer.to_json())["definition"].encode()
        for content in (text, codecs.BOM_UTF8 + text):
            if sha256(content) == settings.data.tokenizer_sha256:
                return content
        raise InputError(f"{settings.data.tokenizer_file} was not UTF-8, so the store lacks its exact bytes")
