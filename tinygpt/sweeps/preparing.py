"""From a request to a plan. Everything is checked here, before anything is written or trained."""

import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from tinygpt.analysis.grouping.metrics import BUILT_IN, metric_name
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.analysis.verdicts.comparison import DecisionRule
from tinygpt.execution.cluster import AbsentCluster, Machines, PlanningMachine, cluster_at
from tinygpt.execution.placement import MemoryNeed
from tinygpt.execution.pool import PoolSpec
from tinygpt.execution.slurm.nodes import SlurmNodes
from tinygpt.execution.slurm.options import SlurmOptions
from tinygpt.outcomes import ACCURACIES
from tinygpt.settings.identity import TUNING_SEEDS, is_tuning_seed
from tinygpt.settings.layers import Layer
from tinygpt.settings.run import LARGEST_SEED
from tinygpt.store.plans import sweep_id_of
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.sweeps.planning.configurations import Configurer
from tinygpt.sweeps.planning.corpora import SweepCorpora
from tinygpt.sweeps.planning.grid import check_size, expand
from tinygpt.sweeps.planning.points import Point, distinct_points, label_of
from tinygpt.sweeps.spec.decision_rule import check_rule, decision_rule
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.spec.seeds import SEEDS_PER_NIGHT, format_seeds, seeds_for, warn_of_equivalent_seeds
from tinygpt.sweeps.spec.starting_weights import Start, find_starts
from tinygpt.sweeps.spec.sweep_file import SweepSpec, merge_layers
from tinygpt.sweeps.strategies.interface import Strategy
from tinygpt.sweeps.strategies.until_decided import UntilDecided, check_until_decided, first_seeds
from tinygpt.sweeps.submission import Submission
from tinygpt.system.child_process import is_slurm_job
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.limits import MIB
from tinygpt.system.paths import scratch_folder
from tinygpt.system.urls import redacted_values

MOST_WORKERS = 1024
_SERVER_AND_REPORT_BYTES = 600 * MIB
"""Slurm kills a job that passes its memory, so the trainers in one leave this much for Prefect and the charts."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A request that has passed its checks, and is not planned yet."""

    request: SweepRequest
    layers: Sequence[Layer]
    spec: SweepSpec
    rule: DecisionRule | None
    store: Store
    points: Sequence[Point]
    configurer: Configurer
    workers: int | None
    memory: MemoryNeed


@contextmanager
def prepare(
    request: SweepRequest, plan: Callable[[Draft], Submission] | None = None, own_rule_keys: Collection[str] = ()
) -> Iterator[Submission]:
    """Raises one InputError with every mistake. Writes only to a scratch folder, which lasts as long as the block.

    `plan` makes the submission, and itself reads the keys of the sweep file's rule that are in `own_rule_keys`.
    """
    with scratch_folder() as scratch, ExitStack() as connections:
        yield (plan or submission_of)(_draft(request, scratch, connections, own_rule_keys))


