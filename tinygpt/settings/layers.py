"""Settings as TOML, in files and in KEY=VALUE text. Each source is a layer that overrides earlier ones."""

import ast
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinygpt.system.errors import InputError, Problems

LARGEST_FILE = 2**20
DEEPEST_NESTING = 16


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a recipe, a file or `--set`, by dotted key."""

    values: Mapping[str, Any]
    origin: str = ""
    """How a message names the source."""
    folder: Path = field(default_factory=Path.cwd)
    """Where its relative paths start."""
    text: str = ""
    """The file's text, from which messages get their line numbers."""
    read: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """The recipes and code that it names, once read. Copies share this, so editing those mid-sweep changes nothing."""

    def where(self, key: str) -> str:
        """A prefix for a message about a key: the source and, in a file, the line."""
        tables, _, last = key.rpartition(".")
        header = re.search(rf"^\s*\[+\s*{re.escape(tables)}\s*\]", self.text, re.MULTILINE) if tables else None
        assignment = re.compile(rf"""^[^#=\n]*?(?<![\w-]){re.escape(last)}(s?["' \t]*=|[ \t]*\]\])""", re.MULTILINE)
        if found := assignment.search(self.text, header.end() if header else 0):
            line = self.text.count("\n", 0, found.end()) + 1
            return f"{self.origin}, line {line}: "
        return f"{self.origin}: " if self.origin else ""


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested tables into one mapping with dotted keys, such as `model.width`."""
    if prefix.count(".") > DEEPEST_NESTING:
        raise InputError(f"tables are nested more than {DEEPEST_NESTING} deep; no setting is")
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + str(name).strip()
        is_empty_arm = key.rpartition(".")[0] == "arms" and value == {}  # It has no settings, but is still an arm.
        entries = flatten(value, f"{key}.") if isinstance(value, Mapping) and not is_empty_arm else {key: value}
        if twice := entries.keys() & flat.keys():
            raise InputError(f"{min(twice)} is given twice; keep one")
        flat.update(entries)
    return flat


def read_layer(path: Path) -> Layer:
    """Read a TOML file of settings."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is over 1 MiB, too large for a settings file. Is it a corpus?")
    try:
        text = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
        return Layer(flatten(_parse(text)), str(path), path.absolute().parent, text)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_likely_fix(path, text, error)}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _likely_fix(path: Path, text: str, error: Exception) -> str:
    """Guess from the offending line how to mend a TOML syntax error."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if "\0" in text:
        return "Save it as UTF-8."
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return 'Sweep and settings files are TOML, as in seeds = "0-7"; see docs/sweeps.md.'
    if path.suffix.lower() != ".toml":
        return "If it is a corpus, give it its own --corpus, or put a glob in quotes."
    if "\\" in line:
        return "Put a path with backslashes in 'single quotes'."
    if odd := re.search("[“”‘’\xa0]", line):
        return f"Replace {odd[0]!r} with a plain quote or space."
    return 'Give each key once, and put text and ranges in quotes, as in seeds = "0-15".'


def _parse(text: str) -> dict[str, Any]:
    # The parser takes quadratic time and memory over a long dotted key, and recurses into brackets.
    step = r"""[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\."""
    if re.search(rf"^[ \t\[]*+(?:{step}){{{4 * DEEPEST_NESTING}}}", text, re.MULTILINE):
        raise InputError(f"tables are nested more than {DEEPEST_NESTING} deep; no setting is")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError("lists or tables are nested too deeply") from None


def parse_assignments(assignments: Iterable[str], origin: str = "--set") -> Layer:
    """Make a layer from `KEY=VALUE` strings. A value is parsed as TOML if possible, and is otherwise plain text."""
    values: dict[str, Any] = {}
    problems = Problems()
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            problems.add(f"{origin} takes KEY=VALUE, such as model.width=64, not {assignment[:80]!r}")
            continue
        with problems.gather(f"{origin}: "):
            is_bare_name = key.strip() == "name" and not text.lstrip().startswith(("'", '"'))  # 1.10 stays text
            values.update(flatten({key: text if is_bare_name else _value(text, is_option="options" in key)}))
    problems.check()
    return Layer(values, origin)


def _value(text: str, *, is_option: bool) -> Any:
    try:
        table = _parse(f"value = {text}")
    except ValueError:
        if is_option:  # An option has no known type, and the text "False" would count as true.
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return ast.literal_eval(text.strip())
        return text
    return table["value"] if len(table) == 1 else text


def as_toml(value: Any) -> str:
    """A value on one line. TOML has no null, so None is the word that settings take for it."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{toml_key(key)} = {as_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps("none" if value is None else value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def toml_key(key: str) -> str:
    """A dotted key, in quotes if it needs them."""
    return key if re.fullmatch(r"[\w-]+(\.[\w-]+)*", key, re.ASCII) else as_toml(key)
