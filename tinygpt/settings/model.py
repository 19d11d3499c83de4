"""The `[model]` settings. The defaults are GPT-2's architecture at a small size."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tinygpt.settings.section import Section


class ModelSettings(Section):
    kind: Literal["gpt", "bdh"] = "gpt"
    """The architecture."""
    width: int = Field(128, ge=1)
    """The size of the residual stream."""
    layers: int = Field(2, ge=1)
    """The number of blocks."""
    heads: int = Field(4, ge=1)
    """Attention heads per block."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of values dropped while training."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.kind == "gpt" and self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        return self
