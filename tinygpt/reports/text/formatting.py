"""Formatting names and numbers, and escaping users' text for terminals, Markdown, LaTeX and spreadsheets."""

import re
import unicodedata

SAMPLED = "Ranges are sampled, not proved: other inputs can give larger values."

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_GREEK = (
    "αalpha βbeta γgamma δdelta εvarepsilon ϵepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho "
    "σsigma τtau υupsilon φvarphi ϕphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega"
)
"""Each letter and its command. pdfLaTeX stops at the letter itself, and XeLaTeX's default font may leave it out."""
_LATEX = str.maketrans(
    {
        **{word[0]: f"$\\{word[1:]}$" for word in _GREEK.split()},
        **{character: f"\\{character}" for character in "#$%&_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # After \\ or \item, these would be its options.
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "≈": r"$\approx$",
    }
)
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def visible(text: str) -> str:
    """Escape every character that would move a terminal's cursor or reorder a line."""
    if text.isprintable():
        return text
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in text)


def _is_control(character: str) -> bool:
    unprintable = unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in "\ufffe\uffff"
    return unprintable or unicodedata.bidirectional(character) in _REORDERING


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda found: f"\\{found[0]}", visible(text))


def latex_text(text: str) -> str:
    """Escape text for LaTeX. A doubled sign is kept apart, since -- would become a dash and '' a quotation mark."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", visible(text).translate(_LATEX))


def spreadsheet_text(text: str) -> str:
    """Escape text for CSV, with a leading apostrophe if a spreadsheet would take it for a formula."""
    return f"'{visible(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else visible(text)


def number_text(value: float | None, *, signed: bool = False, decimals: int = 4) -> str:
    """Format a number in at most eight characters, or None as a dash."""
    if value is None:
        return "-"
    sign = "+" if signed else ""
    if abs(value) >= 1e6 or 0 < abs(value) < 5e-5:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}.{max(0, min(decimals, 6 - len(str(round(abs(value))))))}f}"


def visible_lines(text: str) -> str:
    """Like `visible`, for a message of several lines."""
    return "\n".join(map(visible, text.split("\n")))
