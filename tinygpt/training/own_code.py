"""Checking a user's own code before it trains, and finding the data that its hash must cover."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from tinygpt.checkpoints.arrays import pack, unpack
from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import evenly_spaced, trial_windows
from tinygpt.engines.fused.spec import is_traced
from tinygpt.engines.interface import Tokens
from tinygpt.engines.registry import make_engine
from tinygpt.models.registry import model_spec
from tinygpt.models.spec import Weights
from tinygpt.outcomes import ACCURACIES
from tinygpt.own_code.adapters import arguments_of
from tinygpt.own_code.inputs import has_written_files, hash_inputs, inputs_read
from tinygpt.own_code.isolation import try_out
from tinygpt.own_code.loading import allow, allowed_snapshot, definition, load
from tinygpt.own_code.sizes import Sizes, known_sizes, sizes_of
from tinygpt.own_code.snapshots import Snapshot
from tinygpt.settings.data import DataSettings
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.optimizer import OptimizerSettings, ParameterGroup
from tinygpt.settings.own_code import PIECES, OwnCodeSection
from tinygpt.settings.run import Settings, TrainingSettings
from tinygpt.system.errors import InputError, warn_once
from tinygpt.system.paths import starting_folder
from tinygpt.training.schedules import own_shares

_CHECKED_UPDATES = 100_000
_TRIED_RATE = 0.125
_Groups = dict[str, dict[str, float] | None]


def check_own_code(settings: Settings, vocabulary: int) -> list[str]:
    """Raise InputError, with the user's file and line, if their code cannot train. Runs that share it share a check.

    Returns the data files and the environment variables that the code reads.
    """
    if not settings.own_code():
        return []
    optimizer, found = settings.optimizer, _findings(settings, vocabulary)
    if isinstance(found, str):
        raise InputError(found)
    if not found.follows_rate and (optimizer.schedule != "constant" or optimizer.warmup_steps):
        raise InputError(
            f"{optimizer.kind} moves the weights even at a rate of almost 0, so it cannot follow the schedule. Read "
            'the rate from each group["lr"] in step, or set optimizer.schedule=constant and optimizer.warmup_steps=0.'
        )
    if settings.model.is_own:
        kind, sizes = settings.model.kind, sizes_of(settings.model.factory, vocabulary, settings.context)
        if optimizer.kind == "muon" and not sizes.matrix_inputs:
            warn_once(f"{kind} has no hidden matrix for Muon, so AdamW trains all of it")
        if settings.data.has_examples and (taken := [it for it in sizes.metrics if it in ACCURACIES]):
            raise InputError(f"{kind} returns {taken[0]}, which tinygpt measures on examples. Give it another name.")
        if settings.training.flops:
            _check_flops_are_counted(kind, sizes.uncounted_share, sizes.uncounted_operation)
    return found.inputs


def tracing_obstacle(settings: Settings, vocabulary: int) -> str | None:
    """Why the fused engine, which these settings name, cannot train their code faithfully. The check finds that out."""
    found = _findings(settings, vocabulary) if settings.own_code() else None
    return found.obstacle if isinstance(found, _Findings) else None


def is_on_kernel(settings: Settings) -> bool:
    return settings.engine == "fused" and is_traced(settings)


def _findings(settings: Settings, vocabulary: int) -> "_Findings | str":
    optimizer = settings.optimizer
    # A user's optimizer is tried with the groups, at values that a search over them does not change.
    groups = {
        name: ParameterGroup(match=it.match, rate=_TRIED_RATE, weight_decay=None if it.weight_decay is None else 0.0)
        for name, it in optimizer.groups.items()
        if optimizer.is_own
    }
    own_schedule = ("schedule", "schedule_code") if optimizer.has_own_schedule else ()
    trial = Settings(
        engine="torch",
        context=settings.context,
        precision=settings.precision if settings.device == "cpu" else "float32",
        data=DataSettings(kind=settings.data.kind),
        model=settings.model,
        optimizer=OptimizerSettings(
            **optimizer.model_dump(include={"kind", "options", "code", *own_schedule}), groups=groups
        ),
        training=TrainingSettings(batch_size=2, loss=settings.training.loss, loss_code=settings.training.loss_code),
    )
    # What can be traced depends on these too.
    batches = (settings.training.batch_size, settings.training.batches) if is_on_kernel(settings) else None
    return _checked(trial.model_dump_json(), vocabulary, batches, starting_folder())


def check_schedule(settings: Settings, span: int) -> None:
    """Raise InputError if a user's own schedule does not give a rate for each of `span` updates."""
    if (optimizer := settings.optimizer).has_own_schedule:
        _checked_schedule(optimizer.schedule, optimizer.schedule_code, span)


