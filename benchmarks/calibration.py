"""How often the verdicts are wrong, and how often they find a real difference.

    python benchmarks/calibration.py                  seeded simulations
    python benchmarks/calibration.py --split SWEEP    one group of real runs, split in two at random
    python benchmarks/calibration.py --paired SWEEP   real arms against the first, less their mean differences

The tables are Markdown, and docs/statistics.md sums them up.
"""

import argparse
import math
from functools import partial
from statistics import median

import numpy as np
from scipy import stats

from tinygpt.analysis.grouping.selection import select
from tinygpt.analysis.verdicts.comparison import compare
from tinygpt.analysis.verdicts.intervals import ERROR_RATE, FEWEST_SEEDS, Difference
from tinygpt.analysis.verdicts.standings import RIVALS
from tinygpt.store.store import Store

LOOKS = (5, 16, 50)
MOST_SEEDS = 100
CALLS = ("better", "worse")


# Every kind of noise has mean 0 and standard deviation 1.
def normal(random):
    return random.normal(size=MOST_SEEDS)


def skewed(random):
    return random.exponential(size=MOST_SEEDS) - 1


def very_skewed(random):
    return (random.lognormal(size=MOST_SEEDS) - math.exp(0.5)) / math.sqrt(math.e**2 - math.e)


def tripled(noise):
    return lambda random: 3 * noise(random)


def constant(random):
    return np.zeros(MOST_SEEDS)


def mirrored(noise):
    return lambda random: -noise(random)


def shared(noise, size):
    """Two sides with normal noise in common, of which the second also has this much of its own."""

    def draw(random):
        common = normal(random)
        return [common, common + size * noise(random)]

    return draw


def correlated(noise, correlation):
    def draw(random):
        common = math.sqrt(correlation) * noise(random)
        return [common + math.sqrt(1 - correlation) * noise(random) for _ in range(2)]

    return draw


def in_steps(*differences):
    """A count of right answers, which the second side's differs from by one of these."""

    def draw(random):
        counts = random.binomial(100, 0.9, MOST_SEEDS)
        return [counts / 100, (counts + random.choice(differences, MOST_SEEDS)) / 100]

    return draw


def seldom(chance):
    """Nearly constant, but for a jump on this share of the seeds."""
    return lambda random: (random.random(MOST_SEEDS) < chance) - chance + 1e-3 * normal(random)


def judge(group, baseline, seeds, *, paired=False, family=1, margin=0.0, head_start=0):
    mine, theirs = dict(enumerate(group[:seeds])), dict(enumerate(baseline[: max(seeds, head_start)]))
    return Difference.between(mine, theirs, pairable=paired, error_rate=ERROR_RATE / family).verdict(margin)


def until_decided(group, baseline, **options):
    """The first verdict and its number of seeds. No schedule of rounds looks more often than this."""
    for seeds in range(FEWEST_SEEDS, MOST_SEEDS + 1):
        if (verdict := judge(group, baseline, seeds, **options)) != "undecided":
            return verdict, seeds
    return "undecided", math.inf


def false_calls(draw, trials, **options):
    """The share of trials with any wrong call: at each of LOOKS, and when stopping at the first verdict."""
    wrong = np.zeros(len(LOOKS) + 1)
    for _ in range(trials):
        baseline, *groups = (values.tolist() for values in draw())
        options["family"] = len(groups)
        fixed = [any(judge(group, baseline, seeds, **options) in CALLS for group in groups) for seeds in LOOKS]
        wrong += [*fixed, any(until_decided(group, baseline, **options)[0] in CALLS for group in groups)]
    return wrong / trials


def repeated_t_test(trials):
    """For contrast: the ordinary t test, used in the same ways."""
    group, baseline = np.random.default_rng(0).normal(size=(2, trials, MOST_SEEDS))
    calls = {
        seeds: stats.ttest_ind(group[:, :seeds], baseline[:, :seeds], axis=1).pvalue < ERROR_RATE
        for seeds in range(FEWEST_SEEDS, MOST_SEEDS + 1)
    }
    return [*(calls[seeds].mean() for seeds in LOOKS), np.any(list(calls.values()), axis=0).mean()]


def show(name, shares, *others):
    print("|", " | ".join([name, *(f"{share:.1%}" for share in shares), *others]), "|", flush=True)


