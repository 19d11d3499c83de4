"""The base of every table of settings: frozen, closed to unknown keys, and lenient about how a value is typed."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

MOST_STEPS = 10**12


def alternatives(annotation: Any) -> list[Any]:
    """The plain types that an annotation allows: `int | None` gives int and NoneType."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


class Section(BaseModel):
    """One table of settings.

    A run's id leaves out settings that are at their default, so a released default must never change.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: object, info: ValidationInfo) -> object:
        """Accept values as people type them: choices in any letter case, numbers in quotes, and "none" for unset."""
        kinds = alternatives(cls.model_fields[str(info.field_name)].annotation)
        numeric = int in kinds or float in kinds
        if isinstance(value, bool) and numeric:
            raise ValueError("should be a number")
        if not isinstance(value, str):
            return value
        text = value.strip().lower()
        if str in kinds:
            return None if text == "none" and type(None) in kinds else value
        if any(get_origin(kind) is Literal and text in get_args(kind) for kind in kinds):
            return text
        if text == "none" and type(None) in kinds:  # TOML has no null
            return None
        if numeric and "e" in text:
            try:
                return float(text)
            except ValueError:
                return value
        return text
