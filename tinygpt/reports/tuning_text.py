"""The results of tuning, as tables and sentences."""

from collections.abc import Iterator, Sequence

from tinygpt.analysis.conditions import as_text
from tinygpt.analysis.tuning import Tuning, importances
from tinygpt.reports.tables import Table
from tinygpt.reports.text import number_text
from tinygpt.store.records import Search


def tuning_tables(tunings: Sequence[Tuning]) -> Iterator[Table]:
    """The chosen values, and each winner's score in tuning beside its mean on fresh seeds."""
    if not tunings:
        return
    values = [
        ["" if place else it.name, key, as_text(it.winner.values[key])]
        for it in tunings
        for place, key in enumerate(it.search.space)
    ]
    yield Table("Chosen by tuning", ["group", "setting", "value"], values)
    headings = ["trials", "in tuning", "on fresh seeds", "flattered by"]
    for metric in dict.fromkeys(it.search.metric for it in tunings if it.judged is not None):
        scores = [
            [
                it.name,
                f"{len(it.search.trials):,}",
                *map(number_text, (it.score, it.judged)),
                number_text(it.flattery, signed=True),
            ]
            for it in tunings
            if it.search.metric == metric
        ]
        yield Table(f"The winners' {metric}", ["group", *headings], scores, headings)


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
