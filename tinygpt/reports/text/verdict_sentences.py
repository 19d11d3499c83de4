"""Verdicts in plain sentences."""

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile

from tinygpt.analysis.grouping.groups import BLOWN_UP
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.analysis.verdicts.costs import cost_phrase
from tinygpt.analysis.verdicts.standings import Standing
from tinygpt.reports.text.formatting import number_text
from tinygpt.reports.text.parts import Part, Row, is_baseline
from tinygpt.reports.text.terminal import Passage
from tinygpt.system.errors import counted

_LONGEST_LIST = 120


def who_leads(part: Part) -> Passage | None:
    """A sentence that names the leader, and one for each standing of the other groups. None with nothing to rank."""
    first, *others = part.rows
    if not others or first["mean"] is None:
        return None
    if first["standing"] != Standing.LEADER:
        return Passage([f"No group leads on {part.text}: every one that has a score blew up."])
    names: dict[Standing, list[str]] = {}
    for row in others:
        names.setdefault(row["standing"], []).append(row["group"])
    is_unscored = any(row["completed"] and row["mean"] is None for row in others)
    is_open = Standing.CONTENDER in names or Standing.FAILED in names or is_unscored
    is_tied = Standing.EQUIVALENT in names or Standing.IDENTICAL in names
    verb = "leads" if is_open else "is among the best" if is_tied else "is the best"
    openings = {
        Standing.CONTENDER: "Cannot yet be told from it",
        Standing.EQUIVALENT: f"As good, within ±{part.comparison.margin:g}",
        Standing.IDENTICAL: "Identical to it on every seed",
        Standing.OUT: "Out",
        Standing.BLEW_UP: "Blew up",
        Standing.NO_SCORE: "No score",
        Standing.REJECTED: "Rejected by the checks after training",
        Standing.FAILED: "Every run failed",
    }
    details = [f"It has {cost} of the baseline."] if (cost := cost_phrase(first)) else []
    for standing, words in openings.items():
        if its := names.get(standing):
            text = listed(its)
            if standing == Standing.OUT and len(text) > _LONGEST_LIST and its[1:]:
                details.append(f"Out: {len(its):,} groups, which the table marks.")
            else:
                details.append(f"{words}{f' ({len(its):,} groups)' * (len(its) > 2)}: {text}.")
    sign, word = (-1, "Higher") if part.comparison.maximize else (1, "Lower")
    if ahead := [it for it in others if it["contender"] and it["rank"] and sign * it["mean"] < sign * first["mean"]]:
        details.append(f"{word} when they finish, but diverged more often: {listed(it['group'] for it in ahead)}.")
    behind = dropwhile(lambda row: row["standing"] != Standing.OUT, others)
    if unsure := [row["group"] for row in behind if row["standing"] == Standing.CONTENDER and row["rank"]]:
        details.append(
            f"Behind a group that is out, but with too few seeds for their spread to be sure: {listed(unsure)}."
        )
    details.append(f"Its best run: {first['best_run_id']}.")
    score = f"a mean {first['metric']} of {number_text(first['mean'])}"
    return Passage([f"{first['group']} {verb} on {part.text}, with {score}."], details)


def verdict_sentences(row: Row, margin: float, base: str, baseline: Row | None) -> tuple[str, str]:
    """Put a group's verdict into words: the finding, and the numbers behind it. `base` is what to call its baseline."""
    group, metric, verdict = row["group"], row["metric"], row["verdict"]
    if row["mean"] is None:
        why = f"{row['diverged']} of {counted(row['planned'], 'run')} diverged." if row["diverged"] else ""
        return f"{group} has no {metric} to compare.", why or f"{row['completed']} of {row['planned']} runs completed."
    if row["blown_up"]:
        return f"{group} blew up.", _blow_up(row)
    if baseline and baseline["blown_up"] and verdict is None:
        return f"{group} has no verdict, since {base} blew up.", f"The baseline: {_blow_up(baseline)}"
    if row["difference"] is None:
        return (
            f"{group} has no baseline that it can be compared with.",
            f"Its mean {metric} is {number_text(row['mean'])}.",
        )
    if verdict == "identical":
        return (
            f"{group} is identical to {base}.",
            f"Its {metric} is exactly the same on all {row['paired_seeds']:,} seeds.",
        )
    gap = f"Its {metric} is {number_text(abs(row['difference']))} {'lower' if row['difference'] < 0 else 'higher'}"
    if verdict is None:
        return f"{group} cannot be judged against {base} yet.", f"{gap}, but one seed says nothing about the spread."
    if row["difference_low"] is not None:
        low, high = (number_text(row[key], signed=True) for key in ("difference_low", "difference_high"))
        gap += f" (interval: {low} to {high})"
    if row["paired"]:
        detail = f"{gap}. The runs are paired, and it wins on {row['seed_wins']:,} of {row['paired_seeds']:,} seeds."
    else:
        detail = f"{gap}. The runs are unpaired. Run against run, it wins {row['win_probability']:.0%} of the time."
    if cost := cost_phrase(row):
        detail += f" It has {cost}."
    if verdict == "equivalent":
        return f"{group} is equivalent to {base}, within ±{margin:g}.", detail
    if verdict != "undecided":
        return f"{group} is {verdict} than {base}.", detail
    if row["seeds_needed"]:
        detail += f" About {counted(row['seeds_needed'], 'more seed')} each would decide it, if these numbers hold."
    elif row["difference_low"] is not None and not row["difference_low"] <= 0 <= row["difference_high"]:
        side = "higher" if row["difference"] > 0 else "lower"
        if (side == "higher") == row["runs"].maximize:
            return f"{group} is {side} than {base} when it finishes, but diverges more often.", detail
        return f"{group} is {side} than {base} when both finish, but diverges less often.", detail
    return f"{group} cannot yet be told apart from {base}.", detail


def _blow_up(row: Row) -> str:
    runs = f"{row['blown_up']:,} of {counted(row['completed'], 'run')}"
    return (
        f"{runs} ended at over {BLOWN_UP} times the first loss. Its mean {row['metric']} is {number_text(row['mean'])}."
    )


def overview(rows: Sequence[Row]) -> str:
    """Sum up the verdicts on one text in a sentence."""
    if len(rows) == 1:
        row = rows[0]
        if row["mean"] is None:
            return f"No run has a {row['metric']}."
        if row["blown_up"]:
            return f"The one configuration blew up: {_blow_up(row)}"
        spread = "" if row["std"] is None else f", with a standard deviation of {number_text(row['std'])}"
        runs = counted(row["completed"], "run")
        mean = number_text(row["mean"])
        return f"One configuration, so nothing to compare: {row['metric']} is {mean} over {runs}{spread}."
    if rows[0]["baseline"] is None:
        return "No group here matches the baseline."
    verdicts = Counter("blew up" if row["blown_up"] else row["verdict"] for row in rows if not is_baseline(row))
    order = ("better", "equivalent", "identical", "undecided", "worse", "blew up", None)
    counts = ", ".join(f"{verdicts[it]:,} {it or 'without a verdict'}" for it in order if verdicts[it])
    return f"{counted(len(rows) - 1, 'group')} against the baseline, {rows[0]['baseline']}: {counts}."