def _draft(request: SweepRequest, scratch: Path, connections: ExitStack, own_rule_keys: Collection[str]) -> Draft:
    # Each step notes its mistakes and carries on with what is left, so that one attempt reports them all.
    problems, paths = Problems(), request.paths()
    default_name = paths[-1].stem.encode(errors="replace").decode() if paths else "sweep"
    written = request.layers(problems)
    for empty in {layer.origin for layer in written if not layer.values} & set(map(str, paths)):
        _log.warning("%s has no settings, so it only names the sweep", empty)
    spec = merge_layers(written, default_name, problems)
    given = {key: value for key, value in spec.rule.items() if key not in own_rule_keys}
    store, rule, starts = None, decision_rule(given, problems), list[Start]()
    max_seeds = rule.max_seeds if rule else None
    with problems.gather():
        workers = _count("workers", request.workers, "use every core")
    with problems.gather():
        store = _checked_store(request)
    try:
        if spec.start_from.source == spec.name:
            raise InputError(f"this sweep is also called {spec.name}, so it would continue itself. Give it a --name.")
        if store:
            layers = [layer for axes in spec.arms.values() for layer in axes.layers]
            starts = find_starts(spec.start_from, layers, spec.seeds, store, scratch)
        seeds = max(len(spec.seeds or [0]), max_seeds or 0, *(len(start.by_seed) for start in starts))
        check_size(spec, seeds, max(1, len(starts)))
    except InputError as error:  # The grid cannot be expanded, so nothing further can be checked.
        raise InputError(*problems.found, *error.problems) from None

    machines = _machines(request, spec, connections)
    configurer = Configurer(_corpora(spec, starts, store, scratch, problems), machines)
    points = expand(spec, configurer, starts, problems)
    memory = MemoryNeed()
    for point in points:
        for settings in point.examples or [point.settings]:
            with problems.gather():
                memory = memory.covering(configurer.check(point, settings))
    with problems.gather():
        machines.check_runs([point.settings for point in points])
    every_point, points = points, distinct_points(points, warn=not problems.found)
    if points and all(it.settings.data.kind == "task" for it in points) and not (rule and rule.metric):
        rule = replace(rule or DecisionRule(), metric="accuracy")
    metric, logged = metric_name(rule.metric) if rule else None, set[str]()
    if metric and metric not in BUILT_IN:
        # A model that has just been refused cannot say what it returns.
        is_unknown = problems.found and (metric in ACCURACIES or any(it.settings.model.is_own for it in points))
        with problems.gather():
            logged = {metric} if is_unknown else _logged_metrics(metric, points, configurer)
    check_rule(given, [_facts(point) for point in (*points, *every_point)], logged, problems)
    with problems.gather():
        points = _with_seeds(points, spec, max_seeds, request.night)
    if not points and not problems.found:
        problems.add("[[exclude]] leaves no run. Remove an exclusion.")
    problems.check()

    assert store
    configurer.corpora.warn()
    return Draft(request, written, spec, rule, store, points, configurer, workers, memory)


def submission_of(draft: Draft, strategy: Strategy | None = None) -> Submission:
    """Plan the first round. Any tuning comes before the strategy, which by default is that of the sweep's rule."""
    request, spec, rule, points, configurer = draft.request, draft.spec, draft.rule, draft.points, draft.configurer
    if rule and rule.max_seeds:
        strategy = UntilDecided(rule.max_seeds, points)
    plan = _plan(request, spec.name, rule, points, configurer)
    if spec.tune and any(point.space for point in points):
        from tinygpt.sweeps.strategies.tuning import begin_tuning  # Optuna takes a moment to import.

        # An arm that fixes a tuned setting has had its warning.
        untuned = (it.varied.get("arm") for it in points if not it.space)
        for arm in dict.fromkeys(arm for arm in untuned if arm in spec.arms and arm and not spec.arms[arm].fixed):
            _log.warning("arm %s is not tuned, which flatters those that are. Move a space up into [tune].", arm)
        strategy, plan = begin_tuning(plan, points, spec.tune, configurer, draft.store, strategy)
    cuda = any(point.settings.device == "cuda" for point in points)
    kept = _SERVER_AND_REPORT_BYTES if is_slurm_job() and not configurer.machines.is_remote else 0
    pool_spec = PoolSpec(secrets.token_hex(8), draft.workers, draft.memory, cuda, spec.stall_seconds, kept)
    return Submission(request, draft.store, plan, configurer, pool_spec, strategy, points)


def _logged_metrics(metric: str, points: Sequence[Point], configurer: Configurer) -> set[str]:
    """The names of the metrics that the models return. A group that lacks the sweep's own cannot be tuned or judged."""
    names = [configurer.logged_metrics(point) for point in points]
    lacking = [point for point, its in zip(points, names, strict=True) if metric not in its]
    if 0 < len(lacking) < len(points):
        if tuned := [label_of(it.corpus, it.varied) for it in lacking if it.space]:
            raise InputError(f"the model of {listed(tuned)} returns no {metric} to be tuned by. Choose another metric.")
        labels = listed(label_of(it.corpus, it.varied) for it in lacking)
        _log.warning("the model of %s returns no %s, and so will have no verdict", labels, metric)
    return set().union(*names)


