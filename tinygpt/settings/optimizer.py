"""The `[optimizer]` table of settings."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tinygpt.settings.own_code import CodeHash, OwnCodeSection, built_in_or_own
from tinygpt.settings.section import MOST_STEPS, Section
from tinygpt.system.errors import Problems, did_you_mean

SCHEDULES = ("constant", "cosine", "linear", "exponential", "step", "noam")
OF_BUILT_IN_SCHEDULES = ("warmup_steps", "hold_share", "final_share", "decay_steps", "gamma")


class ParameterGroup(Section):
    """Parameters that the optimizer treats otherwise than the rest. Choose any NAME of letters, digits, `_` and `-`."""

    match: tuple[str, ...] = Field((), min_length=1)
    """Globs of parameter names, such as `["token", "blocks.*.qkv.*"]`. `tinygpt describe` lists the names."""
    rate: float = Field(1.0, ge=0)
    """A multiple of the rate that these would otherwise have."""
    weight_decay: float | None = Field(None, ge=0)
    """Their weight decay, whatever `optimizer.weight_decay` and `optimizer.decayed` say."""
    muon: bool | None = None
    """Under `muon`: whether they get Muon or AdamW, each at its own rate. Unset: hidden matrices get Muon."""

    @field_validator("match", mode="before")
    @classmethod
    def _one_glob(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    def has(self, parameter: str) -> bool:
        return any(fnmatchcase(parameter, glob) for glob in self.match)


class Treatment(NamedTuple):
    """How one parameter is updated."""

    rate: float
    """A multiple of the rate that the schedule gives. For Muon it includes the ratio of its peak rate to Adam's."""
    weight_decay: float
    uses_muon: bool


class RateFactors(NamedTuple):
    """What muP multiplies one parameter's rate by, under either rule."""

    adam: float = 1.0
    muon: float = 1.0


class OptimizerSettings(OwnCodeSection):
    """The update rule and its learning-rate schedule."""

    BUILT_IN = ("adam", "adamw", "muon")
    ALSO_APPLY = (
        "schedule",
        "schedule_code",
        "learning_rate",
        "warmup_steps",
        "hold_share",
        "final_share",
        "decay_steps",
        "gamma",
        "clip",
        "groups",
    )
    PASSED = ("lr",)

    kind: str = "adam"
    """`adam` adds the weight decay to the gradient, and `adamw` applies it to the weights. `muon` is Muon on the
    blocks' matrices and AdamW on the rest. [Your own](own-code.md), as `file.py:Name` or `package.module:Name`, takes
    `options`, the rate, its schedule, `clip` and `groups`."""
    schedule: str = "constant"
    """How the rate changes after the warm-up: `constant`, `cosine`, `linear`, `exponential`, `step` or `noam`. Or
    [your own](own-code.md#a-loss-and-a-schedule) `rate(step, steps)`, as `file.py:rate`, which replaces the warm-up
    too."""
    schedule_code: CodeHash | None = None
    """The hash of your own schedule. It is filled in for you."""
    learning_rate: float = Field(1e-3, gt=0)
    """The peak learning rate, below 1. Under `noam` it is a multiplier, and there or for your own optimizer of any
    size."""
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
    groups: dict[str, ParameterGroup] = Field({})
    """Parameters with a rate, a weight decay or an update rule of their own: see below."""

    @property
    def has_own_schedule(self) -> bool:
        return self.schedule not in SCHEDULES

    def group_of(self, name: str) -> ParameterGroup:
        """The group of the parameter with this name, or one that changes nothing."""
        return next((group for group in self.groups.values() if group.has(name)), ParameterGroup())

    def treatment(self, name: str, axes: int, is_hidden_matrix: bool, mup: Mapping[str, RateFactors]) -> Treatment:
        """What a parameter with this name and number of axes gets. Every engine follows this."""
        group = self.group_of(name)
        uses_muon = self.kind == "muon" and (is_hidden_matrix if group.muon is None else group.muon)
        usual_decay = self.weight_decay if self.decayed == "all" or axes > 1 else 0.0
        factors = mup.get(name, RateFactors())
        factor = factors.muon if uses_muon else factors.adam
        return Treatment(
            group.rate * (self.muon_learning_rate / self.learning_rate if uses_muon else 1.0) * factor,
            # An update takes rate × decay of each weight, and that share must not change with the width.
            (usual_decay if group.weight_decay is None else group.weight_decay) / factor,
            uses_muon,
        )

    def check_groups(self, axes: Mapping[str, int]) -> None:
        """Raise InputError unless the groups suit a model whose trained parameters have these names and axes."""
        problems, taken = Problems(), dict[str, str]()
        for label, group in self.groups.items():
            key, members = f"optimizer.groups.{label}", [name for name in axes if group.has(name)]
            for glob in group.match:
                if not any(fnmatchcase(name, glob) for name in axes):
                    names = ", ".join(list(axes)[:6]) + ", …" * (len(axes) > 6)
                    hint = did_you_mean(glob, list(axes)) or f" The model trains {names}."
                    problems.add(f"{key}.match has {glob!r}, which is the name of no parameter.{hint}")
            if shared := next((name for name in members if name in taken), None):
                problems.add(f"{shared} is in both {taken[shared]} and {key}. Narrow the match of one.")
            if group.muon and (vector := next((name for name in members if axes[name] < 2), None)):
                problems.add(f"{key}.muon is true, but {vector} is not a matrix. Narrow the match.")
            taken |= dict.fromkeys(members, key)
        problems.check()

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        for label, group in self.groups.items():
            if not group.match:
                raise ValueError(f'optimizer.groups.{label} needs a match, such as match = ["token*"]')
            if group.muon and self.kind != "muon":
                raise ValueError(f"optimizer.groups.{label}.muon = true needs optimizer.kind = 'muon'")
        return self

    @field_validator("schedule", mode="before")
    @classmethod
    def _known_schedule(cls, value: object) -> str:
        return built_in_or_own(value, SCHEDULES)

    @field_validator("learning_rate")
    @classmethod
    def _rate_below_one(cls, rate: float, info: ValidationInfo) -> float:
        if rate >= 1 and info.data.get("schedule") != "noam" and info.data.get("kind", "adam") in cls.BUILT_IN:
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