@cache
def _checked_schedule(schedule: str, code: str | None, span: int) -> None:
    try_out({schedule: code}, _check_schedule, schedule, code, span)


def own_groups(settings: Settings, vocabulary: int) -> _Groups:
    """The `lr` and `weight_decay` that a user's optimizer starts with, by parameter. None for one that it lacks."""
    on_cpu = settings.model_copy(update={"engine": "torch", "device": "cpu"})
    return cast(_Groups, try_out(settings.code_by_kind(), _own_groups, on_cpu, vocabulary))


def identified(
    settings: Settings, vocabulary: int, hashed: Callable[[tuple[str, ...]], dict[str, str]] = hash_inputs
) -> Settings:
    """The settings whose code's hash also covers the data that it reads."""
    if not settings.own_code():
        return settings
    first = next(iter(settings.own_code().values()))
    code = allow(replace(allowed_snapshot(first), inputs=hashed(tuple(check_own_code(settings, vocabulary)))))
    # Pieces from one file keep one hash, and so go on sharing its globals.
    for table, _, key in (PIECES[name] for name, its in settings.own_code().items() if its == first):
        settings = settings.model_copy(update={table: getattr(settings, table).model_copy(update={key: code})})
    return settings


def snapshots_and_options(settings: Settings) -> tuple[list[Snapshot], list[str]]:
    """Where a user's code may name its data."""
    from torch.utils._pytree import tree_leaves

    options = [it for it in tree_leaves([settings.model.options, settings.optimizer.options]) if isinstance(it, str)]
    return [allowed_snapshot(code) for code in settings.own_code().values()], options


def _check_flops_are_counted(kind: str, share: float, operation: str) -> None:
    what = f"{kind} does about {share:.0%} more work than its FLOPs count, mostly in `{operation}`"
    if share > 1:
        raise InputError(f"{what}, so training.flops would favour it. Set training.tokens or training.steps instead.")
    if share > 0.25:
        warn_once(f"{what}. No model's elementwise work counts toward training.flops")


class _Findings(NamedTuple):
    warnings: list[str]
    inputs: list[str]
    follows_rate: bool
    obstacle: str | None
    sizes: Sizes | None
    has_written_files: bool


@cache
def _checked(trial: str, vocabulary: int, batches: tuple[int, str] | None, folder: Path) -> _Findings | str:
    """What the check finds, or its error. Relative paths in the code start at `folder`."""
    settings = Settings.model_validate_json(trial)
    try:
        found: _Findings = try_out(settings.code_by_kind(), _check, settings, vocabulary, batches)
        if found.has_written_files:  # They may be a cache, which training will read in place of its sources.
            found = try_out(settings.code_by_kind(), _check, settings, vocabulary, batches)
    except InputError as error:
        is_about_types = settings.precision != "float32" and "type" in str(error).partition("RuntimeError")[2]
        advice = f". The run is in {settings.precision}; try precision=float32." if is_about_types else ""
        if "\n" in str(error):  # It ends in lines to copy.
            return str(error)
        return f"{error}{advice}{_options_note(settings.model)}{_options_note(settings.optimizer)}"
    for warning in found.warnings:
        warn_once(warning)
    if found.sizes:
        known_sizes[settings.model.factory, vocabulary, settings.context] = found.sizes
    return found


