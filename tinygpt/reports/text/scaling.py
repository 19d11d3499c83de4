"""A scaling study in words and tables."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tinygpt.analysis.scaling.fit import COEFFICIENTS, Estimate, Fit
from tinygpt.analysis.scaling.points import flops_text
from tinygpt.analysis.scaling.study import Questions, Study, Verdict
from tinygpt.reports.text.formatting import number_text
from tinygpt.reports.text.terminal import Passage, Table, terminal_page
from tinygpt.system.errors import counted

_TRENDS = {
    "grows": "The lead grows with compute",
    "holds": "The lead holds over this range",
    "shrinks": "The lead shrinks with compute",
    "undecided": "Whether the lead grows, holds or shrinks is undecided",
}


def _count(value: float) -> str:
    """Three digits of a number of parameters or tokens."""
    return f"{float(f'{value:.3g}'):,.0f}" if value < 1e9 else flops_text(value, 3)


def _with_interval(estimate: Estimate, form: Callable[[float], str]) -> str:
    return "{} ({} to {})".format(*map(form, estimate))


def law_sentence(fit: Fit, metric: str) -> str:
    E, A, B, alpha, beta = (fit.coefficient(name).value for name in COEFFICIENTS)
    return (
        f"{metric} = {E:.4g} + {A:.4g}/N^{alpha:.3f} + {B:.4g}/D^{beta:.3f}, for N parameters and D tokens, from "
        f"{fit.points.runs:,} runs. Half of the points lie within {np.median(np.abs(fit.residuals)):.2%} of it."
    )


def checks(fit: Fit, questions: Questions) -> Iterator[str]:
    """The miss on the largest budget, and the warnings."""
    if held := fit.held_out:
        yield (
            f"Fitted without the largest budget, the law misses its {counted(held.points, 'point')} (at up to "
            f"{flops_text(held.flops)} FLOPs) by {held.mean_distance:.4f} on average. The worst prediction is "
            f"{abs(held.largest_miss):.4f} too {'high' if held.largest_miss > 0 else 'low'}."
        )
    yield from questions.warnings_for(fit)


def verdict_sentence(verdict: Verdict, metric: str) -> str:
    """The factors are the compute of the one that is behind over that of the one ahead."""
    is_ahead = verdict.at_middle.value >= 1
    ahead, behind = (verdict.group, verdict.baseline) if is_ahead else (verdict.baseline, verdict.group)

    def factor(saving: Estimate) -> str:
        inverse = Estimate(*(1 / it if it else math.inf for it in (saving.value, saving.high, saving.low)))
        shown = saving if is_ahead else inverse
        return f"{shown.value:.3g}" if shown[1:] == (0, math.inf) else _with_interval(shown, "{:.3g}".format)

    where = f" on {verdict.corpus}" if verdict.corpus else ""
    if verdict.is_identical:
        return f"{verdict.group} against {verdict.baseline}{where}: identical. The same compute gave the same losses."
    trend = _TRENDS[verdict.trend] if verdict.verdict != "undecided" else _TRENDS[verdict.trend].replace("lead", "gap")
    smallest, middle, largest = map(flops_text, verdict.flops)
    highest, loss, lowest = map(number_text, verdict.losses)
    return (
        f"{verdict.group} against {verdict.baseline}{where}: {verdict.verdict}. For a {metric} of {loss}, which "
        f"{verdict.baseline} reaches with {middle} FLOPs, {behind} needs {factor(verdict.at_middle)} times the compute "
        f"of {ahead}. {trend}: that factor is {factor(verdict.at_smallest)} for {highest} ({smallest} FLOPs), and "
        f"{factor(verdict.at_largest)} for {lowest} ({largest})."
    )


def answers(fit: Fit, questions: Questions) -> Iterator[str]:
    """The best size for each budget, and the predictions."""
    for flops in questions.budgets_for(fit):
        best = fit.best(flops)
        size, tokens = (_with_interval(best[name], _count) for name in ("parameters", "tokens"))
        loss = _with_interval(best["loss"], number_text)
        budget = flops_text(flops, 3)
        yield f"{budget} FLOPs are best spent on {size} parameters and {tokens} tokens, for a loss of {loss}."
    for run in questions.runs_for(fit):
        loss = _with_interval(fit.predict(*run), number_text)
        yield "{} parameters on {} tokens should reach {}.".format(*map(_count, run), loss)


def coefficients_sentence(fit: Fit) -> str:
    ranges = (f"{name} {fit.coefficient(name).low:.3g} to {fit.coefficient(name).high:.3g}" for name in COEFFICIENTS)
    return f"The 95% intervals: {', '.join(ranges)}."


def as_terminal(study: Study, questions: Questions) -> str:
    questions.check_answerable(study)
    blocks: list[Passage | Table] = [Passage([verdict_sentence(it, study.metric)]) for it in study.verdicts]
    for points in study.curves:
        columns = points.flops, points.tokens, points.losses, map(len, points.by_seed)
        rows = [
            [flops_text(c, 3), _count(d), number_text(loss), f"{n:,}"] for c, d, loss, n in zip(*columns, strict=True)
        ]
        blocks.append(Table(points.name, ["FLOPs", "tokens", study.metric, "runs"], rows))
    for fit in study.fits:
        name = [fit.points.name] if fit.points.group or fit.points.corpus else []
        rows = [[key, *(f"{it:.4g}" for it in fit.coefficient(key))] for key in COEFFICIENTS]
        blocks += [Passage([*name, law_sentence(fit, study.metric)]), Table("", ["", "fit", "95% from", "to"], rows)]
        blocks += [Passage(list(answers(fit, questions))), Passage(bullets=list(checks(fit, questions)))]
    return terminal_page([*blocks, Passage(bullets=study.notes)])
