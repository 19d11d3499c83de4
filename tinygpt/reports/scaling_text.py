"""A scaling study in words and tables."""

from collections.abc import Callable, Iterator

import numpy as np

from tinygpt.analysis.scaling.fit import COEFFICIENTS, Estimate, Fit
from tinygpt.analysis.scaling.study import Questions, Study
from tinygpt.analysis.scaling.verdicts import Verdict
from tinygpt.reports.terminal import bullet, table, wrapped
from tinygpt.reports.text import number_text

_TRENDS = {
    "grows": "The lead grows with compute",
    "holds": "The lead holds over this range",
    "shrinks": "The lead shrinks with compute",
    "undecided": "Whether the lead grows, holds or shrinks is undecided",
}


def _count(value: float) -> str:
    """Three digits of a number of parameters or tokens."""
    return f"{float(f'{value:.3g}'):,.0f}" if value < 1e9 else f"{value:.3g}"


def _with_interval(estimate: Estimate, form: Callable[[float], str]) -> str:
    return "{} ({} to {})".format(*map(form, estimate))


def law_sentence(fit: Fit, metric: str) -> str:
    E, A, B, alpha, beta = (fit.coefficient(name).value for name in COEFFICIENTS)
    return (
        f"{metric} = {E:.4g} + {A:.4g}/N^{alpha:.3f} + {B:.4g}/D^{beta:.3f}, for N parameters and D tokens, from "
        f"{fit.points.runs:,} runs. Half of the points lie within {np.median(np.abs(fit.residuals)):.2%} of it."
    )


def checks(fit: Fit) -> Iterator[str]:
    """The miss on the largest budget, and the warnings."""
    if held := fit.held_out:
        yield (
            f"Fitted without the largest budget (up to {held.flops:.2g} FLOPs), the law predicts its {held.points:,} "
            f"points {abs(held.mean_miss):.4f} too {'high' if held.mean_miss > 0 else 'low'} on average, and misses "
            f"one by {abs(held.largest_miss):.4f}."
        )
    yield from fit.warnings()


def verdict_sentence(verdict: Verdict) -> str:
    def saving(estimate: Estimate) -> str:
        return _with_interval(estimate, "{:.3g}".format)

    where = f" on {verdict.corpus}" if verdict.corpus else ""
    trend = _TRENDS[verdict.trend] if verdict.verdict != "undecided" else _TRENDS[verdict.trend].replace("lead", "gap")
    return (
        f"{verdict.group} against {verdict.baseline}{where}: {verdict.verdict}. For the same loss, {verdict.baseline} "
        f"needs {saving(verdict.at_middle)} times its compute. {trend}: that factor is {saving(verdict.at_smallest)} "
        f"at {verdict.flops[0]:.2g} FLOPs, and {saving(verdict.at_largest)} at {verdict.flops[1]:.2g}."
    )


def _fit_lines(fit: Fit, metric: str, questions: Questions) -> Iterator[str]:
    if fit.points.group or fit.points.corpus:
        yield from wrapped(fit.points.name)
    yield from [*wrapped(law_sentence(fit, metric)), ""]
    rows = [[name, *(f"{it:.4g}" for it in fit.coefficient(name))] for name in COEFFICIENTS]
    yield from [*table(["", "fit", "95% from", "to"], rows, right=["fit", "95% from", "to"]), ""]
    for flops in questions.budgets_for(fit):
        best = fit.best(flops)
        size, tokens = (_with_interval(best[name], _count) for name in ("parameters", "tokens"))
        loss = _with_interval(best["loss"], number_text)
        yield from wrapped(
            f"{flops:.3g} FLOPs are best spent on {size} parameters and {tokens} tokens, for a loss of {loss}."
        )
    for run in questions.runs_for(fit):
        loss = _with_interval(fit.predict(*run), number_text)
        yield from wrapped("{} parameters on {} tokens should reach {}.".format(*map(_count, run), loss))
    yield ""
    for check in checks(fit):
        yield from bullet(check)
    yield ""


def as_terminal(study: Study, questions: Questions) -> str:
    lines = [line for fit in study.fits for line in _fit_lines(fit, study.metric, questions)]
    lines += [line for verdict in study.verdicts for line in (*wrapped(verdict_sentence(verdict)), "")]
    lines += [line for note in study.notes for line in bullet(note)]
    return "\n".join(lines).rstrip()
