"""Which of a folder's files hold its data, and which split each belongs to."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tinygpt.data.formats import Kind, format_of
from tinygpt.data.listing import DataFile
from tinygpt.data.unpacking import last_ending
from tinygpt.settings.data import Format
from tinygpt.system.errors import InputError

_SPLITS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation", "test": "test"}
_MORE_SPLITS = {"training": "train", "dev": "validation", "eval": "validation", "testing": "test"}
"""These count only in a dataset. Among texts they are ordinary words, and the first release's run ids must stay."""
_CARD = re.compile(r"(readme|licen[cs]e|copying|citation|notice|changelog)\b", re.IGNORECASE)
_SCRIPT = re.compile(r".*\.(py|ipynb|sh|yaml|yml|toml)", re.IGNORECASE)
# What else comes with a dataset: pictures, its tokenizer, and the records and caches of Hugging Face and nanoGPT.
_METADATA = re.compile(
    r".*\.(pyc|pkl|png|jpg)|cache-.*\.arrow|merges\.txt|(dataset_(info|infos|dict)|dataset-metadata|state|config|meta|metadata|vocab"
    r"|tokenizer.*|special_tokens_map|store)\.json",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


def select(files: Sequence[DataFile], asked: Format | None, source: str) -> tuple[Kind, dict[str, list[DataFile]]]:
    """What kind of data a folder holds, and its files by split. A folder without splits is all `train`."""
    data = [file for file in files if not is_hidden(file) and not _is_note(file)]
    if (kind := format_of("", asked).kind) == "ids":  # Naming their type does not make ids of the text beside them.
        data = [file for file in data if format_of(file.name, None).kind == "ids"] or data
    else:
        kind = _kind(files, data, asked)
    others = [file.name for file in data if format_of(file.name, asked).kind != kind]
    if kind != "text":
        data = [file for file in data if format_of(file.name, asked).kind == kind]
    splits = {} if asked == "bytes" else _splits(data, kind, source)
    if kind == "text" and (others or not splits):
        if others:
            _log.warning("corpus %s is mostly text, so these are not read as tables or ids: %s", source, some(others))
        return kind, {"train": _plain_files(files, asked, source)}
    used = set(data)
    if skipped := [file.name for file in files if file not in used and not is_hidden(file)]:
        _log.warning("corpus %s: skipped what is not its data (%s)", source, some(skipped))
    return kind, splits or {"train": data}


def is_hidden(file: DataFile) -> bool:
    return any(part.startswith(".") for part in PurePosixPath(file.name).parts)


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")


def _is_note(file: DataFile) -> bool:
    name = PurePosixPath(file.name).name
    return bool(_CARD.match(name) or _METADATA.fullmatch(name) or _SCRIPT.fullmatch(name))


def _kind(files: Sequence[DataFile], data: Sequence[DataFile], asked: Format | None) -> Kind:
    """A folder is a dataset if most of its bytes are tables or token files. Any other is one of text."""
    tables, ids = ([file for file in data if format_of(file.name, asked).kind == kind] for kind in ("table", "ids"))
    if {"train", "validation"} <= set(map(_split_of, ids)):  # nanoGPT leaves its larger input.txt beside them.
        return "ids"
    splits = set(map(_split_of, tables))
    if len(tables) == len(data) and len(splits) > 1 and None not in splits:  # however long its scripts are
        return "table"
    if not _are_most([*tables, *ids], files):
        return "text"
    return "table" if _size(tables) >= _size(ids) and tables else "ids"


def _size(files: Sequence[DataFile]) -> int:
    return sum(file.size for file in files)


def _are_most(part: Sequence[DataFile], files: Sequence[DataFile]) -> bool:
    """Whether these files have most of a folder's bytes. Of its notes only scripts count, as they may be code."""
    counted = [it for it in files if not is_hidden(it) and (not _is_note(it) or _SCRIPT.fullmatch(it.name))]
    return 2 * _size(part) > _size(counted)


def _plain_files(files: Sequence[DataFile], asked: Format | None, source: str) -> list[DataFile]:
    """The first release skipped zstd files, so a few of them among other text still change no run's id."""
    packed = [file for file in files if last_ending(file.name) == ".zst"]
    if not packed or (asked != "bytes" and _are_most(packed, files)):
        return list(files)
    _log.warning("corpus %s: skipped %s. Unpack them to use them", source, some([file.name for file in packed]))
    return [file for file in files if last_ending(file.name) != ".zst"]


def _split_of(file: DataFile, *, is_text: bool = False) -> str | None:
    """The split that a word of the file's name stands for, or else one of its nearest folder's."""
    words = _SPLITS if is_text else _SPLITS | _MORE_SPLITS
    name = file.name if is_text else re.sub("(?<=[a-z])(?=[A-Z])", " ", file.name)  # as in trainSet.csv
    for part in reversed(PurePosixPath(name.lower()).parts):
        if len(named := {words[word] for word in re.findall("[a-z]+", part) if word in words}) == 1:
            return named.pop()
    return None


def _splits(data: Sequence[DataFile], kind: Kind, source: str) -> dict[str, list[DataFile]]:
    """The files by split. Empty unless every one is named for its split."""
    splits: dict[str, list[DataFile]] = {}
    for file in data:
        splits.setdefault(_split_of(file, is_text=kind == "text") or "", []).append(file)
    if not (unnamed := splits.pop("", None)):
        return splits if "train" in splits or len(splits) > 1 else {}
    named, names = set(map(_split_of, data)), some([file.name for file in unnamed])
    held_out = sorted(map(str, named - {"train", None}))
    if "train" in named and (held_out or kind != "text"):
        fault = f"has {' and '.join(held_out) or 'train'} files, and others of no known split ({names})"
        fix = "Give its training files as --corpus and its validation files as --validation, each as a folder or a glob"
        if held_out and kind != "text":
            raise InputError(f"corpus {source} {fault}. {fix}.")
        _log.warning("corpus %s %s, so all of them train. %s", source, fault, fix)
    return {}