def _options_note(table: OwnCodeSection) -> str:
    """In a sweep, only some options may have the mistake."""
    options = ", ".join(f"{name}={value!r}" for name, value in table.options.items())
    return f" ({table.kind} with {options})" if options else ""


# The rest runs where the user's code does.


def _check(settings: Settings, vocabulary: int, batches: tuple[int, str] | None) -> _Findings:
    from tinygpt.own_code.building import loaded
    from tinygpt.own_code.checks import check_loss, check_loss_skips, check_untrained

    model, optimizer = settings.model, settings.optimizer
    if model.is_own and model.base_width:
        _check_takes_mup(model)
    warnings = check_untrained(model.factory, vocabulary, settings.context) if model.is_own else []
    tokens = np.random.default_rng(0).integers(vocabulary, size=4 * settings.context + 4)
    if loss := settings.training.loss:
        check_loss(loaded(loss, settings.training.loss_code), loss, vocabulary, settings.context)
        if settings.data.has_examples:
            windows = trial_windows(vocabulary, settings.context, 8, has_unscored=True)
            check_loss_skips(loaded(loss, settings.training.loss_code), loss, vocabulary, windows[:, 1])
    if optimizer.has_own_schedule:  # Importing it may read data. `check_schedule` calls it.
        loaded(optimizer.schedule, optimizer.schedule_code)
    if settings.own_code().keys() != {"schedule"}:
        warnings += _try_updates(settings, vocabulary, tokens)
    follows_rate = not optimizer.is_own or _follows_rate(settings, vocabulary, tokens)
    if optimizer.is_own and (left := [name for name, it in _own_groups(settings, vocabulary).items() if it is None]):
        names = f"{', '.join(left[:3])}{' and others' if left[3:] else ''}"
        warnings.append(f"{optimizer.kind} leaves {names} out of its param_groups, and so untrained")
    if optimizer.groups:
        _check_groups_count(settings, vocabulary, tokens)
    inputs, why_not = inputs_read(*snapshots_and_options(settings)), None
    if batches:
        from tinygpt.engines.fused.tracing.building import obstacle

        training = settings.training.model_copy(update={"batch_size": batches[0], "batches": batches[1]})
        why_not = obstacle(settings.model_copy(update={"training": training}), vocabulary)
    sizes = sizes_of(model.factory, vocabulary, settings.context) if model.is_own else None
    return _Findings(warnings, inputs, follows_rate, why_not, sizes, has_written_files())


def _own_groups(settings: Settings, vocabulary: int) -> _Groups:
    from tinygpt.engines.pytorch.engine import TorchEngine

    groups = TorchEngine(settings, vocabulary, 0, lambda: None).own_groups()
    return {
        name: None
        if group is None
        else {key: float(it) for key in ("lr", "weight_decay") if isinstance(it := group.get(key), Real)}
        for name, group in groups.items()
    }


def _check_takes_mup(model: ModelSettings) -> None:
    """A model that let these vanish among its `**options` would get muP's rates without the rest of it."""
    from tinygpt.own_code.building import loaded

    make = loaded(model.kind, model.code)
    for name in model.ALSO_APPLY:
        if getattr(model, name) and name not in arguments_of(make):
            raise InputError(
                f"{definition(make) or model.kind}: it has no argument {name}, so it cannot follow muP. Add what "
                f"docs/own-code.md lists under muP, or set model.{name}=none"
            )


def _check_schedule(schedule: str, code: str | None, span: int) -> None:
    updates = evenly_spaced(span, _CHECKED_UPDATES).tolist()
    if not np.array_equal(
        own_shares(schedule, code, span, updates), own_shares(schedule, code, span, updates[::-1])[::-1]
    ):
        raise InputError(
            f"{definition(load(schedule, code)) or schedule}: it gives another rate when it is asked again, so a "
            "resumed run would differ from an unbroken one. Compute the rate from step and steps alone."
        )