def heading(first, *others):
    columns = [first, *(f"{seeds} seeds" for seeds in LOOKS), "Until decided", *others]
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def simulate_errors(trials):
    heading("No true difference")
    for name, noises, options in [
        ("Normal, paired", [normal, normal], {"paired": True}),
        ("Normal, unpaired", [normal, normal], {}),
        ("Normal, one spread 3× the other", [normal, tripled(normal)], {}),
        ("Normal, baseline has 100 seeds throughout", [normal, normal], {"head_start": MOST_SEEDS}),
        ("Normal, any of 4 groups", [normal] * 5, {}),
        ("Exponential (skew 2), paired", [skewed, skewed], {"paired": True}),
        ("Exponential, unpaired", [skewed, skewed], {}),
        ("Exponential, any of 4 groups", [skewed] * 5, {}),
        ("Log-normal (skew 6), unpaired", [very_skewed, very_skewed], {}),
        ("Exponential against normal", [normal, skewed], {}),
        ("Exponential, one spread 3× the other", [skewed, tripled(skewed)], {}),
        ("Exponential, one spread 3× the other, paired", [skewed, tripled(skewed)], {"paired": True}),
        ("The same, unpaired, with the long tail low", [mirrored(skewed), mirrored(tripled(skewed))], {}),
        ("Exponential against no spread at all", [constant, skewed], {}),
        ("Exponential, baseline has 100 seeds throughout", [skewed, skewed], {"head_start": MOST_SEEDS}),
    ]:
        random = np.random.default_rng(0)
        show(name, false_calls(lambda: [noise(random) for noise in noises], trials, **options))  # noqa: B023
    for name, draw in [
        ("Normal, paired with correlation 0.7", correlated(normal, 0.7)),
        ("Exponential, paired with correlation 0.7", correlated(skewed, 0.7)),
        ("Paired, normal differences of a millionth of the spread", shared(normal, 1e-6)),
        ("Paired, exponential differences of a millionth of the spread", shared(skewed, 1e-6)),
        ("Paired accuracies that differ by one answer, either way", in_steps(-1, 1)),
        ("Paired accuracies that differ by one answer or none", in_steps(-1, 0, 1)),
    ]:
        show(name, false_calls(partial(draw, np.random.default_rng(0)), trials, paired=True))
    show("*An ordinary t test, normal*", repeated_t_test(trials))
    random = np.random.default_rng(0)
    beyond = false_calls(lambda: [very_skewed(random), 3 * very_skewed(random)], trials)
    print(f"\nBeyond the method: log-normal (skew 6), one spread 3× the other, until decided: {beyond[-1]:.1%}")
    beyond = false_calls(partial(shared(seldom(0.1), 1), np.random.default_rng(0)), trials, paired=True)
    print(f"And a nearly constant paired gain, which a jump on one seed in ten cancels: {beyond[-1]:.1%}")


