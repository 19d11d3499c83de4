"""Adding seeds in rounds, to the groups that the comparison has not decided."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count, islice

from tinygpt.analysis.comparison import check_options
from tinygpt.settings.resolve import value_of
from tinygpt.settings.run import LARGEST_SEED
from tinygpt.store.records import Plan
from tinygpt.sweeps.grid import Point
from tinygpt.sweeps.request import Rule
from tinygpt.system.errors import InputError, Problems

FIRST_ROUND = 4
"""Seeds to start with where none are given, and the fewest that a round adds."""


def check_rule(rule: Rule, points: Sequence[Point], axes: Sequence[str]) -> None:
    problems = Problems()
    with problems.gather():
        planned = [{key: value_of(point.settings, key) for key in ("context", *axes)} for point in points]
        check_options(planned, rule.baseline if points else (), rule.metric, rule.margin)
    if rule.max_seeds < (least := max([2, *(len(point.seeds) for point in points)])):
        problems.add(f"--max-seeds is {rule.max_seeds}, but the first round has {least} seeds. Raise it.")
    if points and len({point.corpus for point in points}) == len(points):
        problems.add("--until-decided needs two groups on a corpus to compare. Vary something, such as --context.")
    if any(max(point.seeds) + rule.max_seeds > LARGEST_SEED for point in points):
        raise InputError(*problems.found, "--until-decided counts on from the largest seed. Start from smaller ones.")
    problems.check()


def first_seeds(rule: Rule, point: Point, *, given: bool) -> list[int]:
    return point.seeds if given else _grown([], min(FIRST_ROUND, rule.max_seeds), point.excluded_seeds)


def _grown(seeds: list[int], size: int, excluded: Collection[int]) -> list[int]:
    """Every group counts on from its largest seed, so that groups share seeds and can be paired."""
    further = (seed for seed in count(max(seeds, default=-1) + 1) if seed not in excluded)
    return [*seeds, *islice(further, size - len(seeds))]


def next_round(
    plan: Plan, rule: Rule, undecided: Collection[str], excluded: Mapping[str, Collection[int]]
) -> Plan | None:
    """The plan with a quarter more seeds for each undecided group; None when there is nothing to add."""
    seeds = {}
    for group in plan.configurations:
        have = len(group.seeds)
        if group.config_id in undecided and have < rule.max_seeds:
            size = min(rule.max_seeds, have + max(FIRST_ROUND, have // 4))
            seeds[group.config_id] = _grown(group.seeds, size, excluded[group.config_id])
    return plan.with_seeds(seeds) if seeds else None
