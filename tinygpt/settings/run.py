"""Every setting of one run. A field's docstring is its entry in the reference page."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.data import DataSettings
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.optimizer import OptimizerSettings
from tinygpt.settings.own_code import PIECES, CodeHash, built_in_or_own
from tinygpt.settings.section import MOST_STEPS, Section

DEFAULT_RECIPE = "leanexe"
LARGEST_SEED = 2**63 - 1
MOST_WINDOWS = 2**24


class TrainingSettings(Section):
    """The run's length and its batches."""

    steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """The run's length in optimizer updates. With no length at all, a run is one epoch."""
    epochs: int | None = Field(None, ge=1, le=10**6)
    """The run's length in passes over the training split; replaces `steps`."""
    tokens: int | None = Field(None, ge=1, le=10**15)
    """The run's length in tokens, the same at every context; replaces `steps`. Rounded up to a whole update."""
    flops: float | None = Field(None, ge=1, le=1e21)
    """The run's length as a budget of FLOPs, counted as `tinygpt describe` does; replaces `steps`. Rounded up to a
    whole update."""
    max_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """Stop after this many updates, without shortening the schedule."""
    epoch_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """The most updates that an epoch holds."""
    batch_size: int = Field(128, ge=1, le=MOST_WINDOWS)
    """Windows per update."""
    batches: Literal["random", "shuffled", "sequential"] = "random"
    """Windows from random starts; or side by side, each once in a pass, in [a seeded order](training.md#batches) or in
    the corpus's."""
    streams: Literal["separate", "single"] = "separate"
    """`single` draws the initial weights and then the batches from one generator, which takes only the low 32 bits
    of the seed."""
    compile: bool = False
    """Compile the model's step with `torch.compile`. On a CPU that needs a C++ compiler."""
    deterministic: bool = True
    """On CUDA, use only algorithms that give the same bits every time, which exact resume needs."""
    loss: str | None = None
    """[Your own](own-code.md#a-loss-and-a-schedule) `loss(logits, targets)` to train on, as `file.py:loss`. Scores are
    always the plain cross-entropy."""
    loss_code: CodeHash | None = None
    """The hash of your own loss. It is filled in for you."""

    @field_validator("loss")
    @classmethod
    def _own_loss(cls, value: str | None) -> str | None:
        return None if value is None else built_in_or_own(value, ["none"])


class EvaluationSettings(Section):
    """The loss on each split. It is always measured before the first update and after the last."""

    every: Annotated[int, Field(ge=1, le=MOST_STEPS)] | Literal["epoch"] | None = None
    """Also evaluate after this many updates, or after each `epoch`. With a number, a run whose length is in epochs
    evaluates after each of those too."""
    windows: int = Field(8192, ge=1, le=MOST_WINDOWS)
    """The most windows scored in a split, evenly spaced."""
    overlap: bool = False
    """Choose among windows at every start. Otherwise they lie side by side, so that enough of them cover the whole
    validation split, and the training split gets no more of them than that."""
    rough_windows: int | None = Field(None, ge=1, le=MOST_WINDOWS)
    """A smaller cap for the losses that matter less: the training split's, and those before the first update."""
    predictions: bool = False
    """At each evaluation, show a validation window beside a token drawn from the model at each of its positions."""

    @field_validator("every", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a positive number of updates, 'epoch' or 'none'") from None


class AuditSettings(Section):
    """The range of every activation, measured after training."""

    windows: int = Field(64, ge=1, le=MOST_WINDOWS)
    """Inputs of each kind, at most: training windows, one token repeated, and random tokens."""


class CheckpointSettings(Section):
    """What is saved. None of these changes a run's id, weights or losses."""

    keep_state: bool | None = None
    """Keep the optimizer's state in the checkpoint, for `--from`. Unset: only in safetensors from `tinygpt train`."""
    keep_newest: int = Field(0, ge=0, le=1000)
    """Also keep a checkpoint from each of this many latest evaluations."""
    keep_best: bool = False
    """Also keep the checkpoint with the lowest validation loss."""
    save_seconds: float = Field(30.0, gt=0)
    """How often an unfinished run saves the state that it would resume from. A large or slow save stretches this."""


class GenerationSettings(Section):
    """The sample after training, and the defaults of `tinygpt sample`. None of these changes a run's id."""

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
    """The settings outside any table."""

    recipe: str = DEFAULT_RECIPE
    """The recipe that supplies the other settings: a built-in name or a TOML file."""
    seed: int = Field(17, ge=0, le=LARGEST_SEED)
    """The seed of the initial weights, the batches and dropout."""
    context: int = Field(64, ge=1, le=2**16)
    """Tokens that the model sees at once; at most 1,024 for the `leanexe` model."""
    engine: Literal["auto", "fused", "torch"] = "auto"
    """`auto` takes `fused` wherever it can train the run and is not slower."""
    device: Literal["cpu", "cuda", "mps", "auto"] = "cpu"
    """Where to train. `auto` takes a GPU if there is one, unless the run is on the `leanexe` kernel."""
    precision: Literal["float64", "float32", "bfloat16", "auto"] = "float32"
    """The arithmetic. `bfloat16` keeps float32 weights. `auto` takes it only where that is
    faster, and else `float32`."""
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    audit: AuditSettings = Field(default_factory=AuditSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    generation: GenerationSettings = Field(default_factory=GenerationSettings)

    def name_of(self, piece: str) -> str:
        """What one of the `PIECES` is set to, such as `gpt` or `idea.py:Net`."""
        return getattr(getattr(self, PIECES[piece].table), PIECES[piece].name) or ""

    def code_by_kind(self) -> dict[str, str | None]:
        """The hash of each piece of a user's own code, by the reference that names it."""
        return {self.name_of(piece): code for piece, code in self.own_code().items()}

    def own_code(self) -> dict[str, str | None]:
        """The hash of each of the `PIECES` that is a user's own code, by that name."""
        return {
            name: getattr(getattr(self, piece.table), piece.code)
            for name, piece in PIECES.items()
            if Reference.parse(self.name_of(name)).is_valid
        }