def simulate_leaders(trials):
    """How often any of some equal groups is ever out, looking after each round of `--until-decided`."""
    print("\n| Equal groups | Any is ever out |\n|---|--:|")
    rounds = [4]
    while rounds[-1] < MOST_SEEDS:
        rounds.append(min(MOST_SEEDS, rounds[-1] + max(4, rounds[-1] // 4)))

    def any_is_out(groups, seeds):
        ranked = sorted(groups, key=lambda group: sum(group[:seeds]))
        pairs = ((group, rival) for place, group in enumerate(ranked) for rival in ranked[: min(place, RIVALS)])
        by_rivals = (judge(*pair, seeds, family=math.comb(len(groups), 2)) == "worse" for pair in pairs)
        by_baseline = (judge(group, groups[0], seeds, family=len(groups) - 1) in CALLS for group in groups[1:])
        return any(by_rivals) or any(by_baseline)

    for size in (3, 12):
        random = np.random.default_rng(0)
        draws = ([normal(random).tolist() for _ in range(size)] for _ in range(trials))
        show(str(size), [np.mean([any(any_is_out(groups, seeds) for seeds in rounds) for groups in draws])])


def simulate_power(trials):
    heading("True difference", "Median seeds")
    for name, effect, correlation, margin, wanted in [
        ("0.5 std", 0.5, 0, 0, "worse"),
        ("1 std", 1, 0, 0, "worse"),
        ("2 std", 2, 0, 0, "worse"),
        ("4 std", 4, 0, 0, "worse"),
        ("0.5 std, paired with correlation 0.7", 0.5, 0.7, 0, "worse"),
        ("1 std, paired with correlation 0.7", 1, 0.7, 0, "worse"),
        ("1 std, paired with no correlation", 1, 1e-9, 0, "worse"),
        ("0.5 std, paired with correlation 0.9", 0.5, 0.9, 0, "worse"),
        ("None, margin 1 std: `equivalent`", 0, 0, 1, "equivalent"),
    ]:
        random, found, stops = np.random.default_rng(0), np.zeros(len(LOOKS) + 1), []
        options = {"paired": correlation > 0, "margin": margin}
        for _ in range(trials):
            baseline = normal(random)
            group = effect + correlation * baseline + math.sqrt(1 - correlation**2) * normal(random)
            values = group.tolist(), baseline.tolist()
            verdict, seeds = until_decided(*values, **options)
            found += [*(judge(*values, look, **options) == wanted for look in LOOKS), verdict == wanted]
            stops.append(seeds)
        show(name, found / trials, f"{median(stops):.0f}")


def simulate_jumps(trials):
    """Accuracies on a task that a seed either solves or does not, looking after every seed up to 32."""
    print(
        "\n| Seeds that solve it | An interval ever misses | Without the allowance | Median seeds |\n|---|--:|--:|--:|"
    )
    for shares in [(0.5, 0.5), (0.9, 0.9), (1, 0.95), (1, 0.8), (0.1, 0), (0.8, 0.2), (1, 0.5), (1, 0)]:
        random, truth, misses, stops = np.random.default_rng(0), 0.898 * (shares[0] - shares[1]), np.zeros(2), []
        for _ in range(trials):
            sides = [np.where(random.random(32) < it, 0.998, 0.1) + random.uniform(-0.002, 0.002, 32) for it in shares]
            looks = [[dict(enumerate(side[:seeds].tolist())) for side in sides] for seeds in range(FEWEST_SEEDS, 33)]
            intervals = [
                [Difference.between(*it, pairable=True, error_rate=ERROR_RATE, may_jump=jumps).interval for it in looks]
                for jumps in (True, False)
            ]
            misses += [any(not low <= truth <= high for low, high in its) for its in intervals]
            stops.append(next((seeds for seeds, it in enumerate(intervals[0], FEWEST_SEEDS) if it[0] > 0), math.inf))
        show("{:.0%} against {:.0%}".format(*shares), misses / trials, f"{median(stops):.0f}".replace("inf", "over 32"))


def split_real_runs(sweep, store, trials):
    comparison = compare(select(Store.existing(store), [sweep]))
    values = np.array(list(comparison.groups[0].by_seed(comparison.metric).values()))
    if len(values) < 2 * MOST_SEEDS:
        raise SystemExit(f"the first group of {sweep} has {len(values)} seeds, and this takes {2 * MOST_SEEDS}")
    print(f"{len(values)} seeds: mean {values.mean():.4f}, std {values.std(ddof=1):.4f}, skew {stats.skew(values):.2f}")
    heading("No true difference")
    random = np.random.default_rng(0)

    def halves():
        return np.array_split(random.permutation(values), 2)

    show("Real runs, split at random", false_calls(halves, trials))
    show("Real runs, baseline has 100 seeds throughout", false_calls(halves, trials, head_start=MOST_SEEDS))


def pair_real_runs(sweep, store, trials):
    """Seeds are drawn with replacement, so the true difference is exactly that of the sweep's means."""
    base, *others = compare(select(Store.existing(store), [sweep])).groups
    random, arms = np.random.default_rng(0), {}
    for group in others:
        mine, theirs = np.array([(group.scores[seed], loss) for seed, loss in base.scores.items()]).T
        arms[group.label] = np.array([theirs, mine - (gaps := mine - theirs).mean()])
        print(
            f"{group.label}: {len(gaps)} seeds, std {theirs.std(ddof=1):.2g}, correlation "
            f"{np.corrcoef(mine, theirs)[0, 1]:.2f}; differences: std {gaps.std(ddof=1):.2g}, skew "
            f"{stats.skew(gaps):.1f}, excess kurtosis {stats.kurtosis(gaps):.1f}"
        )

    def drawn(sides):
        return sides[:, random.integers(sides.shape[1], size=MOST_SEEDS)]

    heading("No true difference")
    for label, sides in arms.items():
        show(f"Real runs, paired, {label}", false_calls(partial(drawn, sides), trials, paired=True))
    print("\n| Median seeds to find half a std | Unpaired | Paired |\n|---|--:|--:|")
    for label, sides in arms.items():
        draws = [drawn(sides + np.array([[0], [sides[0].std() / 2]])).tolist() for _ in range(trials // 10)]
        stops = (median(until_decided(mine, theirs, paired=it)[1] for theirs, mine in draws) for it in (False, True))
        show(label, [], *(f"{it:.0f}" for it in stops))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--split", metavar="SWEEP")
    parser.add_argument("--paired", metavar="SWEEP")
    parser.add_argument("--store")
    arguments = parser.parse_args()
    if arguments.split:
        split_real_runs(arguments.split, arguments.store, arguments.trials)
    elif arguments.paired:
        pair_real_runs(arguments.paired, arguments.store, arguments.trials)
    else:
        simulate_errors(arguments.trials)
        simulate_power(arguments.trials)
        simulate_jumps(arguments.trials // 2)
        simulate_leaders(arguments.trials // 2)
