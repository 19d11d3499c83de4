"""Making the engine of a traced run, and finding out beforehand whether that can be done."""

import numpy as np
import torch

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.checks import Changes, check_hooks, check_state, compare, count_forward_hooks
from tinygpt.engines.fused.tracing.engine import TracedEngine, portable_model
from tinygpt.engines.fused.tracing.own_optimizer import OwnOptimizerEngine
from tinygpt.engines.interface import Engine, Heartbeat
from tinygpt.models.interface import LanguageModel
from tinygpt.own_code.building import loaded
from tinygpt.own_code.loading import definition, explain, located_errors, origin
from tinygpt.settings.run import Settings
from tinygpt.system.errors import TinyGPTError


def traced_engine(settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> Engine:
    """Each run traces its own module, whose constants may depend on the seed."""
    model = portable_model(settings, vocabulary, seed)
    with located_errors():
        try:
            return _engine(settings, model, seed, heartbeat)
        except Untraceable as error:
            raise TinyGPTError(f"{_sentence(error, settings.model.kind)}. Set engine=torch.") from None


def obstacle(settings: Settings, vocabulary: int) -> str | None:
    """Why the kernel cannot train this code faithfully, with the user's file and line. None if it can."""
    tokens, training, where = np.arange(2 * settings.context + 2) % vocabulary, settings.training, settings.model.kind
    try:
        model = portable_model(settings, vocabulary, 0)
        hooks, where = count_forward_hooks(model.plain), definition(model.plain.forward) or where
        loss = loaded(training.loss, training.loss_code) if training.loss else None
        check_state(model, loss, may_keep_values=not settings.optimizer.is_own)
        model = portable_model(settings, vocabulary, 0)  # A run traces one that has never been called.
        engine = _engine(settings, model, 0, lambda: None, also_unshaken=True)
        engine.ranges(tokens[None, : settings.context])
        check_hooks(model.plain, hooks)
        changes = Changes(model.plain)
        for _ in range(3 if settings.optimizer.is_own else 1):
            engine.advance(tokens, np.full(1, settings.optimizer.learning_rate))
            if name := next(iter(changes), None):
                raise Untraceable(f"has an optimizer that changes {name}, which a trace would freeze")
    except Exception as error:  # The same code has just run on PyTorch, so the fault is the tracer's.
        return _sentence(error, where)
    return None


def _engine(
    settings: Settings, model: LanguageModel, seed: int, heartbeat: Heartbeat, *, also_unshaken: bool = False
) -> Engine:
    with torch.compiler.set_stance("force_eager"):  # The model may use torch.compile.
        engine = OwnOptimizerEngine(settings, model, seed) if settings.optimizer.is_own else None
        compare(kernel := engine.kernel if engine else TracedEngine(settings, model, seed))
        if also_unshaken:
            compare(kernel, shakes=False)
    kernel.heartbeat = heartbeat
    return engine or kernel


def _sentence(error: Exception, where: str) -> str:
    what = str(error) if isinstance(error, Untraceable) else f"fails when it is traced ({explain(error)})"
    return f"{origin(error) or where}: the model {what}"
