"""Reading and writing the JSON checkpoint format of jsmorph/leanexe, "the original trainer", key for key.

If the original's keys cannot describe a run, one more is added: `training.tinygpt`.
"""

import base64
import json
import math
import re
from dataclasses import asdict
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.checkpoints.arrays import pack, unpack
from tinygpt.checkpoints.checkpoint import Checkpoint, Losses, Parent
from tinygpt.checkpoints.validation import Count, Schema, Sha256, check_version, check_weights, validated
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer
from tinygpt.models.gpt.leanexe import from_leanexe, has_leanexe_shape, to_leanexe
from tinygpt.models.registry import weight_shapes
from tinygpt.settings.identity import recorded_settings
from tinygpt.settings.layers import Layer
from tinygpt.settings.resolve import resolve
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

FORMAT = "leanexe-tiny-gpt2-checkpoint-v1"
EXTENSION_VERSION = 1
LARGEST_FILE = 2 * 2**20
LONGEST_CONTEXT = 1024

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "muon": "Muon"}


class _Extension(Schema):
    version: int
    run_id: str | None = None
    parent: Parent | None = None
    tokens_seen: Count | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    state: str | None = None


class _Training(Schema):
    seed: Count = 17
    steps: Count = 0
    batch_size: Count = 128
    learning_rate: float = 1e-3
    corpus_sha256: Sha256 | None = None
    corpus_bytes: Count | None = None
    training_bytes: Count | None = None
    loss_before: Losses | None = None
    loss_after: Losses | None = None
    tinygpt: _Extension | None = None


class _Range(Schema):
    min: float
    max: float


def applies(settings: Settings) -> bool:
    """Whether a run's checkpoint is in this format."""
    is_original = settings.precision == "float64" and settings.data.tokenizer == "bytes" and not settings.own_code()
    return is_original and has_leanexe_shape(settings.model) and not settings.data.has_examples


def encode(checkpoint: Checkpoint) -> bytes:
    settings = checkpoint.settings
    training: dict[str, Any] = {
        "torch": _torch_version(),
        "dtype": "float64",
        "seed": settings.seed,
        "steps": checkpoint.steps,
        "batch_size": settings.training.batch_size,
        "learning_rate": settings.optimizer.learning_rate,
        "optimizer": _OPTIMIZERS[settings.optimizer.kind],
        "corpus_sha256": checkpoint.corpus_sha256,
        "corpus_bytes": checkpoint.corpus_bytes,
        "training_bytes": checkpoint.training_tokens,
        "loss_before": checkpoint.loss_before and asdict(checkpoint.loss_before),
        "loss_after": checkpoint.loss_after and asdict(checkpoint.loss_after),
    }
    if checkpoint.parent or checkpoint.state or not _is_implied(settings, training):
        training["tinygpt"] = {
            "version": EXTENSION_VERSION,
            "run_id": checkpoint.run_id,
            "parent": checkpoint.parent and asdict(checkpoint.parent),
            "tokens_seen": checkpoint.tokens_seen,
            "settings": recorded_settings(settings),
            "state": base64.b64encode(pack(checkpoint.state, {})).decode() if checkpoint.state else None,
        }
    windows = settings.audit.windows
    constant = "all" if windows >= 256 else windows
    scope = f"Sampled corpus windows, {constant} constant-byte windows, and {windows} seeded byte windows"
    document = {
        "format": FORMAT,
        "architecture": _architecture(settings.context),
        "training": training,
        "range_audit": {
            "scope": scope if checkpoint.ranges else "Not audited",
            "formal_certificate": False,
            "ranges": {name: {"min": low, "max": high} for name, (low, high) in checkpoint.ranges.items()},
        },
        "weights": {
            name: {"shape": list(tensor.shape), "bits": tensor.astype(">f8").tobytes().hex(" ", 8).upper().split()}
            for name, tensor in to_leanexe(checkpoint.weights).items()
        },
    }
    return (json.dumps(document, indent=2, allow_nan=False) + "\n").encode()


