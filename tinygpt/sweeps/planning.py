"""From a request to a plan. Everything is checked here, before anything is written or trained."""

import logging
import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from tinygpt.data.corpora import Corpus, default_name, read_corpus
from tinygpt.data.datasets import Dataset, dataset_key, open_dataset, write_dataset
from tinygpt.engines.registry import numerics_version, process_bytes
from tinygpt.execution.cluster import check_cluster
from tinygpt.settings.identity import config_id, digest
from tinygpt.settings.resolve import value_of
from tinygpt.settings.run import Settings
from tinygpt.store.records import Configuration, Plan
from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_tokens
from tinygpt.sweeps.grid import Point, check_size, expand
from tinygpt.sweeps.nights import seeds_for
from tinygpt.sweeps.request import Request
from tinygpt.sweeps.seeds import format_seeds, warn_of_twins
from tinygpt.sweeps.sweep_file import Source, SweepSpec, merge_layers
from tinygpt.sweeps.until_decided import check_rule, first_seeds
from tinygpt.system.errors import DamageError, InputError, Problems
from tinygpt.system.paths import scratch_folder
from tinygpt.system.urls import redacted
from tinygpt.training import checks

DEFAULT_CORPUS = "builtin:prose"
MOST_WORKERS = 1024

_log = logging.getLogger(__name__)


@dataclass
class Submission:
    """A checked plan, with what carrying it out needs."""

    request: Request
    store: Store
    plan: Plan
    scratch: Path
    """Holds each corpus under its hash, and each tokenized corpus under its name."""
    workers: int | None
    stall_seconds: float
    memory: dict[str, int] = field(default_factory=dict)
    """The bytes that a worker needs, by config_id."""
    excluded_seeds: dict[str, frozenset[int]] = field(default_factory=dict)
    token: str = field(default_factory=lambda: secrets.token_hex(8))


@contextmanager
def prepare(request: Request) -> Iterator[Submission]:
    """Raises one InputError with every mistake. Writes only to a scratch folder, which lasts as long as the block."""
    with scratch_folder() as scratch:
        yield _Planner(request, scratch).submission()


class _Planner:
    def __init__(self, request: Request, scratch: Path) -> None:
        self.request, self.scratch, self.problems = request, scratch, Problems()
        self.store: Store | None = None
        self.datasets: dict[tuple[str, str], Dataset | InputError] = {}

    def submission(self) -> Submission:
        request, problems = self.request, self.problems
        paths = request.paths()
        name = paths[-1].stem.encode(errors="replace").decode() if paths else "sweep"
        spec = merge_layers(request.layers(problems), name, problems)
        with problems.gather():
            workers = _workers(request.workers)
        with problems.gather():
            store = Store(request.store)
            store.check()
            store.check_place()
            self.store = store
            if store.url.startswith("s3://") and not store.url.isascii():
                _log.warning("Polars cannot glob an S3 prefix that is not ASCII; read this one with tinygpt.results")
        try:
            check_size(spec, max(len(spec.seeds or [0]), request.rule.max_seeds if request.rule else 0))
        except InputError as error:
            raise InputError(*problems.found, *error.problems) from None
        corpora = self._read_corpora(spec)
        points = list(expand(spec, list(corpora), problems))
        memory = [self._check(point, corpora[point.corpus]) for point in points]
        with problems.gather():
            seeds = [seeds_for(request.night, point.seeds) if request.night else point.seeds for point in points]
        if request.dask:
            with problems.gather():
                check_cluster(request.dask, [point.settings for point in points])
        if request.rule:
            with problems.gather():
                check_rule(request.rule, points, list(spec.axes))
        if not points and not problems.found:
            problems.add("[[exclude]] leaves no run. Remove an exclusion.")
        problems.check()

        if request.rule:
            seeds = [first_seeds(request.rule, point, given=spec.seeds is not None) for point in points]
        groups = _configurations(spec, points, seeds, corpora)
        every_seed = list(dict.fromkeys(seed for group in groups.values() for seed in group.seeds))
        warn_of_twins(every_seed)
        rule = asdict(request.rule) if request.rule else None
        identity = [[group.config_id, group.corpus, group.varied, group.seeds] for group in groups.values()]
        plan = Plan(
            sweep=spec.name,
            sweep_id=f"{slug(spec.name)}-{digest([spec.name, str(request.night), rule, identity], 12)}",
            night=request.night,
            submitted_at=datetime.now(UTC),
            command=request.command(spec.name, format_seeds(every_seed)),
            rule=rule,
            configurations=list(groups.values()),
        )
        return Submission(
            request,
            store,
            plan,
            self.scratch,
            workers,
            spec.stall_seconds,
            {group.config_id: memory[index] for index, group in groups.items()},
            {group.config_id: points[index].excluded_seeds for index, group in groups.items()},
        )

    def _read_corpora(self, spec: SweepSpec) -> dict[str, Corpus | None]:
        """By name. One that cannot be read is None, so that the settings are still checked."""
        if spec.corpora is None and not self.problems.found:
            _log.warning("no corpus is given, so %s is used", DEFAULT_CORPUS)
        sources = [Source(DEFAULT_CORPUS, None)] if spec.corpora is None else spec.corpora
        corpora: dict[str, Corpus | None] = {}
        for source, name in zip(sources, _names(sources), strict=True):
            corpus = None
            with self.problems.gather():
                corpus = read_corpus(source.location, self.scratch, name)
            if corpus and (twin := next((c for c in corpora.values() if c and c.sha256 == corpus.sha256), None)):
                _log.warning("corpus %s has the same bytes as %s, so it is trained on once", name, twin.name)
            elif name in corpora:
                self.problems.add(f'two corpora are called {name!r}. Name them: {{ name = "…", path = "…" }}.')
            else:
                corpora[name] = corpus
        return corpora or {"": None}

    def _check(self, point: Point, corpus: Corpus | None) -> int:
        """Returns the memory that the run needs."""
        settings, here = point.settings, not self.request.dask
        with self.problems.gather():
            if here:
                checks.check_device(settings)
        with self.problems.gather():
            if corpus:
                dataset = self._dataset(corpus, settings)
                checks.check_dataset(settings, dataset, corpus.name)
                if here:
                    checks.check_memory(settings, dataset)
                return process_bytes(settings, dataset.tokenizer.vocabulary)
        return 0

    def _dataset(self, corpus: Corpus, settings: Settings) -> Dataset:
        key = corpus.sha256, settings.data.model_dump_json()
        if key not in self.datasets:
            try:
                self.datasets[key] = open_dataset(corpus, settings, self._tokenized(corpus, settings))
            except InputError as error:
                self.datasets[key] = error
        if isinstance(found := self.datasets[key], InputError):
            raise found
        return found

    def _tokenized(self, corpus: Corpus, settings: Settings) -> Path | None:
        if (name := dataset_key(corpus.sha256, settings)) is None:
            return None
        if self.store:
            with suppress(DamageError):
                return fetch_tokens(self.store, name, self.scratch)
        write_dataset(corpus, settings, self.scratch / name)
        return self.scratch / name


