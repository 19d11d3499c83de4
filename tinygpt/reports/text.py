"""Keeping users' names as plain text, and laying out tables within 80 columns."""

import re
import unicodedata
from collections.abc import Sequence

from rich.cells import cell_len, chop_cells

WIDTH = 80
SAMPLED = "Ranges are sampled, not proved: other inputs can give larger values."

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def visible(text: str) -> str:
    """With every character that would move a cursor, or reorder a line, written as its escape."""
    if text.isprintable():
        return text
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in text)


def _is_control(character: str) -> bool:
    unprintable = unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in "\ufffe\uffff"
    return unprintable or unicodedata.bidirectional(character) in _REORDERING


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda found: f"\\{found[0]}", visible(text))


def spreadsheet_text(text: str) -> str:
    """With a leading apostrophe where a spreadsheet would otherwise take it for a formula."""
    return f"'{visible(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else visible(text)


def figure(value: float | None, *, signed: bool = False, decimals: int = 4) -> str:
    """A number in at most eight characters; a dash for none."""
    if value is None:
        return "-"
    sign = "+" if signed else ""
    if abs(value) >= 1e6:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}.{max(0, min(decimals, 6 - len(str(round(abs(value))))))}f}"


def wrapped(text: str, width: int = WIDTH) -> list[str]:
    """Lines of at most `width` terminal cells, broken at spaces where possible."""
    text = visible(text)
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for word in text.split(" "):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines


def bullet(text: str) -> list[str]:
    return [f"{'  ' if place else '* '}{line}" for place, line in enumerate(wrapped(text, WIDTH - 2))]


def room_for_names(headings: Sequence[str], figures: Sequence[Sequence[str]]) -> int:
    """The cells that these columns leave for a column of names before them."""
    return WIDTH - sum(2 + max(map(len, column)) for column in zip(headings, *figures, strict=True))


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[str] = ()) -> list[str]:
    """A table whose first column holds names. Those named in `left` align left, and the others right.

    A name too long for the room that the other columns leave gets a line of its own.
    """
    table = [header, *rows]
    widths = [max(len(row[place]) for row in table) for place in range(1, len(header))]
    room = room_for_names(header[1:], [row[1:] for row in rows])
    names = [visible(row[0]) for row in table]
    room = max((cell_len(name) for name in names if cell_len(name) <= room), default=0)
    lines = []
    for name, row in zip(names, table, strict=True):
        if cell_len(name) > room:
            lines += wrapped(name)
            name = ""
        cells = [
            cell.ljust(width) if title in left else cell.rjust(width)
            for title, cell, width in zip(header[1:], row[1:], widths, strict=True)
        ]
        lines.append("  ".join([name + " " * (room - cell_len(name)), *cells]).rstrip())
    return lines
