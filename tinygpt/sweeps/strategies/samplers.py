"""Proposing a search's next trials, through Optuna.

No sampler's state is kept. Each round builds a study afresh from the trials so far, with a seed of its own, and a round
has a fixed size. So the proposals depend on neither the number of workers nor on where a sweep was interrupted, and a
search of more trials begins with those of a shorter one.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tinygpt.store.records import Range, Space, Trial

FIRST_ROUND = 8
"""TPE needs results to go by, so its first trials are spread evenly over the space."""
LATER_ROUNDS = 4

Values = dict[str, Any]


def next_trials(
    space: Space, sampler: str, trials: Sequence[Trial], budget: int, seed: int = 0, *, maximize: bool = False
) -> list[Values]:
    """The values of the next round's trials. Every one of `trials` has its score at the first rung."""
    if sampler == "grid":
        return grid_of(space, budget)[len(trials) :]
    with _quiet():
        if sampler == "quasi-random" or len(trials) < FIRST_ROUND:
            count = budget if sampler == "quasi-random" else min(budget, FIRST_ROUND)
            return _spread(space, count, seed)[len(trials) :]
        start = len(trials) - (len(trials) - FIRST_ROUND) % LATER_ROUNDS
        return _tpe_round(space, trials[:start], seed, maximize)[len(trials) - start : budget - start]


def _spread(space: Space, count: int, seed: int) -> list[Values]:
    """The first points of a scrambled Sobol sequence."""
    # Optuna's sequence leaves out choices, so here they are numbers. It also draws its first trial at random.
    distributions = {
        key: _distribution(entry) if isinstance(entry, Range) else IntDistribution(0, len(entry) - 1)
        for key, entry in space.items()
    }
    study = optuna.create_study(sampler=optuna.samplers.QMCSampler(scramble=True, seed=seed))
    for _ in range(count + 1):
        study.tell(study.ask(distributions), 0.0)
    return [_values(space, trial.params) for trial in study.trials[1:]]


def _tpe_round(space: Space, history: Sequence[Trial], seed: int, maximize: bool) -> list[Values]:
    distributions = {key: _distribution(entry) for key, entry in space.items()}
    sampler = optuna.samplers.TPESampler(
        seed=seed * 10_000 + len(history), n_startup_trials=1, multivariate=True, constant_liar=True
    )
    study = optuna.create_study(sampler=sampler)
    for trial in history:
        params = {key: _param(entry, trial.values[key]) for key, entry in space.items()}
        score = trial.attempts[0].cost(maximize)  # Infinite if it diverged. TPE would ignore a failed trial.
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    return [_values(space, study.ask(distributions).params) for _ in range(LATER_ROUNDS)]


def _distribution(entry: Range | list[Any]) -> BaseDistribution:
    """A choice goes by its index, since Optuna takes only some types of value."""
    if isinstance(entry, list):
        return CategoricalDistribution(range(len(entry)))
    if isinstance(entry.low, int):
        return IntDistribution(entry.low, int(entry.high), log=entry.log)
    return FloatDistribution(entry.low, entry.high, log=entry.log)


def _param(entry: Range | list[Any], value: Any) -> Any:
    return list(map(repr, entry)).index(repr(value)) if isinstance(entry, list) else value


def _values(space: Space, params: Mapping[str, Any]) -> Values:
    return {
        key: entry[params[key]] if isinstance(entry, list) else _rounded(entry, params[key])
        for key, entry in space.items()
    }


def _rounded(entry: Range, value: float) -> float:
    """A value that is easy to read and to type: in steps of at most a hundredth of the range, or of itself if `log`."""
    if isinstance(entry.low, int):
        return round(value)
    size = min(entry.high - entry.low, value) if entry.log else entry.high - entry.low
    return min(entry.high, max(entry.low, round(float(value), 2 - math.floor(math.log10(size)))))


def size_of(space: Space) -> float:
    """The number of different trials that there are. It is infinite if there is a range of real numbers."""
    return math.prod(
        len(it) if isinstance(it, list) else it.high - it.low + 1 if isinstance(it.low, int) else math.inf
        for it in space.values()
    )


def smallest_grid(space: Space) -> int:
    """The number of points in a grid of every choice and of each range's ends."""
    return math.prod(len(entry) if isinstance(entry, list) else 2 for entry in space.values())


def grid_of(space: Space, most: int) -> list[Values]:
    """Every combination of the choices, and of as many evenly spaced points of each range as `most` trials allow."""
    points = {key: 2 for key, entry in space.items() if isinstance(entry, Range)}

    def axes(counts: Mapping[str, int]) -> list[list[Any]]:
        return [it if isinstance(it, list) else _evenly_spaced(it, counts[key]) for key, it in space.items()]

    growing = list(points)
    while growing:  # The ranges gain a point in turn.
        key = growing.pop(0)
        finer = points | {key: points[key] + 1}
        if finer[key] <= size_of({key: space[key]}) and math.prod(map(len, axes(finer))) <= most:
            points = finer
            growing.append(key)
    return [dict(zip(space, values, strict=True)) for values in product(*axes(points))]


def _evenly_spaced(entry: Range, count: int) -> list[float]:
    if count == size_of({"": entry}):
        return list(range(int(entry.low), int(entry.high) + 1))
    values = (np.geomspace if entry.log else np.linspace)(entry.low, entry.high, count).tolist()
    return list(dict.fromkeys(_rounded(entry, value) for value in values))


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
