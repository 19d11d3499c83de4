"""Every setting of one run. A field's docstring is its entry in the reference page."""

from typing import Literal

from pydantic import Field

from tinygpt.settings.model import ModelSettings
from tinygpt.settings.section import Section

DEFAULT_RECIPE = "leanexe"
LARGEST_SEED = 2**63 - 1


class DataSettings(Section):
    tokenizer: Literal["bytes"] = "bytes"
    """How the corpus becomes tokens."""
    tokenizer_file: str | None = None
    """The tokenizer that made a corpus of ready-made `.npy` token ids."""


class TrainingSettings(Section):
    steps: int | None = Field(None, ge=1)
    """The run's length in optimizer updates."""
    epochs: int | None = Field(None, ge=1)
    """The run's length in passes over the training split; replaces `steps`."""
    tokens: int | None = Field(None, ge=1)
    """The run's length in tokens, the same at every context; replaces `steps`."""
    batch_size: int = Field(128, ge=1)
    """Windows per update."""


class OptimizerSettings(Section):
    learning_rate: float = Field(1e-3, gt=0, lt=1)
    """The peak learning rate."""


class EvaluationSettings(Section):
    pass


class AuditSettings(Section):
    windows: int = Field(64, ge=1)
    """Inputs sampled for the range audit."""


class CheckpointSettings(Section):
    keep_state: bool | None = None
    """Keep the optimizer's state with a finished run."""


class GenerationSettings(Section):
    enabled: bool = False
    """Sample from the model after training."""
    prompt: str = "\n"
    """The text that the sample continues."""
    tokens: int = Field(200, ge=0)
    """The sample's length."""
    temperature: float = Field(1.0, ge=0)
    """0 always takes the likeliest token."""
    top_k: int = Field(0, ge=0)
    """Draw among this many likeliest tokens; 0 draws among all."""
    seed: int = Field(0, ge=0, le=LARGEST_SEED)
    """The seed of the sample."""


class Settings(Section):
    recipe: str = DEFAULT_RECIPE
    """The recipe that supplies the other settings: a built-in name or a TOML file."""
    seed: int = Field(17, ge=0, le=LARGEST_SEED)
    """The seed of the initial weights, the batches and dropout."""
    context: int = Field(64, ge=1, le=1024)
    """Tokens that the model sees at once."""
    engine: Literal["auto", "fused", "torch"] = "auto"
    """`auto` takes `fused` where it applies."""
    device: Literal["cpu", "cuda", "mps", "auto"] = "cpu"
    """Where to train."""
    precision: Literal["float64", "float32", "bfloat16"] = "float32"
    """The arithmetic."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    audit: AuditSettings = AuditSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    generation: GenerationSettings = GenerationSettings()