def decode(content: bytes) -> Checkpoint:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise InputError("it is neither valid JSON nor safetensors") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"it is JSON, but its format is not {FORMAT}")
    context = _context(document.get("architecture"))
    training = validated(_Training, document.get("training", {}), "training")
    extension = training.tinygpt or _Extension(version=EXTENSION_VERSION)
    check_version(extension.version, EXTENSION_VERSION)
    if extension.settings:
        settings = validated(Settings, extension.settings, "training.tinygpt.settings")
    else:
        settings = _implied_settings(context, training.model_dump())
    if not applies(settings) or settings.context != context:
        raise InputError("its settings are not those of its architecture")

    # Convert placeholder weights, to learn the names and shapes that this format should have.
    blank = {name: np.empty(shape) for name, shape in weight_shapes(settings.model, 256, context).items()}
    tensors = {name: _tensor(name, entry) for name, entry in _table(document, "weights").items()}
    check_weights(tensors, {name: tensor.shape for name, tensor in to_leanexe(blank).items()})
    audit = _table(_table(document, "range_audit"), "ranges")
    ranges = {name: validated(_Range, entry, f"range_audit.ranges.{name}") for name, entry in audit.items()}
    try:
        state = unpack(base64.b64decode(extension.state))[0] if extension.state else {}
    except ValueError:
        raise InputError("its optimizer state is damaged") from None
    return Checkpoint(
        settings,
        ByteTokenizer(),
        from_leanexe(tensors),
        run_id=extension.run_id,
        parent=extension.parent,
        steps=training.steps,
        tokens_seen=extension.tokens_seen or training.steps * training.batch_size * context,
        corpus_sha256=training.corpus_sha256,
        corpus_bytes=training.corpus_bytes,
        training_tokens=training.training_bytes,
        loss_before=training.loss_before,
        loss_after=training.loss_after,
        ranges={name: (found.min, found.max) for name, found in ranges.items()},
        state=state,
    )


def _architecture(context: int) -> dict[str, Any]:
    return {
        "context": context,
        "vocabulary": 256,
        "width": 4,
        "heads": 2,
        "head_width": 2,
        "feedforward_width": 8,
        "blocks": 1,
        "activation": "tanh-gelu",
        "epsilon": "1/100000",
        "pre_normalized": True,
        "qkv_bias": False,
        "attention_output_bias": True,
        "head_tied": False,
        "matrix_layout": "input-by-output, row-major",
    }


def _context(architecture: object) -> int:
    """Check a file's `architecture` against the only one that the format allows, and return its context."""
    if not isinstance(architecture, dict):
        raise InputError("it has no architecture")
    context = architecture.get("context")
    if type(context) is not int or not 1 <= context <= LONGEST_CONTEXT:
        raise InputError(f"architecture.context is not a whole number from 1 to {LONGEST_CONTEXT}")
    expected = _architecture(context)
    for key in [*expected, *architecture]:
        if key not in expected:
            raise InputError(f"its architecture has the unknown key {key[:80]!r}")
        if type(architecture.get(key)) is not type(expected[key]) or architecture[key] != expected[key]:
            raise InputError(f"architecture.{key} is not {json.dumps(expected[key])}")
    return context


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    table = document.get(key, {})
    if not isinstance(table, dict):
        raise InputError(f"its {key} is not a JSON object")
    return table


def _tensor(name: str, entry: object) -> NDArray[np.float64]:
    """Decode a tensor that is stored as a shape and a list of big-endian float64 values in hex."""
    match entry:
        case {"shape": [_] | [_, _] as shape, "bits": list(bits)} if (
            all(type(side) is int and side > 0 for side in shape)
            and math.prod(shape) == len(bits)
            and all(isinstance(value, str) and re.fullmatch("[0-9A-Fa-f]{16}", value) for value in bits)
        ):
            return np.frombuffer(bytes.fromhex("".join(bits)), ">f8").astype(np.float64).reshape(shape)
    raise InputError(f"tensor {name[:80]!r} is not a shape with 16 hex digits for each of its values")


def _implied_settings(context: int, training: dict[str, Any]) -> Settings:
    """The settings of a file without `training.tinygpt`: the `leanexe` recipe, with the values that it records."""
    values = {
        "context": context,
        "seed": training["seed"],
        "training.batch_size": training["batch_size"],
        "optimizer.learning_rate": training["learning_rate"],
    }
    return resolve([Layer(values | ({"training.steps": training["steps"]} if training["steps"] else {}))])


def _is_implied(settings: Settings, training: dict[str, Any]) -> bool:
    """Whether the original's own keys describe these settings in full."""
    if settings.optimizer.schedule != "constant":  # Its rate might be one that the original refuses.
        return False
    implied = _implied_settings(settings.context, training).model_copy(update={"engine": settings.engine})
    return recorded_settings(implied) == recorded_settings(settings)


@cache
def _torch_version() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None
