"""Starting a new run from a checkpoint: the settings that it inherits, and its weights, optimizer and streams."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from tinygpt.checkpoints.checkpoint import Checkpoint, Parent, weights_sha256
from tinygpt.data.fitting import load_tokenizer_file
from tinygpt.engines.interface import Engine
from tinygpt.engines.registry import ENGINES
from tinygpt.engines.streams import batches_of_other_engine
from tinygpt.models.registry import weight_shapes
from tinygpt.settings.layers import Layer, flatten
from tinygpt.settings.resolve import recipe_names, resolve
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError

_log = logging.getLogger(__name__)

_LENGTHS = ("training.steps", "training.epochs", "training.tokens")
_NOT_INHERITED = ("training.max_steps", "data.encoding", "data.tokenizer_file")
_OF_THE_MODEL = ("model.", "context", "data.tokenizer", "data.vocabulary")


def inherit(parent: Checkpoint, layers: Sequence[Layer]) -> Settings:
    """The parent's settings under the layers. If they choose a recipe, only the parent's model and tokenizer stay."""
    values = flatten(parent.settings.model_dump(mode="json", exclude={"recipe"}))
    values = {key: value for key, value in values.items() if key not in _LENGTHS or value is not None}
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
        if (chosen := resolve(chooses_recipe)).model.kind != (kind := parent.settings.model.kind):
            raise InputError(f"the checkpoint is a {kind.upper()}, and recipe {chosen.recipe} is not. Leave it out.")
        values = {key: value for key, value in values.items() if key.startswith(_OF_THE_MODEL)}
    settings = resolve([Layer(values, "--from"), *layers])
    if settings.data.tokenizer != parent.tokenizer.kind or (
        settings.data.tokenizer_file and load_tokenizer_file(settings.data).to_json() != parent.tokenizer.to_json()
    ):
        raise InputError("--from keeps the checkpoint's tokenizer. Leave data.tokenizer and data.tokenizer_file unset.")
    return settings if chooses_recipe else settings.model_copy(update={"recipe": parent.settings.recipe})


def check_fit(parent: Checkpoint, settings: Settings) -> None:
    """A shorter context fits: it takes the first rows of the position table."""
    if "position" in parent.weights and settings.context > parent.settings.context:
        raise InputError(
            f"the checkpoint has learned {parent.settings.context} positions, so context cannot be {settings.context}"
        )
    vocabulary = parent.tokenizer.vocabulary
    old, new = (weight_shapes(model, vocabulary, settings.context) for model in (parent.settings.model, settings.model))
    before = parent.settings.model.model_dump()
    changed = ", ".join(f"model.{key}" for key, value in settings.model if value != before[key] and "drop" not in key)
    if old != new:
        raise InputError(f"the checkpoint's weights do not fit a model with another {changed}. Leave that unset.")
    if changed:
        _log.warning("the checkpoint's weights were trained with another %s, and may now compute otherwise", changed)


def name_of(parent: Checkpoint) -> Parent:
    return Parent(parent.run_id, weights_sha256(parent.weights))


def fingerprint(parent: Checkpoint) -> str:
    """A hash of all that a new run takes from a checkpoint."""
    arrays = weights_sha256(parent.weights | parent.state)
    return hashlib.sha256((arrays + parent.tokenizer.to_json()).encode()).hexdigest()


def start_from(parent: Checkpoint, engine: Engine, settings: Settings) -> bool:
    """Load the weights, and what of the kept state fits. Returns whether the optimizer continues."""
    if "position" in parent.weights:
        parent = replace(parent, weights=parent.weights | {"position": parent.weights["position"][: settings.context]})
    engine.load_weights(parent.weights)
    state = engine.state()

    def take(prefix: str) -> bool:
        kept, own = ({k: v for k, v in arrays.items() if k.startswith(prefix)} for arrays in (parent.state, state))
        if fits := {k: v.shape for k, v in kept.items()} == {k: v.shape for k, v in own.items()}:
            state.update(kept)
        return fits

    continued = take("optimizer/")
    if settings.seed == parent.settings.seed and not take("random/"):
        state |= batches_of_other_engine(parent.state, state)
    try:
        engine.restore(state)
    except ValueError as error:
        raise InputError(f"cannot continue from the checkpoint: {error}") from None
    if not continued:
        why = "does not fit these settings" if parent.state else "is not in the checkpoint"
        _log.warning("starting a fresh optimizer, since the state of the old one %s", why)
    return continued
