"""How often `tinygpt try` keeps an idea that does nothing, what it finds and spends, and how long it takes.

python -m benchmarks.ideas simulated    seeded series of 100 ideas, beside simpler rules
python -m benchmarks.ideas real         series of 50 changes of seed, drawn from 200 real runs (5 CPU minutes)
python -m benchmarks.ideas timed        five ideas, each from start to exit, with no server running

With no word it does all three. docs/statistics.md has the first two, and docs/ideas.md the last.
"""

import argparse
import json
import os
import subprocess
import time
from collections import defaultdict
from functools import partial
from statistics import fmean, stdev

import numpy as np
from scipy import stats

import tinygpt
from benchmarks.bench import seconds, workplace
from tests.rigs.processes import COMMAND
from tinygpt.analysis.verdicts.comparison import DEFAULT_MARGIN
from tinygpt.analysis.verdicts.intervals import FEWEST_SEEDS
from tinygpt.analysis.verdicts.series import confirm, level_of, screen, screening_seeds, seeds_of_test

SERIES = 200
# A run's noise has a part from its seed's batches, which a pair shares, and a part of its own. As with speedrun-2,
# runs then spread by 0.010, and the differences of paired runs by 0.009.
BATCH_NOISE, RUN_NOISE = 0.0077, 0.0064


class World:
    """Made-up runs. Version 0 is the baseline, and each later one is an edit of another."""

    def __init__(self, random, share=0.0, skewed=False, builds_on_luck=False):
        self.random, self.share, self.skewed, self.builds_on_luck = random, share, skewed, builds_on_luck
        self.means, self.parents, self.runs, self.noise = [2.0], [None], {}, {}
        self.batches = defaultdict(lambda: BATCH_NOISE * random.normal())
        self.favourite = 0

    def propose(self, champion):
        gain = self.random.uniform(0.01, 0.03) if self.random.random() < self.share else 0.0
        self.means.append(self.means[champion] - gain)
        self.parents.append(self.favourite if self.builds_on_luck else None)
        return len(self.means) - 1

    def _noise(self, version, seed):
        if (version, seed) not in self.noise:
            new = RUN_NOISE * (self.random.exponential() - 1 if self.skewed else self.random.normal())
            if (parent := self.parents[version]) is not None:  # A small edit keeps most of a seed's luck.
                new = 0.95 * self._noise(parent, seed) + (1 - 0.95**2) ** 0.5 * new
            self.noise[version, seed] = new
        return self.noise[version, seed]

    def loss(self, version, seed):
        if (version, seed) not in self.runs:
            self.runs[version, seed] = self.means[version] + self.batches[seed] + self._noise(version, seed)
        return self.runs[version, seed]

    def choose_favourite(self, idea, champion):
        """A user who builds on luck goes on from whichever version has looked best against the champion."""

        def lead(version):
            seeds = [seed for each, seed in self.runs if each == version and (champion, seed) in self.runs]
            return (
                sum(self.runs[champion, seed] - self.runs[version, seed] for seed in seeds) / max(1, len(seeds)) ** 0.5
            )

        if self.builds_on_luck and (idea == champion or lead(idea) > lead(self.favourite)):
            self.favourite = idea


class Reseeded(World):
    """Each idea only changes the seed, so its runs are like the baseline's. They are drawn from real ones."""

    def __init__(self, random, losses):
        super().__init__(random)
        self.losses = losses

    def loss(self, version, seed):
        return self.runs.setdefault((version, seed), self.losses[self.random.integers(len(self.losses))])


class Try:
    """The rounds of `tinygpt try`, played with the functions that the command itself calls."""

    def __init__(self, world):
        self.world, self.tests, self.champions = world, 0, 0
        self.crown(0)

    def crown(self, idea):
        for seed in screening_seeds(self.champions)[:FEWEST_SEEDS]:
            self.world.loss(idea, seed)
        self.champions += 1

    def passes(self, rule, idea, champion, seeds):
        pairs = []
        while (ruling := rule(pairs, margin=DEFAULT_MARGIN)).outcome == "open":
            pairs = [(self.world.loss(idea, seed), self.world.loss(champion, seed)) for seed in seeds[: ruling.seeds]]
        return ruling.outcome == "passed"

    def test_seeds(self):
        return seeds_of_test(self.tests)

    def keeps(self, idea, champion):
        if not self.passes(screen, idea, champion, screening_seeds(self.champions - 1)):
            return False
        test, seeds = partial(confirm, level=level_of(self.tests, self.champions - 1)), self.test_seeds()
        self.tests += 1
        if is_kept := self.passes(test, idea, champion, seeds):
            self.crown(idea)
        return is_kept


class TryOnSharedSeeds(Try):
    def test_seeds(self):
        return screening_seeds(self.champions - 1)


class AnyLowerRun:
    def __init__(self, world):
        self.world = world

    def keeps(self, idea, champion):
        return self.world.loss(idea, 0) < self.world.loss(champion, 0)


