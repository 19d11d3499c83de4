"""Saying which of a search's settings mattered."""

from tinygpt.analysis.tuning import importances
from tinygpt.store.records import Search


def importance_sentence(search: Search) -> str:
    """Say which setting mattered most."""
    ranked = importances(search)
    if not ranked:
        return "The trials are too few, or too alike, to say which setting mattered most."
    first, shares = ranked[0], ", ".join(f"{it.key} {it.share:.0%}" for it in ranked)
    if len(ranked) == 1:
        effect = "mattered" if first.is_clear else "made no clear difference in this range"
        return f"{first.key} {effect}: it explains {first.share:.0%} of the variation in the trials' ranks."
    if first.is_clear:
        finding = f"{first.key} mattered most."
    elif first.share:
        finding = f"{first.key} seems to have mattered most, but with so few trials that may be chance."
    else:
        return "No setting made a clear difference on its own."
    return f"{finding} Share of the variation in the trials' ranks that each explains alone: {shares}."
