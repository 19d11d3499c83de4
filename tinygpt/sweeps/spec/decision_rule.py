"""How a sweep is judged: its baseline, metric and margin, and whether it adds seeds until every verdict is in."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from tinygpt.analysis.grouping.conditions import as_list
from tinygpt.analysis.grouping.metrics import is_accuracy
from tinygpt.analysis.verdicts.comparison import DEFAULT_MARGIN, DecisionRule, check_options
from tinygpt.settings.layers import flatten
from tinygpt.system.errors import InputError, Problems
from tinygpt.system.urls import redacted_values

RULE_KEYS = ("until_decided", "max_seeds", "baseline", "metric", "margin", "maximize")

_TYPES: dict[str, tuple[Any, str]] = {
    "until_decided": (bool, "true or false"),
    "max_seeds": (int, "a whole number, such as 32"),
    "baseline": (list[str], 'KEY=VALUE in quotes, such as "context=4"'),
    "metric": (str, 'a name in quotes, such as "bits_per_byte"'),
    "maximize": (bool, "true or false"),
    "margin": (Annotated[float, Field(allow_inf_nan=False)], f"a number, such as {DEFAULT_MARGIN}"),
}


@dataclass(frozen=True)
class RuleValue:
    value: Any
    """None if it is unset, or was refused."""
    where: str
    """A prefix for a message about it: the file and the line."""
    is_refused: bool = False


def read_rule_value(key: str, written: Any) -> Any:
    """The value of one of `RULE_KEYS`, from a file, a flag or a flow's parameter. None unsets it."""
    if written == [] or (isinstance(written, str) and written.strip().lower() == "none"):
        return None
    kind, expected = _TYPES[key]
    value = written.strip() if isinstance(written, str) and key != "metric" else written
    if key == "baseline" and isinstance(value, Mapping):
        value = as_list(flatten(value))
    elif key == "baseline" and isinstance(value, str):
        value = [written]
    with suppress(ValidationError):
        if kind is bool or not isinstance(value, bool):  # Pydantic would take true for 1.
            return TypeAdapter(kind).validate_python(redacted_values(value) if key == "baseline" else value)
    raise InputError(f"{key} is {reprlib.repr(written)}, but should be {expected}")


def decision_rule(given: Mapping[str, RuleValue], problems: Problems) -> DecisionRule | None:
    """The rule that the values of `RULE_KEYS` make. None if they leave everything at its default."""
    values = {key: it.value for key, it in given.items() if it.value is not None}
    mentioned = values.keys() | {key for key, it in given.items() if it.is_refused}
    if values.get("until_decided") and "max_seeds" not in mentioned:
        problems.add(f"{given['until_decided'].where}until_decided needs a limit. Give max_seeds (--max-seeds N).")
    if "max_seeds" in values and "until_decided" not in mentioned:
        problems.add(f"{given['max_seeds'].where}max_seeds goes with until_decided (--until-decided). Add that.")
    if values.get("maximize") and "metric" not in mentioned:
        problems.add(f"{given['maximize'].where}maximize needs a metric, since the default is a loss. Name one.")
    if values.get("maximize") == is_accuracy(values.get("metric")):  # It changes nothing, and so no id.
        del values["maximize"]
    wanted = RULE_KEYS[1:] if values.get("until_decided") else RULE_KEYS[2:]
    fields = {key: values[key] for key in wanted if key in values}
    return DecisionRule(**fields) if fields else None


def check_rule(
    given: Mapping[str, RuleValue], planned: Sequence[Mapping[str, Any]], logged: Collection[str], problems: Problems
) -> None:
    """Note what `compare` would refuse. `planned` has each configuration's values on the sweep's axes."""
    for key in ("baseline", "metric", "margin"):
        if key in given and given[key].value is not None and (planned or key != "baseline"):
            try:
                check_options(planned, logged=logged, **{key: given[key].value})
            except InputError as error:  # These name the flags of `compare`. Here the value may come from anywhere.
                problems.found += [given[key].where + problem.replace(f"--{key}", key) for problem in error.problems]
