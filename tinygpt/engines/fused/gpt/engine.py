"""The GPT kernel behind the `Engine` protocol."""

from functools import partial

from tinygpt.data.windows import Starts
from tinygpt.engines.fused.float32.engine import Job, KernelEngine
from tinygpt.engines.fused.float32.layout import AUDIT
from tinygpt.engines.fused.gpt.initial import initial_weights
from tinygpt.engines.fused.gpt.memory import Plan, SharedMemory, WorkerMemory
from tinygpt.engines.fused.twister import Twister
from tinygpt.engines.interface import Heartbeat, Tokens
from tinygpt.settings.identity import stream_seed
from tinygpt.settings.run import Settings


class GPTEngine(KernelEngine):
    _kernel = "gpt"

    def __init__(self, settings: Settings, vocabulary: int, seed: int, heartbeat: Heartbeat = lambda: None) -> None:
        super().__init__(settings, vocabulary, seed, heartbeat)
        self._plan = plan = Plan(settings, vocabulary)
        self._shared, self._grouping = SharedMemory(plan), plan.grouping
        self._model, self._parameters = self._shared.record, self._shared.parameters
        self._any_job = Job([True], plan.most_turns(), [], partial(WorkerMemory, plan), plan.worker_bytes())
        self._model["dropout_seed"] = stream_seed(seed, "dropout")
        initial = self._batches if settings.training.streams == "single" else Twister(stream_seed(seed, "weights"))
        weights = self._parameters.tensors("value")
        for name, values in initial_weights(settings.model, vocabulary, settings.context, initial):
            weights[name][:] = values

    def _job(self, mode: int) -> Job:
        return self._any_job._replace(figures=self._plan.activations if mode == AUDIT else ())

    def metrics(self, tokens: Tokens, starts: Starts) -> dict[str, float]:
        return {}
