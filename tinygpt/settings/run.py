"""Every setting of one run. A field's docstring is its entry in the reference page."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from tinygpt.settings.model import ModelSettings
from tinygpt.settings.section import Section
from tinygpt.system.urls import redacted

DEFAULT_RECIPE = "leanexe"
LARGEST_SEED = 2**63 - 1
MOST_STEPS = 10**12
MOST_WINDOWS = 2**24


class DataSettings(Section):
    """How a corpus becomes a training and a validation split of tokens."""

    tokenizer: Literal["bytes", "seen-bytes", "characters", "wordpiece", "file"] = "bytes"
    """All 256 bytes; the corpus's bytes in order of first appearance; its code points, sorted; WordPiece fitted to
    it; or `data.tokenizer_file`."""
    vocabulary: int = Field(1024, ge=1, le=2**21)
    """The size that `wordpiece` is fitted to. `seen-bytes` and `characters` take theirs from the corpus, and
    `tinygpt describe` assumes this one when it has no corpus."""
    encoding: str | None = None
    """For tokenizers of text, the encoding of a file that has no byte-order mark. Unset: UTF-8."""
    tokenizer_file: str | None = None
    """A JSON file of the `tokenizers` library, which replaces `data.tokenizer`. The corpus is then text, or a `.npy`
    array of that tokenizer's ids."""
    tokenizer_sha256: str | None = None
    """The hash of `data.tokenizer_file`, which stands for it in a run's id. It is filled in for you."""
    fit_bytes: int | None = Field(None, ge=2**16)
    """Fit `wordpiece`'s merges to about this many bytes, spread evenly over the corpus. That bounds the memory that
    fitting takes. Unset: all of it."""
    split: Literal["tail", "interleaved"] = "tail"
    """Validate on the end of the corpus, or on the end of each stripe."""
    training_share: float = Field(0.9, gt=0, lt=1)
    """The share of the corpus's bytes that trains."""
    stripes: int = Field(100, ge=1, le=10_000)
    """The number of stripes in an interleaved split."""

    @field_serializer("tokenizer_file")
    def _without_token(self, location: str | None) -> str | None:
        """Settings are stored and shown only as dumps, so a URL's token goes no further than this object."""
        return location and redacted(location)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name.strip())
        except (LookupError, ValueError):
            raise ValueError("should be a text encoding, such as utf-8, utf-16, cp1252 or gb18030") from None
        return codecs.lookup(name.strip()).name


class TrainingSettings(Section):
    """The run's length and its batches."""

    steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """The run's length in optimizer updates. With no length at all, a run is one epoch."""
    epochs: int | None = Field(None, ge=1, le=10**6)
    """The run's length in passes over the training split; replaces `steps`."""
    tokens: int | None = Field(None, ge=1, le=10**15)
    """The run's length in tokens, the same at every context; replaces `steps`. Rounded up to a whole update."""
    max_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """Stop after this many updates, without shortening the schedule."""
    epoch_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """The most updates that an epoch holds."""
    batch_size: int = Field(128, ge=1, le=MOST_WINDOWS)
    """Windows per update."""
    batches: Literal["random", "sequential"] = "random"
    """Windows from random starts, or side by side in the corpus's order."""
    streams: Literal["separate", "single"] = "separate"
    """`single` draws the initial weights and then the batches from one generator, which takes only the low 32 bits
    of the seed."""
    compile: bool = False
    """Compile the model's step with `torch.compile`. On a CPU that needs a C++ compiler."""


class OptimizerSettings(Section):
    """The update rule and its learning-rate schedule."""

    kind: Literal["adam", "adamw", "muon"] = "adam"
    """`adam` adds the weight decay to the gradient, and `adamw` applies it to the weights. `muon` is Muon on the
    blocks' matrices and AdamW on the rest."""
    schedule: Literal["constant", "cosine", "linear", "exponential", "step", "noam"] = "constant"
    """How the rate changes after the warm-up."""
    learning_rate: float = Field(1e-3, gt=0)
    """The peak learning rate, below 1. Under `noam` it is a multiplier, of any size."""
    warmup_steps: int = Field(0, ge=0, le=MOST_STEPS)
    """Updates over which the rate climbs to its peak."""
    hold_share: float = Field(0.0, ge=0, lt=1)
    """`cosine` and `linear`: the share of their span spent at the peak before they fall."""
    final_share: float = Field(0.0, ge=0, le=1)
    """`cosine` and `linear`: the rate that they end at, as a share of the peak."""
    decay_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    """`cosine` and `linear`: the update at which they end. `step`: the updates between drops. Unset: the run's
    length."""
    gamma: float | None = Field(None, gt=0, le=1)
    """The factor of each update under `exponential`, which needs it, and of each drop under `step` (unset: 0.1)."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of Adam's mean gradient."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of Adam's mean squared gradient."""
    epsilon: float = Field(1e-8, gt=0)
    """Added to Adam's denominator, outside the root."""
    weight_decay: float = Field(0.0, ge=0)
    """The strength of weight decay."""
    decayed: Literal["all", "matrices"] = "all"
    """The parameters that weight decay covers."""
    clip: float | None = Field(None, gt=0)
    """Scale the gradient down to this L2 norm where it is larger."""
    muon_learning_rate: float = Field(0.02, gt=0, lt=1)
    """Muon's peak rate. It follows the same schedule."""
    muon_momentum: float = Field(0.95, ge=0, lt=1)
    """Muon's Nesterov momentum."""

    @field_validator("learning_rate")
    @classmethod
    def _rate_below_one(cls, rate: float, info: ValidationInfo) -> float:
        if rate >= 1 and info.data.get("schedule") != "noam":
            raise ValueError("should be less than 1")
        return rate

    @model_validator(mode="after")
    def _schedule_fits(self) -> Self:
        if self.schedule == "exponential" and self.gamma is None:
            raise ValueError("the exponential schedule needs optimizer.gamma, such as 0.999")
        if self.schedule in ("cosine", "linear") and self.decay_steps and self.decay_steps <= self.warmup_steps:
            raise ValueError(
                f"optimizer.decay_steps ({self.decay_steps}) counts from the start, so it must exceed "
                f"optimizer.warmup_steps ({self.warmup_steps})"
            )
        return self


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
    """How often an unfinished run saves the state that it would resume from."""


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
