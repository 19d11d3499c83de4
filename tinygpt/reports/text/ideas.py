"""A study's decisions in words, and its record as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinygpt.analysis.verdicts.costs import cost_phrase
from tinygpt.reports.text.formatting import number_text
from tinygpt.reports.text.terminal import Passage, Table
from tinygpt.store.studies import Idea, Study
from tinygpt.system.errors import counted


def interval_text(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{number_text(low, signed=True)} to {number_text(high, signed=True)}"


def decision_passage(study: Study, idea: Idea) -> Passage:
    best = study.champions[-1].number
    if idea.decision == "first":
        score = f"Its {idea.metric} is {number_text(idea.score)}, over {counted(len(idea.seeds), 'seed')}."
        return Passage([f"Idea {idea.number} is the first champion of {study.name}.", score])
    headline = {
        "kept": f"is kept: it beats idea {idea.champion}",
        "identical": f"is identical to idea {idea.champion}: {idea.reason}",
    }.get(idea.decision, f"is {idea.decision}: {idea.reason}")
    sentences = [f"Idea {idea.number} {headline}."]
    if idea.decision != "identical" and idea.difference is not None:
        interval = interval_text(idea.difference_low, idea.difference_high)
        sentences.append(
            f"Its {idea.metric} less the champion's is {number_text(idea.difference, signed=True)}"
            + f" ({interval})" * bool(interval)
            + f", over {counted(len(idea.seeds), 'fresh seed' if idea.level else 'seed')}."
        )
    if cost := cost_phrase(vars(idea)):
        sentences.append(f"It has {cost}.")
    if idea.decision == "unsure" and idea.champion == best and idea.seeds:
        if idea.difference_low is not None and idea.difference_low * (idea.difference_high or 0) > 0:
            sentences.append("One idea of many needs more evidence than that 95% interval.")
        sentences.append("A larger --max-seeds goes on from these seeds.")
    return Passage([*sentences, f"The champion is {'now ' * (idea.number == best)}idea {best}."])


def record_table(study: Study) -> Table:
    ideas, rows = study.ideas, []
    is_mixed = len({idea.metric for idea in ideas}) > 1
    for idea in ideas:
        is_measured = idea.decision not in ("first", "identical")
        rows.append(
            [
                str(idea.number),
                idea.note,
                idea.decision,
                "" if idea.champion is None else str(idea.champion),
                number_text(idea.score) + "*" * (is_mixed and idea.metric == "bits_per_byte"),
                number_text(idea.difference, signed=True) if is_measured else "",
                interval_text(idea.difference_low, idea.difference_high) if is_measured else "",
                str(idea.trained),
                f"{idea.seconds:,.0f}",
                f"{idea.decided_at.astimezone():%Y-%m-%d %H:%M}",
            ]
        )
    best = study.champions[-1] if study.champions else ideas[0]
    metric = "validation_loss" if is_mixed else best.metric
    return Table(
        f"{study.name}: {metric}, {'higher' if best.maximize else 'lower'} is better",
        ["idea", "note", "decision", "against", "score", "difference", "95% interval", "runs", "seconds", "decided"],
        rows,
        names=2,
        words=["decision", "decided"],
        optional=["decided", "seconds", "against", "score"],
        remark=f"The champion is idea {best.number}." + " * is in bits per byte." * is_mixed,
    )


def transfer_table(study: Study, rows: Sequence[Mapping[str, Any]]) -> Table:
    """The champions on another text, from the rows of `transfer`."""
    text, metric = rows[0]["corpus"], rows[0]["metric"]
    lines = [
        [str(row["idea"]), row["note"], number_text(row[metric])]
        + [number_text(row[key], signed=True) for key in ("validation_difference", "difference")]
        + [interval_text(row["difference_low"], row["difference_high"])]
        for row in rows
    ]
    both = [(it["validation_difference"], it["difference"]) for it in rows[1:] if it["difference"] is not None]
    remark = "No idea has been kept yet." * (not rows[1:])
    if both and len(both) == len(rows[1:]):
        there, here = (sum(side) for side in zip(*both, strict=True))
        remark = (
            f"The kept ideas add up to {number_text(there, signed=True)} on the validation text, and to "
            f"{number_text(here, signed=True)} on {text}"
        )
        remark += "." if there >= 0 else f": {f'{here / there:.0%}' if here < 0 else 'none'} of the gain holds."
    header = ["idea", "note", metric, "on validation", "on this text", "95% interval"]
    caption = f"The champions of {study.name} on {text}, each against the one before"
    return Table(caption, header, lines, names=2, remark=remark)
