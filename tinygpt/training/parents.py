"""Starting a new run from a checkpoint: the settings that it inherits, and its weights, optimizer and streams."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tinygpt.checkpoints.checkpoint import Arrays, Checkpoint, Parent, weights_sha256
from tinygpt.data.fitting import load_tokenizer_file
from tinygpt.data.reading.corpora import Corpus
from tinygpt.engines.fused.twister import WORDS
from tinygpt.engines.interface import Engine
from tinygpt.engines.registry import ENGINES
from tinygpt.models.registry import model_spec, weight_shapes
from tinygpt.own_code.isolation import try_out
from tinygpt.own_code.snapshots import Reference
from tinygpt.settings.data import TASK_OPTIONS
from tinygpt.settings.identity import identifying_settings
from tinygpt.settings.layers import Layer, flatten
from tinygpt.settings.own_code import PIECES
from tinygpt.settings.resolve import LENGTHS, recipe_names, resolve
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, warn_once
from tinygpt.system.paths import file_sha256
from tinygpt.training.responses import restore_checked

_log = logging.getLogger(__name__)

_NOT_INHERITED = ("training.max_steps", "data.encoding", "data.tokenizer_file")
_OF_THE_MODEL = ("model.", "context", "data.tokenizer", "data.vocabulary")


def inherit(parent: Checkpoint, layers: Sequence[Layer], corpus: Corpus | None) -> Settings:
    """The parent's settings under the layers. If they choose a recipe, only its model, tokenizer and task stay."""
    values = flatten(parent.settings.model_dump(mode="json", exclude={"recipe"}))
    values = {key: value for key, value in values.items() if key not in LENGTHS or value is not None}
    values |= dict.fromkeys(_NOT_INHERITED) | {"data.tokenizer": parent.tokenizer.kind}
    if parent.settings.recipe in recipe_names():  # A checkpoint does not record these.
        kept = resolve([Layer({"recipe": parent.settings.recipe})]).checkpoint
        values |= flatten({"checkpoint": kept.model_dump()})
    # All of a kept state continues only on the engine that wrote it, so stay there unless that limits the settings.
    engine = ENGINES.get(parent.settings.engine)
    if not (parent.state and engine and engine.trains_everything):
        values["engine"] = "auto"
    chooses_recipe = [replace(it, values={"recipe": it.values["recipe"]}) for it in layers if "recipe" in it.values]
    if chooses_recipe:
        chosen, model = resolve(chooses_recipe), parent.settings.model
        if chosen.model.is_own and model.is_own:  # The user's files take the place of the stored code.
            del values["model.kind"], values["model.code"]
        elif chosen.model.kind != (kind := model.kind) and not model.is_own:
            raise InputError(f"the checkpoint is a {kind.upper()}, and recipe {chosen.recipe} is not. Leave it out.")
        values = {
            key: value for key, value in values.items() if key.startswith((*_OF_THE_MODEL, "data.kind", *TASK_OPTIONS))
        }
    for piece in parent.code:
        key = PIECES[piece].name_key
        kinds = [str(layer.values[key]) for layer in layers if key in layer.values]
        if not kinds and key in values:
            parent.allow_code(piece)
        elif kinds and Reference.parse(kinds[-1]).name != Reference.parse(parent.settings.name_of(piece)).name:
            values = {key: value for key, value in values.items() if not key.startswith(f"{piece}.options.")}
    if corpus and corpus.kind == "task" and corpus.sha256 != parent.corpus_sha256:  # They would override its own.
        given = {key for layer in layers for key in layer.values}
        for key in [it for it in values if it.startswith(tuple(f"{table}." for table in TASK_OPTIONS))]:
            if key not in given:
                warn_once(f"{key} was for the checkpoint's task, and is not kept for {corpus.name}. Set it to keep it")
            del values[key]
    settings = resolve([Layer(values, "--from"), *layers])
    if settings.data.tokenizer != parent.tokenizer.kind or (
        settings.data.tokenizer_file and load_tokenizer_file(settings.data).to_json() != parent.tokenizer.to_json()
    ):
        raise InputError("--from keeps the checkpoint's tokenizer. Leave data.tokenizer and data.tokenizer_file unset.")
    if parent.tokenizer.kind == "bpe" and settings.data.vocabulary != parent.settings.data.vocabulary:
        raise InputError("--from keeps the checkpoint's tokenizer. Leave data.vocabulary unset.")
    return settings if chooses_recipe else settings.model_copy(update={"recipe": parent.settings.recipe})


def check_fit(parent: Checkpoint, settings: Settings) -> None:
    """A shorter context fits: it takes the first rows of the position table."""
    if not settings.model.is_own and "position" in parent.weights and settings.context > parent.settings.context:
        raise InputError(
            f"the checkpoint has learned {parent.settings.context} positions, so context cannot be {settings.context}"
        )
    weights = model_spec(settings.model).for_context(parent.weights, settings.context)
    before, now = (flatten(identifying_settings(it).get("model", {}), "model.") for it in (parent.settings, settings))
    changed = ", ".join(key for key in before | now if before.get(key) != now.get(key) and "drop" not in key)
    shapes = weight_shapes(settings.model, parent.tokenizer.vocabulary, settings.context)
    if {name: array.shape for name, array in weights.items()} != shapes:
        raise InputError(
            f"the checkpoint's weights do not fit a model with another {changed or 'context'}. Leave that unset."
        )
    if parent.responses and parent.is_trusted and (model := parent.settings.model).code == settings.model.code:
        try_out({model.kind: model.code}, _check_stored_model, parent)
    if changed:
        _log.warning("the checkpoint's weights were trained with another %s, and may now compute otherwise", changed)


