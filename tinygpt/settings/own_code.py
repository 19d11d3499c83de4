"""The settings that may name a user's own code. That of `[model]` and `[optimizer]` also takes `options`."""

import json
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field, JsonValue, field_validator

from tinygpt.own_code.loading import Factory
from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.section import Section
from tinygpt.system.errors import did_you_mean

TABLES = ("model", "optimizer")


class Piece(NamedTuple):
    """A piece of a run that may be a user's own code: the table, and the two settings in it that stand for the code."""

    table: str
    name: str
    """The setting that names it, as `idea.py:Net`."""
    code: str
    """The setting that is filled in with its hash."""

    @property
    def name_key(self) -> str:
        return f"{self.table}.{self.name}"

    @property
    def code_key(self) -> str:
        return f"{self.table}.{self.code}"


PIECES = {
    "model": Piece("model", "kind", "code"),
    "optimizer": Piece("optimizer", "kind", "code"),
    "loss": Piece("training", "loss", "loss_code"),
    "schedule": Piece("optimizer", "schedule", "schedule_code"),
}
CODE_KEYS = tuple(piece.code_key for piece in PIECES.values())

Options = dict[str, JsonValue]
CodeHash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def built_in_or_own(value: object, built_in: Sequence[str]) -> str:
    """One of the built-in names, or a reference to a user's code, in its usual spelling. Raises ValueError."""
    text = str(value).strip()
    if text.lower() in built_in:
        return text.lower()
    if (reference := Reference.parse(text)).is_valid:
        return str(reference)
    if text.endswith(".py"):
        raise ValueError(f"should also name a class or function in that file, as in {text}:Name")
    names, hint = ", ".join(map(repr, built_in)), did_you_mean(text, built_in)
    raise ValueError(f"should be {names}, or your own code as 'file.py:Name' or 'package.module:Name'.{hint}")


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
        return built_in_or_own(value, cls.BUILT_IN)

    @field_validator("options")
    @classmethod
    def _usable_options(cls, options: Options) -> Options:
        if taken := [name for name in cls.PASSED if name in options]:
            raise ValueError(f"tinygpt passes {taken[0]} itself, from the run's settings. Remove that option")
        return options
