"""The law L = E + A/N^α + B/D^β: fitting it to losses, and what follows from it.

It is fitted by the Huber loss of log L (Hoffmann et al., 2022). Intervals come from hundreds of fits to resamples, so
the solver takes them all as one batch, where SciPy's would take seconds over them one by one.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HUBER_DELTA = 1e-3
RESAMPLES = 400
MOST_RESAMPLED = 500
"""A resample of more points has only this many, and its distance from the fit is scaled down to match."""
EXPONENTS = (0.01, 3.0)
"""The range that α and β are sought in."""
UNKNOWNS = 5

_LOWEST = np.array([0, -30, -30, EXPONENTS[0], EXPONENTS[0]])
_HIGHEST = np.array([1, 5, 5, EXPONENTS[1], EXPONENTS[1]])


@dataclass(frozen=True)
class Cost:
    """A token's training FLOPs as a power of the size: `factor` × N^`power`. For large models it is 6N."""

    factor: float = 6.0
    power: float = 1.0

    @classmethod
    def fitted(cls, parameters: Floats, flops_per_token: Floats) -> "Cost":
        power, log_factor = np.polyfit(np.log(parameters), np.log(flops_per_token), 1)
        return cls(float(np.exp(log_factor)), float(power))

    def tokens(self, parameters: Floats | float, flops: Floats | float) -> Floats:
        return np.asarray(flops / (self.factor * parameters**self.power))


@dataclass(frozen=True)
class Laws:
    """Several laws at once: first the fit, and then that of each resample. Every method gives a value for each."""

    E: Floats
    A: Floats
    B: Floats
    alpha: Floats
    beta: Floats

    def loss(self, parameters: Floats | float, tokens: Floats | float) -> Floats:
        return np.asarray(self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta)

    def first(self) -> "Laws":
        """The fit alone, whose methods then take arrays of any shape."""
        return Laws(self.E[:1], self.A[:1], self.B[:1], self.alpha[:1], self.beta[:1])

    def best_size(self, flops: Floats | float, cost: Cost) -> Floats:
        beta = cost.power * self.beta
        log_power = np.log(self.alpha * self.A / (beta * self.B)) + self.beta * np.log(flops / cost.factor)
        return np.asarray(np.exp(np.clip(log_power / (self.alpha + beta), 0, 60)))

    def frontier(self, flops: Floats | float, cost: Cost) -> Floats:
        """The lowest loss that a budget can buy."""
        size = self.best_size(flops, cost)
        return self.loss(size, cost.tokens(size, flops))

    def flops_for(self, loss: Floats, cost: Cost, near: float) -> Floats:
        """The least compute that reaches a loss; infinite if none does. Above E, the frontier is a power of compute."""
        slope = self.alpha * self.beta / (self.alpha + cost.power * self.beta)
        with np.errstate(all="ignore"):
            needed = near * ((self.frontier(near, cost) - self.E) / (loss - self.E)) ** (1 / slope)
        return np.where(loss > self.E, needed, np.inf)


def fit_laws(parameters: Floats, tokens: Floats, losses: Floats, seed: int = 0, resamples: int = RESAMPLES) -> Laws:
    """Fit the law from several starts, and then again to each resample of the points."""
    # Sizes and tokens are taken relative to their middle, and losses to the lowest, so that all unknowns are near 1.
    logs = np.log([parameters, tokens, losses])
    centre = np.array([logs[0].mean(), logs[1].mean(), logs[2].min()])
    points, random = logs - centre[:, None], np.random.default_rng(seed)
    typical = np.exp(np.median(points[2]))
    starts = [
        [floor, *[np.log((typical - floor) / 2)] * 2, alpha, beta]
        for floor, alpha, beta in product((0.2, 0.8), (0.15, 0.6), (0.15, 0.6))
    ]
    found, misfits = _solve(np.array(starts), points[:, None], steps=150)
    fits = best = found[[misfits.argmin()]]
    if resamples:
        count = min(len(losses), MOST_RESAMPLED)
        drawn = points[:, random.integers(len(losses), size=(resamples, count))]
        others, _ = _solve(np.repeat(best, resamples, axis=0), drawn, steps=50)
        fits = np.concatenate([best, best + (others - best) * np.sqrt(count / len(losses))])
    floor, a, b, alpha, beta = fits.T
    A, B = np.exp(a + centre[2] + alpha * centre[0]), np.exp(b + centre[2] + beta * centre[1])
    return Laws(floor * np.exp(centre[2]), A, B, alpha, beta)


def _solve(unknowns: Floats, points: Floats, steps: int) -> tuple[Floats, Floats]:
    """Levenberg–Marquardt on reweighted squares, for starts [K, 5] and points [3, K or 1, n]. Gives misfits too."""
    x, y, target = points

    def terms(at: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        floor, a, b, alpha, beta = at.T[..., None]
        of_size, of_tokens = np.exp(a - alpha * x), np.exp(b - beta * y)
        total = floor + of_size + of_tokens
        return np.log(total) - target, total, of_size, of_tokens

    damping, now = np.full(len(unknowns), 1e-3), terms(unknowns)
    for step in range(steps):
        # A wide δ at first lets a fit leave the points that its start happens to pass through.
        delta = HUBER_DELTA * max(1, 30 * 0.6**step)
        errors, total, of_size, of_tokens = now
        slopes = np.stack([np.ones_like(total), of_size, of_tokens, -x * of_size, -y * of_tokens], 1) / total[:, None]
        weighted = slopes * (delta / np.maximum(np.abs(errors), delta))[:, None]
        gradient = (weighted @ errors[..., None])[..., 0]
        is_free = ~(((unknowns <= _LOWEST) & (gradient > 0)) | ((unknowns >= _HIGHEST) & (gradient < 0)))
        curvature = (weighted @ slopes.transpose(0, 2, 1)) * is_free[:, None] * is_free[..., None]
        curvature += np.eye(UNKNOWNS) * (damping[:, None, None] * curvature + 1e-12)
        move = np.linalg.solve(curvature, (gradient * is_free)[..., None])[..., 0]
        tried = terms(trial := np.clip(unknowns - move, _LOWEST, _HIGHEST))
        is_better = (_huber(tried[0], delta) <= _huber(errors, delta))[:, None]
        unknowns = np.where(is_better, trial, unknowns)
        errors, total, of_size, of_tokens = (np.where(is_better, new, old) for new, old in zip(tried, now, strict=True))
        now = errors, total, of_size, of_tokens
        damping = np.clip(damping * np.where(is_better[:, 0], 0.2, 6), 1e-10, 1e6)
    return unknowns, _huber(now[0], HUBER_DELTA)


def _huber(errors: Floats, delta: float) -> Floats:
    inner = np.minimum(np.abs(errors), delta)
    return np.asarray((inner * (np.abs(errors) - inner / 2)).sum(-1))
