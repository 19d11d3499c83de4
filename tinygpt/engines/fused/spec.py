"""Which runs the fused engine trains, and what they need."""

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.data.windows import Starts
from tinygpt.engines import fused
from tinygpt.engines.interface import Engine, EngineSpec, Floats, Heartbeat, Ranges, Tokens
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL, from_leanexe, to_leanexe
from tinygpt.settings.run import Settings
from tinygpt.system.limits import MIB

_PROCESS_BYTES = 200 * MIB
_SAMPLING_BYTES = 400 * MIB  # The sample after training imports PyTorch.


class FusedSpec(EngineSpec):
    def obstacles(self, settings: Settings) -> list[str]:
        training, optimizer = settings.training, settings.optimizer
        needs = {
            "the leanexe recipe's [model] unchanged": settings.model == LEANEXE_MODEL,
            "the cpu device": settings.device in ("cpu", "auto"),
            "float64 precision": settings.precision == "float64",
            "the bytes tokenizer": settings.data.tokenizer == "bytes",
            "random batches": training.batches == "random",
            "a single random stream": training.streams == "single",
            "no compilation": not training.compile,
            "Adam without weight decay": optimizer.kind != "muon" and not optimizer.weight_decay,
            "no clipping": optimizer.clip is None,
            "no decoded predictions": not settings.evaluation.predictions,
        }
        return [need for need, met in needs.items() if not met]

    def resolve(self, settings: Settings) -> Settings:
        return settings.model_copy(update={"device": "cpu"})

    def create(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat) -> Engine:
        return KernelEngine(settings, seed)

    def warm_up(self, settings: Settings) -> None:
        from tinygpt.engines.fused.engine import warm_up

        warm_up()

    def numerics_version(self, settings: Settings) -> int:
        return fused.NUMERICS_VERSION

    def environment(self, settings: Settings) -> dict[str, str]:
        return {}  # Its bits are the same on every CPU.

    def host_bytes(self, settings: Settings, vocabulary: int) -> int:
        return _PROCESS_BYTES + (_SAMPLING_BYTES if settings.generation.enabled else 0)

    def estimated_seconds(self, settings: Settings, tokens: int) -> float:
        return 1.5e-7 * (tokens + 15_000 * settings.context) * (1 + settings.context / 250)


class KernelEngine:
    """The `leanexe` kernel behind the `Engine` protocol."""

    def __init__(self, settings: Settings, seed: int) -> None:
        from tinygpt.engines.fused.engine import FusedEngine

        self._batch_size = settings.training.batch_size
        self._kernel = FusedEngine(
            context=settings.context,
            batch_size=self._batch_size,
            seed=seed,
            beta1=settings.optimizer.beta1,
            beta2=settings.optimizer.beta2,
            epsilon=settings.optimizer.epsilon,
        )

    def advance(self, tokens: Tokens, rates: Floats) -> tuple[Floats, NDArray[np.int64]]:
        losses = self._kernel.advance(tokens, rates)
        return losses, np.full(len(losses), self._batch_size)

    def loss(self, tokens: Tokens, starts: Starts) -> float:
        return self._kernel.loss(tokens, starts)

    def token_losses(self, tokens: Tokens, starts: Starts) -> Floats:
        return self._kernel.token_losses(tokens, starts)

    def ranges(self, inputs: Tokens) -> Ranges:
        return self._kernel.ranges(inputs.astype(np.uint8, copy=False))

    def weights(self) -> Arrays:
        return from_leanexe(self._kernel.weights())

    def load_weights(self, weights: Arrays) -> None:
        self._kernel.load_weights(to_leanexe(weights))

    def state(self) -> Arrays:
        return self._kernel.state()

    def restore(self, state: Arrays) -> None:
        self._kernel.restore(state)
