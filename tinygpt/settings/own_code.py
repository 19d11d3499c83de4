"""What `[model]` and `[optimizer]` share: their `kind` may name a user's own code, which takes `options`."""

import json
from typing import Annotated, ClassVar

from pydantic import Field, JsonValue, field_validator

from tinygpt.own_code.loading import Factory
from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.section import Section
from tinygpt.system.errors import did_you_mean

TABLES = ("model", "optimizer")

Options = dict[str, JsonValue]
CodeHash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class OwnCodeSection(Section):
    BUILT_IN: ClassVar[tuple[str, ...]]
    """The kinds that tinygpt has."""
    ALSO_APPLY: ClassVar[tuple[str, ...]] = ()
    """The settings that apply to every kind."""
    PASSED: ClassVar[tuple[str, ...]]
    """The keywords that tinygpt itself gives to a user's code."""

    kind: str
    options: Options = Field({})
    """The keyword arguments of [your own code](own-code.md). Each is a key of its own, such as `options.width`."""
    code: CodeHash | None = None
    """The hash of your own code, which stands for it in a run's id. It is filled in for you."""

    @property
    def is_own(self) -> bool:
        return self.kind not in self.BUILT_IN

    @property
    def factory(self) -> Factory:
        return Factory(self.kind, self.code, json.dumps(self.options))

    def ignores(self, name: str) -> bool:
        """Whether a key of this table, such as `width` or `options.gate`, is only for the other sort of kind."""
        return self.is_ignored(name, is_own=self.is_own)

    @classmethod
    def is_ignored(cls, name: str, *, is_own: bool) -> bool:
        name = name.partition(".")[0]
        if name in ("options", "code"):
            return not is_own
        return is_own and name not in ("kind", *cls.ALSO_APPLY)

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"options", "groups"}))

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, value: object) -> str:
        text = str(value).strip()
        if text.lower() in cls.BUILT_IN:
            return text.lower()
        if (reference := Reference.parse(text)).is_valid:
            return str(reference)
        if text.endswith(".py"):
            raise ValueError(f"should also name a class or function in that file, as in {text}:Name")
        names, hint = ", ".join(map(repr, cls.BUILT_IN)), did_you_mean(text, cls.BUILT_IN)
        raise ValueError(f"should be {names}, or your own code as 'file.py:Name' or 'package.module:Name'.{hint}")

    @field_validator("options")
    @classmethod
    def _usable_options(cls, options: Options) -> Options:
        if taken := [name for name in cls.PASSED if name in options]:
            raise ValueError(f"tinygpt passes {taken[0]} itself, from the run's settings. Remove that option")
        return options
