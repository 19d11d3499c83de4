"""A run's history so far, and its resume state: that history and the engine's arrays, with a checksum."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from tinygpt.checkpoints.arrays import pack, unpack
from tinygpt.checkpoints.checkpoint import Arrays, Losses
from tinygpt.checkpoints.validation import check_version
from tinygpt.outcomes import LossPoint, MetricPoint, Outcome
from tinygpt.settings.layers import flatten
from tinygpt.settings.own_code import CODE_KEYS
from tinygpt.system.errors import InputError

VERSION = 1

_CHECKSUM_BYTES = 32
_KEPT = "kept/"


class DamagedState(InputError):
    """Resume state that fails its checksum. An earlier one may still be good."""


@dataclass
class History:
    """All that the loop has counted and measured so far, and needs in order to resume."""

    step: int = 0
    tokens_seen: int = 0
    seconds: float = 0.0
    curve: list[LossPoint] = field(default_factory=list)
    metric_curves: list[MetricPoint] = field(default_factory=list)
    epoch_losses: list[float] = field(default_factory=list)
    epoch_sum: float = 0.0
    """The sum of the batch losses in the unfinished epoch."""
    predictions: dict[str, Any] | None = None
    """The latest decoded predictions, if `evaluation.predictions` is on."""
    optimizer_continued: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    kept: dict[str, bytes] = field(default_factory=dict)
    """The newest and the best checkpoints, by file name."""

    def evaluations(self) -> dict[int, Losses]:
        """The losses at each evaluation, by step."""
        training, validation = ([p for p in self.curve if p.split == split] for split in ("training", "validation"))
        return {t.step: Losses(t.loss, v.loss) for t, v in zip(training, validation, strict=True)}

    def is_evaluated(self) -> bool:
        """Whether the weights as they now are have been evaluated."""
        return bool(self.curve) and self.curve[-1][:2] == (self.step, "validation")

    def best(self) -> LossPoint | None:
        """The lowest validation loss after any update."""
        scored = (point for point in self.curve if point.split == "validation" and point.step > 0)
        return min(scored, key=lambda point: point.loss, default=None)


def pack_state(run: dict[str, Any], history: History, engine_state: Arrays) -> bytes:
    """Serialize a resume state. `run` comes from `describe_run`, and lets `unpack_state` refuse another run's state."""
    facts = {f.name: getattr(history, f.name) for f in fields(history) if f.name != "kept"}
    kept = {_KEPT + name: np.frombuffer(content, np.uint8) for name, content in history.kept.items()}
    content = pack(engine_state | kept, {"format": "tinygpt-state", "version": VERSION, "run": run, "history": facts})
    return content + hashlib.sha256(content).digest()


def run_of_state(state: bytes) -> dict[str, Any] | None:
    """The description of the run that saved this state; None if the state is damaged."""
    content = state[:-_CHECKSUM_BYTES]
    return unpack(content)[1]["run"] if hashlib.sha256(content).digest() == state[-_CHECKSUM_BYTES:] else None


def unpack_state(state: bytes, run: dict[str, Any]) -> tuple[History, Arrays]:
    """Read a resume state. Raises DamagedState if its checksum fails, and InputError if it is not of `run`."""
    content = state[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() != state[-_CHECKSUM_BYTES:]:
        raise DamagedState("the resume state is cut short or damaged")
    arrays, saved = unpack(content)
    check_version(saved["version"], VERSION)
    if changes := differences(saved["run"], run):
        raise InputError(f"the resume state is of another run: {changes}")
    history = History(**saved["history"])
    history.curve = [LossPoint(*point) for point in history.curve]
    history.metric_curves = [MetricPoint(*point) for point in history.metric_curves]
    for name in sorted(name for name in arrays if name.startswith(_KEPT)):
        history.kept[name.removeprefix(_KEPT)] = arrays.pop(name).tobytes()
    return history, arrays


def differences(then: dict[str, Any], now: dict[str, Any]) -> str:
    """What changed between two descriptions of a run; empty if nothing did."""
    then, now = flatten(then), flatten(now)
    return "; ".join(
        f"the {key} has changed"
        if key in ("corpus", "parent", *CODE_KEYS)
        else f"{key} was {then.get(key, 'at its default')} and is now {now.get(key, 'at its default')}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key) != now.get(key)
    )


def resume_newest(
    train: Callable[..., Outcome], states: Iterable[tuple[str, bytes]], on_unusable: Callable[[str, InputError], None]
) -> Outcome | None:
    """Call `train(resume=state)` with each named state in turn, until one is accepted. None if none is.

    `on_unusable` is told why a state was refused. It may raise, to stop instead of trying an older one.
    """
    for name, state in states:
        try:
            return train(resume=state)
        except InputError as error:
            on_unusable(name, error)
    return None