def _check_groups_count(settings: Settings, vocabulary: int, tokens: Tokens) -> None:
    """An optimizer may take every rate from its first group. Then its first update shows the wrong ones slowed."""
    from tinygpt.engines.pytorch.engine import TorchEngine

    def distances(optimizer: OptimizerSettings) -> dict[str, float]:
        engine = TorchEngine(settings.model_copy(update={"optimizer": optimizer}), vocabulary, 0, lambda: None)
        weights = {name: (it, it.detach().clone()) for name, it in engine.model.plain.named_parameters()}
        engine.advance(tokens, np.full(1, 0.1))
        return {name: float((now.detach() - before).abs().sum()) for name, (now, before) in weights.items()}

    optimizer = settings.optimizer
    grouped, usual = distances(optimizer), distances(optimizer.model_copy(update={"groups": {}}))
    for name in usual:
        if usual[name] > 1e-5 and (grouped[name] < usual[name] / 2) != (optimizer.group_of(name).rate == _TRIED_RATE):
            raise InputError(
                f"{optimizer.kind} does not give {name} the rate that optimizer.groups asks for. In step, read each "
                'parameter\'s rate from its own group["lr"].'
            )


def _follows_rate(settings: Settings, vocabulary: int, tokens: Tokens) -> bool:
    """Whether the weights stay still at a rate of almost 0. An optimizer with a past, as Lookahead, may move them."""
    from tinygpt.own_code.optimizer import TRAINED

    model, engine = settings.model, make_engine(settings, vocabulary, 0)

    def trained() -> Weights:
        apart = {name: it for name, it in engine.state().items() if name.startswith(f"optimizer/{TRAINED}")}
        return apart or model_spec(model).parameters_among(engine.weights(), model, vocabulary, settings.context)

    before = trained()
    engine.advance(tokens, np.full(2, 1e-9 * settings.optimizer.learning_rate))
    return all(np.allclose(it, before[name], rtol=1e-6, atol=1e-7) for name, it in trained().items())


def _try_updates(settings: Settings, vocabulary: int, tokens: Tokens) -> Iterator[str]:
    """Train a little, save, resume and audit. Yields warnings."""
    from tinygpt.own_code.attributes import UNSAVED

    model, optimizer = settings.model, settings.optimizer
    engine, resumed, other_seed = (make_engine(settings, vocabulary, seed) for seed in (0, 0, 1))
    rates, initial = np.full(2, optimizer.learning_rate), engine.weights()
    if _same(initial, other_seed.weights()):
        yield f"{model.kind} starts from the same weights whatever the seed. Does it seed a generator itself?"
    engine.advance(tokens, rates)
    if _same(initial, engine.weights()) and optimizer.is_own:
        where = definition(getattr(load(optimizer.kind, optimizer.code), "step", None)) or optimizer.kind
        yield f"{where}: the optimizer's first updates change no weight"
    engine.metrics(tokens, np.arange(2))
    engine.ranges(window := tokens[None, : settings.context])
    other_seed.load_weights(engine.weights())
    if not np.allclose(engine.logits(window), other_seed.logits(window), atol=1e-6, equal_nan=True):
        raise InputError(
            f"{model.kind} depends on values that are not in its state_dict, so its checkpoints would compute "
            "otherwise. Keep them with register_buffer."
        )
    state = unpack(pack(engine.state(), {}))[0]
    state.pop(f"attributes/{UNSAVED}", None)  # That only keeps a run from resuming, and may be a mere cache.
    engine.advance(tokens, rates / 2)
    resumed.restore(state)
    resumed.advance(tokens, rates / 2)
    if not _same(engine.weights(), resumed.weights()):
        raise InputError(
            f"{' or '.join(settings.code_by_kind())} keeps state that cannot be saved, or draws from a generator of "
            "its own, so a resumed run would differ from an unbroken one. Put all state into the state_dict."
        )


def _same(first: Arrays, second: Arrays) -> bool:
    return all(array.tobytes() == second[name].tobytes() for name, array in first.items())