def _check_stored_model(parent: Checkpoint) -> None:
    restore_checked(parent, " To continue it as it is now, name its file in model.kind and leave out --trust-code.")


def check_unseen(parent: Checkpoint, settings: Settings, corpus: Corpus) -> None:
    """Refuse a run that would validate on a part of its corpus that the parent trained on."""
    then, now = parent.settings.data, settings.data
    if now.validation_sha256:
        return
    if corpus.sha256 != parent.corpus_sha256 and not then.kind == now.kind == "task":  # Tasks may share examples.
        files = (Path(it) for it in corpus.origins if os.path.isfile(it) and os.path.getsize(it) == parent.corpus_bytes)  # noqa: PTH113, PTH202
        if parent.corpus_sha256 in {file_sha256(file) for file in files}:
            raise InputError(
                f"the checkpoint trained on the bytes of {corpus.name} as they are saved, which split elsewhere than "
                "its text. Set data.format=bytes."
            )
        return
    if then.validation_sha256:
        raise InputError(
            "the checkpoint trained on all of this corpus, so no part of it can validate. Give --validation again."
        )
    keys = ["split", "stripes"] if then.split == "interleaved" else ["split"]
    changed = [key for key in keys if getattr(now, key) != getattr(then, key)]
    changed += ["training_share"] * (now.training_share < then.training_share)
    if changed:
        flags = " ".join(f"--set data.{key}={getattr(then, key)}" for key in changed)
        raise InputError(f"the checkpoint trained on text that would now validate. Keep its split, with {flags}.")


def name_of(parent: Checkpoint) -> Parent:
    return Parent(parent.run_id, weights_sha256(parent.weights))


def fingerprint(parent: Checkpoint) -> str:
    """A hash of all that a new run takes from a checkpoint."""
    arrays = weights_sha256(parent.weights | parent.state)
    return hashlib.sha256((arrays + parent.tokenizer.to_json()).encode()).hexdigest()


def start_from(parent: Checkpoint, engine: Engine, settings: Settings, *, is_same_text: bool = True) -> bool:
    """Load the weights, and what of the kept state fits. Returns whether the optimizer continues.

    `is_same_text` says that the run has its parent's training split.
    """
    engine.load_weights(dict(model_spec(settings.model).for_context(parent.weights, settings.context)))
    state = engine.state()

    def take(prefix: str) -> bool:
        kept, own = ({k: v for k, v in arrays.items() if k.startswith(prefix)} for arrays in (parent.state, state))
        if fits := {k: v.shape for k, v in kept.items()} == {k: v.shape for k, v in own.items()}:
            state.update(kept)
        return fits

    if not (settings.optimizer.is_own or parent.settings.optimizer.is_own):
        continued = take("optimizer/")
    elif continued := bool(parent.state) and _own_optimizer(settings) == _own_optimizer(parent.settings):
        # A fresh one may hold nothing yet, so its shapes say nothing.
        state |= {name: array for name, array in parent.state.items() if name.startswith("optimizer/")}
    if settings.seed == parent.settings.seed and not take("random/"):
        state |= batches_of_other_engine(parent.state, state)
    now, then = ((it.training.batches, it.context) for it in (settings, parent.settings))
    if "shuffled" in (now[0], then[0]) and (now != then or not is_same_text) and _PLACE in state:
        state[_PLACE] = np.zeros_like(state[_PLACE])  # A new order starts at its first window, or it would miss some.
    try:
        engine.restore(state)
    except ValueError as error:
        raise InputError(f"cannot continue from the checkpoint: {error}") from None
    if not continued:
        why = "does not fit these settings" if parent.state else "is not in the checkpoint"
        _log.warning("starting a fresh optimizer, since the state of the old one %s", why)
    return continued


def _own_optimizer(settings: Settings) -> list[object]:
    """What a user's optimizer must share with another to go on from its state, which includes all these."""
    optimizer = settings.optimizer
    return [Reference.parse(optimizer.kind).name, optimizer.code, optimizer.options, optimizer.groups]


_FUSED, _TORCH, _PLACE = "random/twister", "random/batches", "random/next_window"
_TORCH_GENERATOR = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", WORDS)])
"""How those bytes begin. `left` is one more than the number of words that are yet to be used."""


def batches_of_other_engine(theirs: Arrays, ours: Arrays) -> Arrays:
    """The entries that make `ours` go on with the batches of `theirs`. Empty if `theirs` has no such stream.

    Both engines draw from an MT19937 generator. The fused one saves its words and the index of the next, and the torch
    one the bytes of `torch.Generator.get_state()`.
    """
    if _TORCH in theirs and _FUSED in ours and theirs[_TORCH].nbytes >= _TORCH_GENERATOR.itemsize:
        [generator] = np.frombuffer(theirs[_TORCH].tobytes(), _TORCH_GENERATOR, 1)
        carried = {_FUSED: np.append(generator["words"].astype(np.int64), WORDS + 1 - int(generator["left"]))}
    elif _FUSED in theirs and _TORCH in ours and theirs[_FUSED].shape == (WORDS + 1,):
        carried, words, index = {_TORCH: ours[_TORCH].copy()}, theirs[_FUSED][:WORDS], theirs[_FUSED][WORDS:]
        generator = carried[_TORCH][: _TORCH_GENERATOR.itemsize].view(_TORCH_GENERATOR)
        generator["words"], generator["next"], generator["left"] = words, index, WORDS + 1 - index
    else:
        return {}
    if _PLACE in theirs and _PLACE in ours and theirs[_PLACE].shape == ours[_PLACE].shape:
        carried[_PLACE] = theirs[_PLACE]
    return carried
