"""The checks that both checkpoint formats apply to what they read."""

from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tinygpt.checkpoints.checkpoint import Arrays
from tinygpt.system.errors import InputError

Count = Annotated[int, Field(ge=0, le=2**63 - 1)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Schema(BaseModel):
    """The base of the models that validate a checkpoint's JSON. Keys that a later version adds are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], value: object, place: str = "") -> Model:
    """Validate `value` with a pydantic model, or raise InputError for its first mistake. `place` is its key."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        detail = error.errors()[0]
        where = ".".join(filter(None, [place, *map(str, detail["loc"])]))[:120]
        if detail["type"] == "extra_forbidden":
            raise InputError(f"it has {where}, which this version does not know. Upgrade tinygpt.") from None
        raise InputError(f"{where or 'its description'} is wrong: {detail['msg']}") from None


def check_version(found: object, newest: int) -> None:
    if found != newest:
        raise InputError(f"its format version is {found!r:.20}, and this tinygpt reads {newest}. Upgrade tinygpt.")


def check_weights(weights: Arrays, shapes: dict[str, tuple[int, ...]]) -> None:
    """Raise InputError unless the weights have exactly these names and shapes, and only finite floats."""
    if missing := sorted(shapes.keys() - weights.keys()):
        raise InputError(f"it lacks the tensor {missing[0]!r}")
    if unknown := sorted(weights.keys() - shapes.keys()):
        raise InputError(f"it has a tensor {unknown[0][:80]!r} that its model does not")
    for name, array in weights.items():
        if array.shape != shapes[name]:
            raise InputError(f"tensor {name} has shape {list(array.shape)}, not {list(shapes[name])}")
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise InputError(f"tensor {name} holds values that are not finite floating-point numbers")
