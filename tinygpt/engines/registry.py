"""The table of engines, and the choice among them."""

from typing import Any, cast

from tinygpt.engines.fused.spec import FusedSpec
from tinygpt.engines.interface import Engine, EngineSpec, Heartbeat
from tinygpt.engines.pytorch.spec import TorchSpec
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

ENGINES: dict[str, EngineSpec] = {"fused": FusedSpec(), "torch": TorchSpec()}
"""`auto` takes the first one that can train the run and is preferred for it."""


def choose_engine(settings: Settings) -> Settings:
    """The settings with every `auto` engine, device and precision replaced by a choice."""
    name = settings.engine
    if name not in ENGINES:
        able = (name for name, spec in ENGINES.items() if not spec.obstacles(settings))
        name = cast(Any, next(name for name in able if ENGINES[name].is_preferred(settings)))
    elif obstacles := ENGINES[name].obstacles(settings):
        raise InputError(f"the {name} engine needs {', '.join(obstacles)}. Use the torch engine instead.")
    return ENGINES[name].resolve(settings.model_copy(update={"engine": name}))


def engine_spec(settings: Settings) -> EngineSpec:
    """The engine that these settings name. It must not be `auto`."""
    return ENGINES[settings.engine]


def make_engine(settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat = lambda: None) -> Engine:
    return engine_spec(settings).create(settings, vocabulary, seed, heartbeat)


def numerics_version(settings: Settings) -> int:
    return engine_spec(settings).numerics_version(settings)


def environment(settings: Settings) -> dict[str, str]:
    return engine_spec(settings).environment(settings)


def process_bytes(settings: Settings, vocabulary: int) -> int:
    """About how much of the host's memory a trainer needs: its engine's share, and the indices of its windows."""
    indices = 48 * (settings.training.batch_size + settings.evaluation.windows + settings.audit.windows)
    return engine_spec(settings).host_bytes(settings, vocabulary) + indices