def _workers(given: int | str | None) -> int | None:
    if given is None or given == "":
        return None
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", str(given)) or not 1 <= int(given) <= MOST_WORKERS:
        raise InputError(f"workers is {given!r}, but should be 1 to {MOST_WORKERS}. Leave it out to use every core.")
    return int(given)


def _names(sources: Sequence[Source]) -> list[str]:
    """Where two corpora would have the same name by default, each also gets its folder's or its own extension."""
    names = [source.name or default_name(source.location) for source in sources]
    for parts in (1, 2, 3):
        counts = Counter(name for name, _ in set(zip(names, sources, strict=True)))
        names = [
            "/".join(PurePosixPath(redacted(source.location)).parts[-parts:])
            if counts[name] > 1 and not source.name
            else name
            for name, source in zip(names, sources, strict=True)
        ]
    return names


def _configurations(
    spec: SweepSpec, points: Sequence[Point], seeds: Sequence[list[int]], corpora: dict[str, Corpus | None]
) -> dict[int, Configuration]:
    """By the index of their point. Points that come to the same runs make one configuration."""
    first: dict[str, int] = {}
    hashes = {name: corpus.sha256 for name, corpus in corpora.items() if corpus}
    for index, point in enumerate(points):
        first.setdefault(config_id(point.settings, hashes[point.corpus], numerics_version(point.settings)), index)
    if len(first) < len(points):
        _log.warning("%d points of the grid repeat another's settings, and make no runs", len(points) - len(first))
    values = {
        index: {"corpus": points[index].corpus} | {key: value_of(points[index].settings, key) for key in spec.axes}
        for index in first.values()
    }
    keys = sorted(["corpus", *spec.axes], key=lambda key: (key != "corpus", key != "recipe", key != "context"))
    varied = [key for key in keys if len({row[key] for row in values.values()}) > 1]
    return {
        index: Configuration(
            config_id=name,
            corpus=points[index].corpus,
            corpus_sha256=hashes[points[index].corpus],
            tokens=dataset_key(hashes[points[index].corpus], points[index].settings),
            numerics_version=numerics_version(points[index].settings),
            settings=points[index].settings.model_dump(mode="json", exclude={"seed"}),
            varied={key: values[index][key] for key in varied},
            seeds=seeds[index],
        )
        for name, index in first.items()
    }


def slug(name: str) -> str:
    """A name as it can stand in a path, a URL or a glob."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", plain)[:60].strip("-") or "sweep"
