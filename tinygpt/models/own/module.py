"""A user's model behind the interface that training, audits and sampling use."""

import re

import torch
from torch import Tensor, nn

from tinygpt.models.interface import LanguageModel, Probe, Reader
from tinygpt.models.spec import Weights
from tinygpt.outcomes import TAKEN_NAMES
from tinygpt.own_code.model import Output, WrappedModel, watching
from tinygpt.own_code.sizes import sizes_of
from tinygpt.settings.identity import stream_seed
from tinygpt.system.errors import InputError


class OwnModel(LanguageModel):
    wrapped: WrappedModel
    """It exists once weights have been drawn or loaded."""

    @property
    def plain(self) -> nn.Module:
        return self.wrapped.plain

    def initialise(self, generator: torch.Generator) -> None:
        self.draw(torch.float32, generator)

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> None:
        seed = stream_seed(generator.initial_seed(), "own weights")
        self.wrapped = WrappedModel(self.settings.factory, self.vocabulary, self.context, dtype, seed)

    def load(self, dtype: torch.dtype, weights: Weights) -> None:
        self.draw(dtype, torch.Generator())
        try:
            self.plain.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"the weights do not fit {self.settings.kind}: {reason}") from None

    def forward(self, tokens: Tensor, probe: Probe | None = None) -> Tensor:
        return self.wrapped.output(tokens, probe).logits

    def output(self, tokens: Tensor) -> Output:
        output = self.wrapped.output(tokens)
        for name in output.metrics:
            if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w./-]{0,63}", name)):
                raise self.wrapped.mistake(
                    f"a metric is named {name!r:.80}. Start with a letter, and use up to 64 letters, digits and _./-"
                )
            if name.lower() in TAKEN_NAMES:
                raise self.wrapped.mistake(f"tinygpt has a {name} of its own. Give that metric another name.")
        return output

    def audited_output(self, tokens: Tensor, probe: Probe) -> Output:
        with watching(self.plain, probe):
            output = self.output(tokens)
        probe("logits", output.logits)
        return output

    def block_matrices(self) -> dict[nn.Parameter, int]:
        inputs = sizes_of(self.settings.factory, self.vocabulary, self.context).matrix_inputs
        return {it: inputs[name] for name, it in self.plain.named_parameters() if name in inputs}

    def reader(self, window: int | None = None) -> tuple[Reader, int]:
        """The module keeps nothing between calls, so it reads the whole text each time."""
        read_so_far: list[Tensor] = []

        def read(tokens: Tensor) -> Tensor:
            read_so_far.append(tokens)
            return self.wrapped.next_logits(torch.cat(read_so_far, dim=1))

        return read, min(window or self.context, self.context)