def _corpora(
    spec: SweepSpec, starts: Sequence[Start], store: Store | None, scratch: Path, problems: Problems
) -> SweepCorpora:
    """The corpora that the sweep names, or else those that its parents were trained on."""
    corpora = SweepCorpora(scratch, store)
    if spec.corpora is None and (inherited := dict(start.corpus for start in starts if start.corpus)):
        for name, sha256 in inherited.items():
            corpora.add_stored(name, sha256)
    else:
        corpora.read(spec.corpora, problems, spec.layers, has_tokenizer=bool(starts))
    return corpora


def _with_seeds(points: list[Point], spec: SweepSpec, max_seeds: int | None, night: date | None) -> list[Point]:
    """The points with the seeds of the first round, on this night if there is one."""
    if kept := [seed for seed in spec.seeds or () if is_tuning_seed(seed)]:
        raise InputError(f"seed {kept[0]} is one of the {len(TUNING_SEEDS):,} that are kept for tuning. Use others.")
    if (max_seeds or night) and any(point.start and point.start.by_seed for point in points):
        raise InputError(
            f"{'a schedule' if night else 'until_decided'} adds seeds, but a sweep that is continued has only those of "
            "its runs. Start from one of the runs, or add seeds to that sweep first."
        )
    if max_seeds is not None:
        check_until_decided(max_seeds, points, SEEDS_PER_NIGHT - 1 if night else LARGEST_SEED)
        if spec.seeds is None:
            points = [replace(point, seeds=first_seeds(max_seeds, point)) for point in points]
    return [_on_night(point, night) for point in points] if night else points


def _count(name: str, given: int | str | None, default: str) -> int | None:
    if given is None or given == "":
        return None
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", str(given)) or not 1 <= int(given) <= MOST_WORKERS:
        raise InputError(f"{name} is {given!r}, but should be 1 to {MOST_WORKERS}. Leave it out to {default}.")
    return int(given)


def _machines(request: SweepRequest, spec: SweepSpec, connections: ExitStack) -> Machines:
    try:
        if jobs := _count("slurm", request.slurm, "train on this machine"):
            if request.dask:
                raise InputError("--slurm starts a Dask cluster of its own. Leave out --dask.")
            return SlurmNodes(jobs, spec.slurm or SlurmOptions())
    except InputError as error:
        return AbsentCluster(error)
    if request.dask:
        return connections.enter_context(cluster_at(request.dask))
    if spec.slurm:
        _log.warning("[slurm] has no effect without --slurm, so the runs train on this machine")
    return PlanningMachine() if request.is_dry_run else Machines()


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


def _facts(point: Point) -> dict[str, Any]:
    """What a baseline may name."""
    labels = {key: value for key, value in point.varied.items() if key != "arm" or value}
    validation = {"data.validation_sha256": point.settings.data.validation_sha256}
    return {"context": point.settings.context, "corpus": point.corpus, **validation, **redacted_values(labels)}


def _plan(
    request: SweepRequest, name: str, rule: DecisionRule | None, points: Sequence[Point], configurer: Configurer
) -> Plan:
    configurations = [it for point in points for it in configurer.configurations(point, point.settings, point.seeds)]
    for seeds in {tuple(it.seeds) for it in points if it.settings.training.streams == "single"}:
        warn_of_equivalent_seeds(seeds)
    every_seed = list(dict.fromkeys(seed for it in configurations for seed in it.seeds))
    recorded_rule = rule.recorded() if rule else None
    return Plan(
        sweep=name,
        sweep_id=sweep_id_of(name, request.night, recorded_rule, configurations),
        night=request.night,
        submitted_at=datetime.now(UTC),
        command=request.command(name, format_seeds(every_seed)),
        rule=recorded_rule,
        configurations=configurations,
    )
