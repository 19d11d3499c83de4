"""What training, audits and sampling can ask of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from tinygpt.own_code.model import Output
from tinygpt.settings.model import ModelSettings

Probe = Callable[[str, Tensor], None]
"""A hook that is called with each audited activation and its name, in forward order. The batch is the first axis."""

Reader = Callable[[Tensor], Tensor]
"""Takes the next tokens [B,T] of a text, remembers them, and gives the logits [B,V] that follow the last."""

Loss = Callable[[Tensor, Tensor], Tensor]
"""A user's training loss: one number from logits [B,T,V] and targets [B,T]."""


class Objective(NamedTuple):
    cross_entropy: Tensor
    """The plain one, which is all that is ever reported as a loss."""
    lowered: Tensor
    """What to differentiate: that or the user's own loss, plus the model's penalty."""
    metrics: dict[str, Tensor]


def prefixed(probe: Probe | None, prefix: str) -> Probe | None:
    return None if probe is None else lambda name, values: probe(prefix + name, values)


def show(probe: Probe | None, **activations: Tensor) -> None:
    if probe is not None:
        for name, values in activations.items():
            probe(name, values)


class LanguageModel(nn.Module, ABC):
    """The base of every PyTorch model. Its parameters hold no values until `models.build` draws or loads them."""

    is_traced = False
    """Whether its operations are recorded for the fused engine, where other ways of computing are the quickest."""

    def __init__(self, settings: ModelSettings, vocabulary: int, context: int) -> None:
        super().__init__()
        self.settings = settings
        self.vocabulary = vocabulary
        self.context = context

    @property
    def plain(self) -> nn.Module:
        """The module whose `state_dict()` a checkpoint holds, and that a user is handed."""
        return self

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> None:
        self.to(dtype).initialise(generator)

    def load(self, dtype: torch.dtype, weights: Mapping[str, NDArray[Any]]) -> None:
        tensors = {name: torch.tensor(array, dtype=dtype) for name, array in weights.items()}
        self.to(dtype).load_state_dict(tensors, assign=True)

    @abstractmethod
    def initialise(self, generator: torch.Generator) -> None:
        """Draw the initial weights from `generator`, and from no other random stream."""

    @abstractmethod
    def forward(self, tokens: Tensor, probe: Probe | None = None) -> Tensor:
        """Logits [B,T,V] from tokens [B,T]."""

    def output(self, tokens: Tensor) -> Output:
        """The logits, with the model's penalty and metrics if it has any."""
        return Output(self(tokens), None, {})

    def audited_output(self, tokens: Tensor, probe: Probe) -> Output:
        """Like `output`, while `probe` is shown each activation just as it is."""
        self(tokens, probe)
        return self.output(tokens)

    def objective(self, inputs: Tensor, targets: Tensor, loss: Loss | None = None) -> Objective:
        """What a training step computes from a batch [B,T], under a user's own `loss` if there is one.

        It reads no tensor's values in Python, so that it can be compiled or traced.
        """
        logits, penalty, metrics = self.output(inputs)
        scored = logits.detach() if loss else logits
        lowered = cross_entropy = F.cross_entropy(scored.flatten(0, 1), targets.flatten())
        if loss:  # It gets at least float32, and tensors that it can `view`.
            exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
            lowered = loss(exact.contiguous(), targets.contiguous()).reshape(())
        return Objective(cross_entropy, lowered if penalty is None else lowered + penalty, metrics)

    @abstractmethod
    def block_matrices(self) -> dict[nn.Parameter, int]:
        """The matrices between the embedding and the head, which Muon is meant for, each with its number of inputs."""

    @abstractmethod
    def reader(self, window: int | None = None) -> tuple[Reader, int | None]:
        """An incremental decoder that sees at most `window` tokens, and how many it can take in all (None: any)."""
