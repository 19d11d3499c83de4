"""Making one document of a row's cells: joined text, a prompt with its answer, or a chat.

The last two are *examples*. An example is a list of texts, of which every second is scored. A corpus of them is
`EXAMPLES_HEADER`, and then each example as a line of JSON.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

EXAMPLES_HEADER = b'{"format": "tinygpt-examples", "version": 1}\n'
CHAT_COLUMNS = ("messages", "conversations")

_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_KEYS = (("role", "from"), ("content", "value"))
_CALL_KEYS = ("tool_calls", "function_call")
_TURN = 'A chat is a list of turns, such as {"role": "user", "content": "…"}.'


class BadCell(Exception):
    """Its two arguments say what the row has, and what to do about it."""


class Layout(NamedTuple):
    kind: Literal["joined", "pairs", "chats"]
    columns: tuple[str, ...]
    """Of pairs, the last has the answers. Of chats, a second has system prompts."""

    def document(self, cells: Sequence[Any]) -> str | None:
        """None for a row that lacks all text, a prompt or an answer."""
        if self.kind == "joined":
            return _joined(cells) or None
        if self.kind == "pairs":
            prompt, answer = _joined(cells[:-1]), _text(cells[-1])
            parts = [f"{prompt}\n", f"{answer}\n"] if prompt.strip() and answer.strip() else []
        else:
            parts = _chat(*cells)
        return json.dumps(parts, ensure_ascii=False) if parts else None


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))  # pandas has NaN for a missing text.


def _text(cell: Any) -> str:
    """A number counts as the text that a CSV file would have for it."""
    if is_missing(cell):
        return ""
    if not isinstance(cell, str | int | float):
        raise BadCell(reprlib.repr(cell), "Give text or a number there.")
    if re.search("[\ud800-\udfff]", text := str(cell)):
        raise BadCell("half of a surrogate pair", "Remove it.")
    return re.sub("\r\n?", "\n", text.replace("\ufeff", ""))


def _joined(cells: Sequence[Any]) -> str:
    return "\n".join(filter(None, map(_text, cells)))


def _listed(cell: Any, what: str) -> list[Any]:
    """A list may be saved as JSON text, and a single item without its list."""
    if isinstance(cell, str) and cell:
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise BadCell(f"{what} that is not JSON", "Save it as a list, in JSONL or Parquet.") from None
    return cell if isinstance(cell, list) else [] if is_missing(cell) or not cell else [cell]


def _chat(chat: Any, system: Any = None) -> list[str]:
    turns = list(_turns(chat))
    has_system = any(role == "system" for role, *_ in turns)
    parts = [f"system: {_text(system)}\n" if not has_system and _text(system) else ""]
    for role, text, is_scored in turns:
        parts[-1] += f"{role}: "
        if is_scored and text.strip():
            parts += [f"{text}\n", ""]
        else:
            parts[-1] += f"{text}\n"
    return parts[:-1]  # What follows the last answer bears on no score.


def _turns(turns: Any) -> Iterator[tuple[str, str, bool]]:
    for turn in _listed(turns, "a chat"):
        if not (isinstance(turn, dict) and turn.keys() & {"content", "value", *_CALL_KEYS}):
            raise BadCell(f"{reprlib.repr(turn)} in place of a turn", _TURN)
        speaker, content = (next((turn[it] for it in keys if turn.get(it) is not None), None) for keys in _KEYS)
        if not (role := _ROLES.get(str(speaker).strip().lower())):
            raise BadCell(f"the role {reprlib.repr(speaker)}", "Use system, user, assistant or tool.")
        pieces = content if isinstance(content, list) else [content]
        texts = [it["text"] if isinstance(it, dict) and it.get("text") is not None else it for it in pieces]
        calls = [it for key in _CALL_KEYS for it in _listed(turn.get(key), "a tool call")]
        texts += [json.dumps(it, ensure_ascii=False, default=str) for it in calls]
        yield role, _joined(texts), role == "assistant" and turn.get("weight") != 0
