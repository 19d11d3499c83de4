"""Scaling fits on simulated runs of a known law: how often intervals cover the truth, and a large fit's time.

`python -m benchmarks.scaling [--trials N]`
"""

import argparse
import time
from collections import Counter
from itertools import product

import numpy as np

from tinygpt.analysis.scaling.fit import COEFFICIENTS, fit
from tinygpt.analysis.scaling.law import Cost, Laws
from tinygpt.analysis.scaling.points import Observation, Points, gathered
from tinygpt.analysis.scaling.study import Questions, as_json, judge_curves, study
from tinygpt.system.hardware import processor

TRUTH = Laws(*(np.array([value]) for value in (1.8, 480.0, 2100.0, 0.35, 0.37)))


def grid(sizes: int, budgets: int) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and tokens of sizes crossed with budgets."""
    parameters, flops = np.array(list(product(np.geomspace(3e7, 1e9, sizes), np.geomspace(1e18, 1e20, budgets)))).T
    return parameters, flops / (6 * parameters)


def simulated(parameters: np.ndarray, tokens: np.ndarray, noise: float, seed: int, law: Laws = TRUTH) -> Points:
    losses = law.loss(parameters, tokens) * np.exp(noise * np.random.default_rng(seed).normal(size=len(tokens)))
    return Points(None, f"seed {seed}", parameters, tokens, 6 * parameters * tokens, losses, len(losses))


def coverage(sizes: int, budgets: int, noise: float, trials: int) -> dict[str, float]:
    """The share of trials in which each interval holds the truth. The new run has four times the largest budget."""
    covered, size = Counter[str](), float(TRUTH.best_size(4e20, Cost())[0])
    new_run = np.array([size]), np.array([4e20 / (6 * size)])
    for trial in range(trials):
        found = fit(simulated(*grid(sizes, budgets), noise, trial), seed=trial)
        pairs = {name: (found.coefficient(name), getattr(TRUTH, name)[0]) for name in COEFFICIENTS}
        pairs["best size"] = found.best(4e20)["parameters"], size
        pairs["new run"] = (
            found.predict(*(it[0] for it in new_run)),
            simulated(*new_run, noise, 10**6 + trial).losses[0],
        )
        covered.update({name: int(it.low <= truth <= it.high) for name, (it, truth) in pairs.items()})
    return {name: count / trials for name, count in covered.items()}


def one_size(worth: float, noise: float, lengths: np.ndarray, name: str, random: np.random.Generator, shared) -> Points:
    """Runs in which each token is worth this many. `shared` has the noise that all runs of each seed have."""
    rows = []
    for tokens in lengths:
        losses = TRUTH.loss(1e7, worth * tokens) * np.exp(noise * (shared + random.normal(size=len(shared))) / 2**0.5)
        rows.append(Observation(1e7, tokens, 6e7 * tokens, dict(enumerate(losses))))
    return gathered(None, name, rows)


def curve_coverage(lengths: int, factor: float, seeds: int, noise: float, trials: int) -> np.ndarray:
    """How often the intervals at the highest, middle and lowest loss hold a true saving of 1.5."""
    random, tokens, covered = np.random.default_rng(0), 1e8 * factor ** np.arange(lengths), np.zeros(3)
    for _ in range(trials):
        shared = random.normal(size=seeds)
        found = judge_curves(*(one_size(worth, noise, tokens, "", random, shared) for worth in (1, 1.5)))
        covered += [it.low <= 1.5 <= it.high for it in (found.at_smallest, found.at_middle, found.at_largest)]
    return covered / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    points = simulated(*grid(100, 100), 0.01, 0)
    started = time.process_time()
    as_json(study([points], "loss"), Questions())
    print(f"10,000 runs, fitted and checked: {time.process_time() - started:.1f} CPU seconds of {processor()}.\n")
    print(f"| Sizes × budgets | Noise | {' | '.join(COEFFICIENTS)} | Best size | A new run |\n|---|{'--:|' * 8}")
    for sizes, budgets, noise in [(5, 3, 0.003), (8, 5, 0.01)]:
        shares = " | ".join(f"{it:.0%}" for it in coverage(sizes, budgets, noise, trials).values())
        print(f"| {sizes} × {budgets} | {noise:.1%} | {shares} |", flush=True)
    print(f"\n| One size: lengths, factor apart, seeds | Highest loss | Middle | Lowest |\n|---|{'--:|' * 3}")
    for design in [(3, 2, 3), (3, 2, 8), (4, 2, 4), (3, 4, 4), (3, 4, 16)]:
        shares = " | ".join(f"{it:.0%}" for it in curve_coverage(*design, 0.005, 2 * trials))
        print(f"| {', '.join(map(str, design))} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
