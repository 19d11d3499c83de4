"""The keys of a sweep file's `[tune]` table, apart from its space."""

import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from tinygpt.settings.section import Section
from tinygpt.system.errors import InputError, did_you_mean

SPACE_EXAMPLE = 'space."optimizer.learning_rate" = { low = 1e-3, high = 0.1, log = true }'
DEFAULT_COST = 16
DEFAULT_RUNGS = (0.25, 1.0)
"""For a search that sets nothing but its space. At equal compute, TPE with these did best: see docs/benchmarks.md."""
MOST_TRIALS = 1000


class TuneOptions(Section):
    trials: int | None = Field(None, ge=1, le=MOST_TRIALS)
    """For each group. Unset: as many as cost `DEFAULT_COST` whole runs."""
    sampler: Literal["tpe", "quasi-random", "grid"] = "tpe"
    seeds_per_trial: int = Field(1, ge=1, le=100)
    rungs: tuple[Annotated[float, Field(gt=0, le=1, strict=True)], ...] = (1.0,)
    """Shares of the run's length. Only the better trials of one rung go on to the next."""

    @field_validator("rungs")
    @classmethod
    def _rising_to_one(cls, rungs: tuple[float, ...]) -> tuple[float, ...]:
        if not 1 <= len(rungs) <= 8 or rungs[-1] != 1 or sorted(set(rungs)) != list(rungs):
            raise ValueError("should be up to 8 rising shares that end in 1")
        return rungs

    def for_space(self, size: float) -> Self:
        """These options with `trials` and `rungs` filled in, for a space of this many combinations."""
        is_open = self.sampler == "tpe" and not self.trials and "rungs" not in self.model_fields_set
        rungs = DEFAULT_RUNGS if is_open and size > DEFAULT_COST else self.rungs
        trials = self.trials or min(MOST_TRIALS, round(DEFAULT_COST / rungs[0] / len(rungs)))
        return self.model_copy(update={"trials": trials, "rungs": rungs})

    def with_key(self, key: str, value: Any) -> Self:
        if key == "space":
            raise InputError(f"tune.space is a table, with lines such as {SPACE_EXAMPLE}")
        if key not in (known := type(self).model_fields):
            hint = did_you_mean(key, known) or f" It takes {', '.join(known)}, and lines such as {SPACE_EXAMPLE}."
            raise InputError(f"[tune] has no key {reprlib.repr(key)}.{hint}")
        try:
            return self.model_validate(self.model_dump(exclude_unset=True) | {key: value})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if key == "rungs":
                reason = "should be up to 8 rising shares of the run's length that end in 1, such as [0.25, 1]"
            raise InputError(f"tune.{key} is {reprlib.repr(value)}, but {reason}") from None