class TTest(AnyLowerRun):
    """Paired and one-sided, at 5%."""

    CRITICAL = stats.t.ppf(0.95, 2)

    def keeps(self, idea, champion):
        gains = [self.world.loss(champion, seed) - self.world.loss(idea, seed) for seed in range(3)]
        return fmean(gains) > self.CRITICAL * stdev(gains) / 3**0.5


RULES = {"`tinygpt try`": Try, "Keep any lower run": AnyLowerRun, "Three seeds and a t test": TTest}


def series(world, kind, ideas):
    """The false keeps, the true keeps, the real gains and the runs of one series."""
    rule, champion, false, true, real = kind(world), 0, 0, 0, 0
    for _ in range(ideas):
        idea = world.propose(champion)
        is_real = world.means[idea] < world.means[champion]
        real += is_real
        if rule.keeps(idea, champion):
            false, true, champion = false + (not is_real), true + is_real, idea
        world.choose_favourite(idea, champion)
    return false, true, real, len(world.runs)


def print_series(name, make_world, rules, ideas=100):
    for label, kind in rules.items():
        found = [series(make_world(np.random.default_rng(seed)), kind, ideas) for seed in range(SERIES)]
        false, true, real, runs = np.array(found).T
        share = np.mean(false / np.maximum(1, false + true))
        gains = f"{true.mean():.1f} of {real.mean():.1f}" if real.any() else ""
        print(
            f"| {name} | {label} | {false.mean():.2f} | {share:.1%} | {gains} | {runs.mean() / ideas:.1f} |", flush=True
        )
        name = ""


def print_header(title):
    print(f"\n## {title}\n\n| Real gains | Rule | False keeps | Their share | Gains found | Runs per idea |")
    print("|---|---|--:|--:|--:|--:|")


def simulated():
    print_header(f"Means over {SERIES} series of 100 ideas")
    for name, share in {"None": 0, "A few (5%)": 0.05, "Many (30%)": 0.3}.items():
        print_series(name, partial(World, share=share), RULES)
    print_series("None, skewed noise", partial(World, skewed=True), {"`tinygpt try`": Try})
    rules = {"`tinygpt try`": Try, "The same, tested on the shared seeds": TryOnSharedSeeds}
    print_series("None, building on luck", partial(World, builds_on_luck=True), rules)


def real():
    with workplace() as folder:
        recipe = ("--recipe", "speedrun-2", "--corpus", folder / "corpus.txt")
        seconds(COMMAND, "sweep", *recipe, "--seeds", "0-199", "--store", folder / "store")
        losses = tinygpt.results(folder / "store").runs().collect().sort("seed")["validation_loss"].to_list()
    print(f"\n{len(losses)} runs: mean {fmean(losses):.4f}, spread {stdev(losses):.4f}, skew {stats.skew(losses):.2f}")
    print_header(f"Means over {SERIES} series of 50 changes of seed")
    print_series("None", partial(Reseeded, losses=losses), RULES, ideas=50)


# The series of docs/ideas.md. Each edit is made to the champion.
EDITS = {
    "baseline": ("", ""),
    "hash three tokens": ("F.pad(tokens, (1, -1))", "F.pad(tokens, (1, -1)) ^ 7919 * F.pad(tokens, (2, -2))"),
    "no convolution": ("self.convolution2(self.norm2(x))", "self.norm2(x)"),
    "dropout": ("nn.Linear(hidden, width)", "nn.Linear(hidden, width)\n        self.dropout = nn.Dropout(0.1)"),
    "wider feed-forward": ("1.5 * width", "4 * width"),
    "gate on the previous token": ("self.gate(x)", "self.gate(F.pad(x, (0, 0, 1, -1)))"),
}


def timed():
    with workplace() as folder:
        os.chdir(folder)
        seconds(COMMAND, "new", "study")
        # This compiles the kernels and makes Prefect's database, as any earlier use would have.
        seconds(COMMAND, "sweep", "study/sweep.toml", "--steps", "5", "--seeds", "0", "--name", "warm")
        model = folder / "study/model.py"
        champion = model.read_text()
        print("\n| Idea | Decision | Runs | Seconds to the decision | To the exit |\n|---|---|--:|--:|--:|")
        for note, (old, new) in EDITS.items():
            assert old in champion
            model.write_text(champion.replace(old, new, 1))
            started, command = time.perf_counter(), [COMMAND, "try", "study", "--json", "--note", note]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                found, decided = json.loads(process.stdout.readline()), time.perf_counter() - started
            assert process.returncode == 0
            figures = f"{found['trained']} | {decided:.1f} | {time.perf_counter() - started:.1f}"
            print(f"| {note} | `{found['decision']}` | {figures} |", flush=True)
            if found["best"] == found["idea"]:
                champion = model.read_text()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simulated, real, timed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    for name in [chosen] if (chosen := parser.parse_args().part) else parts:
        parts[name]()
