"""The keys of a sweep file's `[tune]` table, apart from its space."""

import logging
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from tinygpt.settings.data import SPLIT_KEYS
from tinygpt.settings.identity import is_identifying
from tinygpt.settings.resolve import LENGTHS, kinds_of
from tinygpt.settings.run import Settings
from tinygpt.settings.section import Section
from tinygpt.store.records import Range, Space
from tinygpt.sweeps.spec.axes import Axes, where_in_space
from tinygpt.system.errors import InputError, Problems, did_you_mean, reason_of

SPACE_EXAMPLE = 'space."optimizer.learning_rate" = { low = 1e-3, high = 0.1, log = true }'
DEFAULT_COST = 16
DEFAULT_RUNGS = (0.25, 1.0)
"""For a search that sets nothing but its space. At equal compute, TPE with these did best: see docs/statistics.md."""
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
            reason = reason_of(error.errors()[0])
            if key == "rungs":
                reason = "should be up to 8 rising shares of the run's length that end in 1, such as [0.25, 1]"
            raise InputError(f"tune.{key} is {reprlib.repr(value)}, but {reason}") from None


_FORMS = "Give a range, such as { low = 1e-3, high = 0.1, log = true }, or a list of choices."
_MOST_COMBINATIONS = 32
_OF_SCORING = ("evaluation.", "audit.", *SPLIT_KEYS, "data.validation")

_log = logging.getLogger(__name__)


def read_space(axes: Axes, problems: Problems) -> Space:
    """The space of a sweep or an arm. An entry with a mistake is noted and left out."""
    space: Space = {}
    for key, entry in axes.space.items():
        with problems.gather(where_in_space(axes.layers[entry.layer], key)):
            if key in axes.grid:
                raise InputError(f"{key} is both an axis and tuned. Keep it in [grid] or in tune.space.")
            if not is_identifying(key) or key in ("seed", "engine", "device"):
                raise InputError(f"{key} cannot be tuned. Remove it from tune.space.")
            if key.startswith(_OF_SCORING):
                raise InputError(f"{key} decides what is scored, so tuning it would find the easiest test. Remove it.")
            if key in LENGTHS:
                _log.warning("%s is tuned, so groups may end up unequally long, and longer runs tend to win", key)
            space[key] = _range(key, entry.values) if isinstance(entry.values, dict) else _choices(key, entry.values)
    return space


def _choices(key: str, written: Any) -> list[Any]:
    if not isinstance(written, list | tuple | range):
        raise InputError(f"the space of {key} is {reprlib.repr(written)}. {_FORMS}")
    if not written:
        raise InputError(f"the space of {key} is empty. {_FORMS}")
    return list({repr(choice): choice for choice in written}.values())


def _range(key: str, written: Mapping[str, Any]) -> Range:
    if lacking := [end for end in ("low", "high") if end not in written]:
        raise InputError(f"the range of {key} has no {' and no '.join(lacking)}. {_FORMS}")
    # The type of a user's own option is not known, so there it is that of the two ends.
    kinds = kinds_of(key) or [type(written[end]) for end in ("low", "high")]
    if int not in kinds and float not in kinds:
        raise InputError(f"{key} is not a number, so it has no range. List its choices in brackets.")
    kind = float if float in kinds else int
    low, high = (_part(key, end, written[end], kind) for end in ("low", "high"))
    log = _part(key, "log", written.get("log", False), bool)
    if low >= high:
        fix = "Swap low and high." if low > high else "Widen it, or set the value outside [tune]."
        raise InputError(f"the range of {key} is {'backward' if low > high else 'empty'}: {low} to {high}. {fix}")
    if log and low <= 0:
        raise InputError(f"the range of {key} has log = true, so low must be above 0, and it is {low}")
    return Range(low=low, high=high, log=log)


def _part(key: str, part: str, written: Any, kind: type) -> Any:
    try:
        value: Any = TypeAdapter(kind).validate_python(written)
        if (kind is bool or not isinstance(written, bool)) and math.isfinite(value):
            return value
    except (ValidationError, OverflowError):
        pass
    expected = {int: "a whole number", float: "a number", bool: "true or false"}[kind]
    raise InputError(f"the range of {key} has {part} = {reprlib.repr(written)}, which should be {expected}")


def extremes(entry: Range | list[Any]) -> list[Any]:
    """The values that stand for an entry when it is checked: every choice, or a range's ends.

    Of whole numbers also the second, which shows up a setting that must be a multiple of something.
    """
    if isinstance(entry, list):
        return entry
    return list(dict.fromkeys([entry.low, entry.high, *([entry.low + 1] if isinstance(entry.low, int) else [])]))


def checked_examples(space: Space, settings_with: Callable[[Mapping[str, Any]], Settings]) -> list[Settings]:
    """Valid settings that between them have each of the space's `extremes`.

    Raises InputError for a value that is valid beside none of the other entries' values.
    """
    values = {key: extremes(entry) for key, entry in space.items()}
    examples, problems = [], Problems()

    def combinations(fixed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        free = [key for key in values if key not in fixed]
        for combination in islice(product(*(values[key] for key in free)), _MOST_COMBINATIONS):
            yield dict(zip(free, combination, strict=True)) | dict(fixed)

    for key, value in ((key, value) for key, its in values.items() for value in its):
        errors = []
        for combination in combinations({key: value}):
            try:
                examples.append(settings_with(combination))
                break
            except InputError as error:
                errors.append(set(error.problems))
        else:
            entry = space[key]
            is_inside = isinstance(entry, Range) and entry.low < value < entry.high
            advice = f". A range has every whole number, so list the choices of {key}." if is_inside else ""
            problems.found += [problem + advice for problem in sorted(set.intersection(*errors) or errors[0])]
    problems.check()
    return examples
