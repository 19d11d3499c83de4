"""Drawing a task's examples, and checking what a user's function gives.

Whether an example trains or validates depends on a hash of its inputs alone. So no validation example occurs in
training, whatever options either side is drawn with.
"""

import inspect
import math
import reprlib
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.reading.tasks import Task, TaskCode
from tinygpt.data.synthetic import BUILT_IN_TASKS, Make
from tinygpt.data.tokenizing.tokenizers import LARGEST_VOCABULARY
from tinygpt.data.windows import UNSCORED, hashed
from tinygpt.own_code.inputs import check_inputs
from tinygpt.own_code.isolation import try_out
from tinygpt.own_code.loading import allow, definition, located_errors
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError, did_you_mean

VALIDATION_EXAMPLES = 1000

_AT_ONCE = 8192
_SPARE_CALLS = 200
"""Beyond those that a split's share of the examples should need. Where few are distinct, its share may be far off."""
_CALL = "It is called as make(rng, count, context, **options), and returns inputs and targets."


class _Request(NamedTuple):
    options: dict[str, Any]
    context: int
    wanted: int
    training_share: float
    is_held_out: bool


def draw(
    corpus: Corpus, task: Task, options: dict[str, Any], data: DataSettings, context: int, *, is_held_out: bool
) -> NDArray[np.int32]:
    """One split's examples, which may be narrower than the context. They are the same for every seed."""
    count = VALIDATION_EXAMPLES if is_held_out else data.examples
    request = _Request(options, context, count, data.training_share, is_held_out)
    if code := corpus.task_code:
        return cast(NDArray[np.int32], try_out({code.kind: allow(code.snapshot)}, _draw_own, code, request))
    if task.name not in BUILT_IN_TASKS:
        raise InputError(f"corpus {corpus.name} is a task whose stored code is never run. Name it again under corpora.")
    try:
        return _draw(BUILT_IN_TASKS[task.name], f"task {task.name}", request)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"task {task.name} at context {context}: {error}") from None


def _draw_own(code: TaskCode, request: _Request) -> NDArray[np.int32]:
    from tinygpt.own_code.building import loaded, seeded

    make = loaded(code.kind, code.snapshot.sha256)
    where = definition(make) or code.kind

    def drawn(wanted: int) -> NDArray[np.int32]:
        with seeded(int(request.is_held_out)), located_errors(where):
            return _draw(make, where, request._replace(wanted=wanted))

    few, examples = drawn(min(100, request.wanted)), drawn(request.wanted)
    if few.shape[2] > examples.shape[2] or not np.array_equal(widened(few, examples.shape[2]), examples[: len(few)]):
        raise InputError(f"{where}: it gives other examples when it is asked again. Draw from rng alone.")
    check_inputs(code.kind, [code.snapshot], "at the top of the file")
    return examples


def _draw(make: Make, where: str, request: _Request) -> NDArray[np.int32]:
    options, context, count, training_share, is_held_out = request
    _check_options(make, where, options)
    rng, blocks = np.random.default_rng(int(is_held_out)), list[NDArray[np.int32]]()
    share = max(0.01, 1 - training_share if is_held_out else training_share)
    for _ in range(_SPARE_CALLS + math.ceil(count / share / _AT_ONCE)):
        block = _checked(make(rng, _AT_ONCE, context, **options), where, context)
        blocks.append(block[(_places(block) >= training_share) == is_held_out])
        if sum(map(len, blocks)) >= count:
            break
    if not any(map(len, blocks)):
        raise InputError(
            f"{where}: it has too few distinct examples to leave any to {'validate' if is_held_out else 'train'} on. "
            "Make the task larger, or change data.training_share."
        )
    width = max(it.shape[2] for it in blocks)
    return np.concatenate([widened(it, width) for it in blocks])[:count]


def widened(examples: NDArray[Any], width: int) -> NDArray[Any]:
    """The examples, filled up with token 0, of which nothing is scored."""
    filled = np.full((len(examples), 2, width), [[0], [UNSCORED]], examples.dtype)
    filled[..., : examples.shape[2]] = examples
    return filled


def _places(examples: NDArray[np.int32]) -> NDArray[np.float64]:
    """A number from 0 to 1 for each, from the inputs up to its last scored target. The rest bear on no score."""
    counts = np.maximum.accumulate(examples[:, 1, ::-1] != UNSCORED, axis=1)[:, ::-1]
    factors = hashed(np.arange(1, examples.shape[2] + 1, dtype=np.uint64))
    sums = ((examples[:, 0].astype(np.uint64) + np.uint64(1)) * counts * factors).sum(1)
    return (hashed(sums) >> np.uint64(11)) / 2.0**53


def _check_options(make: Make, where: str, options: dict[str, Any]) -> None:
    signature = inspect.signature(make)
    names = list(signature.parameters)[3:]
    try:
        signature.bind(None, 0, 0, **options)
    except TypeError as error:
        if names and (unknown := [it for it in options if it not in names]):
            hint = did_you_mean(unknown[0], names) or f" Its options are {', '.join(names)}."
            raise InputError(f"{where} has no option {unknown[0]!r}.{hint}") from None
        raise InputError(f"{where}: {error}. {_CALL}") from None


def _checked(made: Any, where: str, context: int) -> NDArray[np.int32]:
    """What a task's function returned, as examples. Those with nothing scored are left out."""

    def mistake(text: str) -> InputError:
        return InputError(f"{where}: {text}")

    if not (isinstance(made, tuple | list) and len(made) == 2):
        raise mistake(f"it returns {reprlib.repr(made)}. {_CALL}")
    inputs, targets = map(np.asarray, made)
    if inputs.ndim != 2 or inputs.shape != targets.shape or not inputs.size:
        raise mistake(f"its inputs are {inputs.shape} and its targets {targets.shape}. Make both (count, context).")
    if inputs.shape[1] > context:
        raise mistake(f"its examples have {inputs.shape[1]:,} tokens, but the context is {context}. Raise context.")
    if inputs.dtype.kind not in "iu" or targets.dtype.kind not in "iu":
        raise mistake(f"its inputs are {inputs.dtype} and its targets {targets.dtype}. Make both integers.")
    if not (is_scored := targets != UNSCORED).any():
        raise mistake(f"all its targets are {UNSCORED}, so nothing is scored. Put each answer among them.")
    for name, tokens in (("inputs", inputs), ("targets", targets[is_scored])):
        if not 0 <= tokens.min() <= tokens.max() < LARGEST_VOCABULARY:
            raise mistake(
                f"its {name} go from {tokens.min()} to {tokens.max()}. Keep tokens from 0 to "
                f"{LARGEST_VOCABULARY - 1:,}, and mark a target that is not scored with {UNSCORED}."
            )
    if (targets == inputs)[is_scored].all():
        raise mistake(
            "each scored target is the input at the same position, which the model has just read. Move the targets "
            "one position earlier: nothing shifts them later."
        )
    return np.stack([inputs, targets], axis=1, dtype=np.int32, casting="unsafe").compress(is_scored.any(1), axis=0)
