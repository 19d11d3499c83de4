"""The reference page of the settings, from their classes: `python -m tinygpt.settings.reference > docs/settings.md`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tinygpt.settings.optimizer import ParameterGroup
from tinygpt.settings.run import Settings
from tinygpt.settings.section import Section, alternatives

_OPENING = """\
# Settings

<!-- Generated: python -m tinygpt.settings.reference > docs/settings.md -->

A run's settings come from its [recipe](recipes.md), then from files, then from `--set KEY=VALUE`, then from flags.
The defaults below apply where the recipe is silent; `tinygpt describe --recipe R` shows what it sets. `none` unsets a
number or a choice that may be unset.

All settings are part of a run's id, except `recipe`, the path in `data.tokenizer_file`, `[checkpoint]` and
`[generation]`.
"""
_NAMES = {int: "integer", float: "number", bool: "`true`, `false`", str: "text", tuple: "list", dict: "table"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def page() -> str:
    return "\n".join([_OPENING, *_section(Settings, "")])


def _section(section: type[Section], table: str) -> Iterator[str]:
    yield f"## `[{table}]`\n" if table else "## General\n"
    if section.__doc__:
        yield f"{section.__doc__}\n"
    yield "| Key | Values | Default | Meaning |\n|---|---|---|---|"
    inner = {}
    for name, info in section.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            inner[name] = info.annotation
            continue
        if ParameterGroup in get_args(info.annotation):
            inner[f"{table}.{name}.NAME"] = ParameterGroup
        default = "unset" if info.default is None else f"`{json.dumps(info.default)}`"
        meaning = " ".join(str(info.description).split())
        yield f"| `{table}{'.' if table else ''}{name}` | {_values(info)} | {default} | {meaning} |"
    yield ""
    for name, subsection in inner.items():
        yield from _section(subsection, name)


def _values(info: FieldInfo) -> str:
    kinds = [_kind(kind) for kind in alternatives(info.annotation) if kind is not type(None)]
    limits = [
        *info.metadata,
        *(limit for part in get_args(info.annotation) if get_origin(part) is Annotated for limit in _limits(part)),
    ]
    bounds = [
        f"{sign} {getattr(limit, name):,}" for name, sign in _BOUNDS.items() for limit in limits if hasattr(limit, name)
    ]
    return ", ".join([f"{kinds[0]} {' and '.join(bounds)}".strip(), *kinds[1:]])


def _limits(annotated: Any) -> list[Any]:
    return FieldInfo.from_annotation(annotated).metadata


def _kind(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    return _NAMES[get_origin(kind) or kind]


if __name__ == "__main__":
    print(page(), end="")
