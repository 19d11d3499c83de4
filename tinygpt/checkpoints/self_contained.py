"""The safetensors checkpoint: the weights, with the settings, the tokenizer and the run's record in its metadata."""

from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from tinygpt.checkpoints.arrays import pack, unpack
from tinygpt.checkpoints.checkpoint import Checkpoint, Losses, Parent, Responses
from tinygpt.checkpoints.validation import Count, Schema, Sha256, check_version, check_weights, validated
from tinygpt.data.tokenizing.tokenizers import tokenizer_from_json
from tinygpt.models.registry import weight_shapes
from tinygpt.own_code.snapshots import Snapshot
from tinygpt.settings.identity import recorded_settings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

VERSION = 1


class _Header(Schema):
    format: Literal["tinygpt-checkpoint"]
    version: int


class _Description(Schema):
    settings: dict[str, Any]
    tokenizer: str
    run_id: str | None
    parent: Parent | None
    steps: Count
    tokens_seen: Count
    corpus_sha256: Sha256 | None
    corpus_bytes: Count | None
    training_tokens: Count | None
    loss_before: Losses | None
    loss_after: Losses | None
    ranges: dict[str, tuple[float, float]]
    code: dict[str, str] = Field({})
    responses: Responses | None = None


_FACTS = [name for name in _Description.model_fields if name not in ("settings", "tokenizer", "code", "responses")]


def encode(checkpoint: Checkpoint) -> bytes:
    facts = {name: getattr(checkpoint, name) for name in _FACTS}
    description = {
        "format": "tinygpt-checkpoint",
        "version": VERSION,
        "settings": recorded_settings(checkpoint.settings),
        **{name: asdict(fact) if isinstance(fact, Losses | Parent) else fact for name, fact in facts.items()},
        "tokenizer": checkpoint.tokenizer.to_json(),
    }
    if checkpoint.code:
        description["code"] = {table: snapshot.to_bytes().decode() for table, snapshot in checkpoint.code.items()}
    if checkpoint.responses:
        description["responses"] = asdict(checkpoint.responses)
    return pack(checkpoint.weights | checkpoint.state, description)


def decode(content: bytes) -> Checkpoint:
    arrays, saved = unpack(content)
    check_version(validated(_Header, saved).version, VERSION)
    description = validated(_Description, saved)
    settings = validated(Settings, description.settings, "settings")
    tokenizer = tokenizer_from_json(description.tokenizer)
    state = {name: array for name, array in arrays.items() if name.startswith(("optimizer/", "random/"))}
    weights = {name: array for name, array in arrays.items() if name not in state}
    if not settings.model.is_own:  # Only its code knows what a user's model holds, and reading runs none.
        check_weights(weights, weight_shapes(settings.model, tokenizer.vocabulary, settings.context))
    facts = {name: getattr(description, name) for name in _FACTS}
    code, responses = _code(description, settings), _responses(description, settings, tokenizer.vocabulary)
    return Checkpoint(settings, tokenizer, weights, state=state, code=code, responses=responses, **facts)


def _responses(description: _Description, settings: Settings, vocabulary: int) -> Responses | None:
    if found := description.responses:
        lengths, tokens = {*map(len, found.windows + found.summaries)}, {it for row in found.windows for it in row}
        fits = lengths == {settings.context} and len(found.windows) == len(found.summaries)
        if not (fits and settings.model.is_own and min(tokens) >= 0 and max(tokens) < vocabulary):
            raise InputError("its responses do not fit its model")
    return found


def _code(description: _Description, settings: Settings) -> dict[str, Snapshot]:
    code = {table: Snapshot.from_bytes(text.encode(errors="replace")) for table, text in description.code.items()}
    if {table: snapshot.sha256 for table, snapshot in code.items()} != settings.own_code():
        raise InputError("its code is missing, or does not match its hash")
    return code
