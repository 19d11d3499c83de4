"""How much less compute one model needs than another for the same loss, from runs of one size at several lengths.

No law is fitted, and nothing is said beyond the losses that both have reached. A curve of log loss over log FLOPs is
drawn through each group's means, and the saving is the distance between two curves at one loss. Its interval is
Student's, with the jackknife's standard error over seeds. That leaves out one seed at a time, from every length of both
groups, so it allows for all that the runs of a seed have in common.
"""

from statistics import fmean

import numpy as np

from tinygpt.analysis.scaling.fit import Estimate
from tinygpt.analysis.scaling.law import Floats
from tinygpt.analysis.scaling.points import SAME_BUDGET, Points
from tinygpt.system.errors import InputError

FEWEST_LENGTHS = 3
_PLACES = 200


def check_curve(points: Points) -> None:
    """Raise InputError unless these runs of one size make a falling curve."""
    lengths = 1 + np.sum(points.flops[1:] > SAME_BUDGET * points.flops[:-1])
    if lengths < max(FEWEST_LENGTHS, len(points.flops)):
        raise InputError(
            f"{points.name} has one size, so it takes {FEWEST_LENGTHS} or more lengths, each over 10% longer than the "
            "last. Give training.steps or training.flops such values. If --by names the sizes of one law, leave it out."
        )
    if np.any(np.diff(points.losses) >= 0):
        raise InputError(
            f"The loss of {points.name} does not fall with every longer run. Add seeds, or leave a length out with "
            "--where."
        )


def curve(points: Points, without: int | None = None) -> tuple[Floats, Floats]:
    """Rising log FLOPs, and the log losses there, of all seeds but one. A monotone cubic joins the points."""
    from scipy.interpolate import PchipInterpolator  # Importing it takes longer than most fits.

    means = [fmean(np.log([loss for seed, loss in its.items() if seed != without])) for its in points.by_seed]
    flops = np.log(np.geomspace(points.flops[0], points.flops[-1], _PLACES))
    return flops, PchipInterpolator(np.log(points.flops), means)(flops)


def flops_for(points: Points, losses: Floats, without: int | None = None) -> Floats:
    """The log FLOPs that reach these losses. Leaving a seed out moves the curve's ends, so it goes on straight."""
    flops, reached = curve(points, without)
    slopes = np.diff(np.log(points.flops)) / np.diff(np.log(points.losses))
    wanted, reached = np.log(losses), np.minimum.accumulate(reached)
    beyond = slopes[0] * np.maximum(0, wanted - reached[0]) + slopes[-1] * np.minimum(0, wanted - reached[-1])
    return np.asarray(np.interp(-wanted, -reached, flops) + beyond)


def common_losses(baseline: Points, other: Points) -> Floats:
    """The highest, middle and lowest of the losses that lie on both curves. Raises InputError if there are none."""
    high, low = min(baseline.losses[0], other.losses[0]), max(baseline.losses[-1], other.losses[-1])
    if high <= low:
        ahead, behind = sorted((baseline, other), key=lambda it: it.losses[0])
        raise InputError(
            f"The shortest runs of {ahead.name} end below the longest of {behind.name}, so they have no loss in "
            "common. Add shorter or longer runs."
        )
    return np.geomspace(high, low, 3)


def savings(baseline: Points, other: Points, losses: Floats) -> list[Estimate]:
    """The baseline's compute over the other's at each loss, and last the ratio of the last saving to the first."""
    from scipy.special import stdtrit

    def logs(without: int | None) -> Floats:
        saved = flops_for(baseline, losses, without) - flops_for(other, losses, without)
        return np.append(saved, saved[-1] - saved[0])

    every, whole = [*baseline.by_seed, *other.by_seed], logs(None)
    reach = np.full(len(whole), np.inf)
    if (fewest := min(map(len, every))) > 1:
        others = np.array([logs(seed) for seed in sorted({seed for its in every for seed in its})])
        reach = stdtrit(fewest - 1, 0.975) * np.sqrt((len(others) - 1) * others.var(0))
    with np.errstate(over="ignore"):
        return [Estimate(*row) for row in np.exp([whole, whole - reach, whole + reach]).T.tolist()]
