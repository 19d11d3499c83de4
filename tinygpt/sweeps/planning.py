"""From a request to a plan. Everything is checked here, before anything is written or trained."""

import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, date, datetime
from pathlib import Path

from tinygpt.execution.cluster import check_cluster
from tinygpt.execution.pool import PoolSpec
from tinygpt.settings.resolve import value_of
from tinygpt.settings.run import LARGEST_SEED
from tinygpt.store.plans import sweep_id_of
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.store import Store
from tinygpt.sweeps.corpora import SweepCorpora
from tinygpt.sweeps.decision_rule import DecisionRule, check_rule, decision_rule
from tinygpt.sweeps.grid import Point, check_size, expand
from tinygpt.sweeps.nights import SEEDS_PER_NIGHT, seeds_for
from tinygpt.sweeps.request import SweepRequest
from tinygpt.sweeps.seeds import format_seeds, warn_of_equivalent_seeds
from tinygpt.sweeps.submission import Submission, check_run, configuration_of
from tinygpt.sweeps.substitutes import Substitutes
from tinygpt.sweeps.sweep_file import SweepSpec, merge_layers
from tinygpt.sweeps.until_decided import UntilDecided, check_until_decided, first_seeds
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.paths import scratch_folder
from tinygpt.system.urls import redacted_values

MOST_WORKERS = 1024

_log = logging.getLogger(__name__)


@contextmanager
def prepare(request: SweepRequest) -> Iterator[Submission]:
    """Raises one InputError with every mistake. Writes only to a scratch folder, which lasts as long as the block."""
    with scratch_folder() as scratch:
        yield _submission(request, scratch)


def _submission(request: SweepRequest, scratch: Path) -> Submission:
    # Each step notes its mistakes and carries on with what is left, so that one attempt reports them all.
    problems, paths = Problems(), request.paths()
    default_name = paths[-1].stem.encode(errors="replace").decode() if paths else "sweep"
    spec = merge_layers(request.layers(problems), default_name, problems)
    store, rule = None, decision_rule(spec.rule, problems)
    with problems.gather():
        workers = _workers(request.workers)
    with problems.gather():
        store = _checked_store(request)
    max_seeds = rule.max_seeds if rule else None
    try:
        check_size(spec, max(len(spec.seeds or [0]), max_seeds or 0))
    except InputError as error:  # Too large to expand, so nothing further can be checked.
        raise InputError(*problems.found, *error.problems) from None

    corpora = SweepCorpora(scratch, store)
    corpora.read(spec.corpora, problems)
    points = list(expand(spec, list(corpora.by_name), problems))
    memory = 0
    for point in points:
        with problems.gather():
            needed = check_run(point.settings, corpora.by_name[point.corpus], corpora, here=not request.dask)
            memory = max(memory, needed)
    if request.dask:
        with problems.gather():
            check_cluster(request.dask, [point.settings for point in points])
    planned = [{key: value_of(point.settings, key) for key in ("context", *spec.axes)} for point in points]
    check_rule(spec.rule, redacted_values(planned), problems)
    if max_seeds is not None:
        with problems.gather():
            check_until_decided(max_seeds, points, SEEDS_PER_NIGHT - 1 if request.night else LARGEST_SEED)
            if spec.seeds is None:
                points = [replace(point, seeds=first_seeds(max_seeds, point)) for point in points]
    if request.night:
        with problems.gather():
            points = [_on_night(point, request.night) for point in points]
    if not points and not problems.found:
        problems.add("[[exclude]] leaves no run. Remove an exclusion.")
    problems.check()

    assert store
    distinct, configurations = _configurations(spec, points, corpora)
    plan = _plan(request, spec.name, rule, configurations)
    substitutes = Substitutes(store, configurations, _substitutes(spec, distinct, corpora))
    plan = plan.model_copy(update={"sweep_id": substitutes.earlier_id(plan)})
    cuda = any(point.settings.device == "cuda" for point in points)
    pool_spec = PoolSpec(secrets.token_hex(8), workers, memory, cuda, spec.stall_seconds)
    excluded = {name: point.excluded_seeds for name, point in distinct.items()}
    strategy = UntilDecided(max_seeds, excluded) if max_seeds else None
    return Submission(request, store, plan, corpora, pool_spec, strategy, distinct, substitutes)


def _workers(given: int | str | None) -> int | None:
    if given is None or given == "":
        return None
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", str(given)) or not 1 <= int(given) <= MOST_WORKERS:
        raise InputError(f"workers is {given!r}, but should be 1 to {MOST_WORKERS}. Leave it out to use every core.")
    return int(given)


def _checked_store(request: SweepRequest) -> Store:
    store = Store(request.store)
    store.check()
    store.check_place()
    if store.url.startswith("s3://") and not store.url.isascii():
        _log.warning("Polars cannot glob an S3 prefix that is not ASCII; read this one with tinygpt.results")
    return store


def _on_night(point: Point, night: date) -> Point:
    excluded = seeds_for(night, [seed for seed in point.excluded_seeds if seed < SEEDS_PER_NIGHT])
    return replace(point, seeds=seeds_for(night, point.seeds), excluded_seeds=frozenset(excluded))


def _configurations(
    spec: SweepSpec, points: Sequence[Point], corpora: SweepCorpora
) -> tuple[dict[str, Point], list[Configuration]]:
    """The distinct points by config_id, and their configurations. Points that come to the same runs count once."""
    distinct: dict[str, Point] = {}
    configurations = []
    for point in points:
        corpus = corpora.by_name[point.corpus]
        assert corpus
        values = {"corpus": point.corpus} | {key: value_of(point.settings, key) for key in spec.axes}
        configuration = configuration_of(corpus, point.settings, values, point.seeds)
        if distinct.setdefault(configuration.config_id, point) is point:
            configurations.append(configuration)
    if repeats := len(points) - len(distinct):
        _log.warning("%d points of the grid repeat another's settings, and make no runs", repeats)
    # Only the axes that have more than one value count as varied.
    keys = sorted(["corpus", *spec.axes], key=lambda key: (key != "corpus", key != "recipe", key != "context"))
    keys = [key for key in keys if len({it.varied[key] for it in configurations}) > 1]
    return distinct, [it.model_copy(update={"varied": {key: it.varied[key] for key in keys}}) for it in configurations]


def _substitutes(spec: SweepSpec, points: Mapping[str, Point], corpora: SweepCorpora) -> dict[str, list[Configuration]]:
    """By config_id. Where the engine or the precision is an axis, each of its values means just itself."""
    found: dict[str, list[Configuration]] = {}
    for name, point in points.items() if spec.axes.keys().isdisjoint(["engine", "precision"]) else ():
        corpus = corpora.by_name[point.corpus]
        assert corpus
        others = (configuration_of(corpus, settings, {}, []) for settings in point.other_choices)
        found[name] = [it for it in others if it.config_id not in points]
    return found


def _plan(request: SweepRequest, name: str, rule: DecisionRule | None, configurations: list[Configuration]) -> Plan:
    for seeds in {tuple(it.seeds) for it in configurations if it.settings["training"]["streams"] == "single"}:
        warn_of_equivalent_seeds(seeds)
    every_seed = list(dict.fromkeys(seed for it in configurations for seed in it.seeds))
    recorded_rule = asdict(rule) if rule else None
    return Plan(
        sweep=name,
        sweep_id=sweep_id_of(name, request.night, recorded_rule, configurations),
        night=request.night,
        submitted_at=datetime.now(UTC),
        command=request.command(name, format_seeds(every_seed)),
        rule=recorded_rule,
        configurations=configurations,
    )
