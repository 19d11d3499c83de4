"""Which settings have no effect on a run, given its other settings. Varying one of them would train duplicates."""

from collections.abc import Callable, Sequence

from tinygpt.settings.identity import digest, identifying_settings
from tinygpt.settings.layers import flatten
from tinygpt.settings.own_code import TABLES
from tinygpt.settings.run import Settings

_FALLING = ("cosine", "linear")

# Each row: the settings, when they are ignored, and the setting that decides it.
_RULES: Sequence[tuple[Sequence[str], Callable[[Settings], bool], str]] = (
    (
        ["optimizer.muon_learning_rate", "optimizer.muon_momentum"],
        lambda it: it.optimizer.kind != "muon",
        "optimizer.kind",
    ),
    (
        ["optimizer.hold_share", "optimizer.final_share"],
        lambda it: it.optimizer.schedule not in _FALLING,
        "optimizer.schedule",
    ),
    (["optimizer.decay_steps"], lambda it: it.optimizer.schedule not in (*_FALLING, "step"), "optimizer.schedule"),
    (["optimizer.gamma"], lambda it: it.optimizer.schedule not in ("exponential", "step"), "optimizer.schedule"),
    (["optimizer.decayed"], lambda it: not it.optimizer.weight_decay, "optimizer.weight_decay"),
    (["model.rotary_base"], lambda it: it.model.kind == "gpt" and it.model.positions != "rotary", "model.positions"),
    (["model.position_std"], lambda it: it.model.positions == "rotary", "model.positions"),
    (["model.activation"], lambda it: it.model.feedforward != "mlp", "model.feedforward"),
    (["model.feedforward_ratio"], lambda it: it.model.feedforward == "linear", "model.feedforward"),
    (["model.dropout_on"], lambda it: not it.model.dropout, "model.dropout"),
    (["model.init_scale"], lambda it: it.model.init == "lecun", "model.init"),
    (["model.neuron_block"], lambda it: not it.model.active_neuron_blocks, "model.active_neuron_blocks"),
    (["data.vocabulary", "data.fit_bytes"], lambda it: it.data.tokenizer != "wordpiece", "data.tokenizer"),
    (["data.stripes"], lambda it: it.data.split != "interleaved", "data.split"),
)


def why_ignored(settings: Settings, key: str) -> str | None:
    """The key of the setting that leaves `key` without effect. None if it has an effect."""
    table, _, name = key.partition(".")
    if table in TABLES and getattr(settings, table).ignores(name):
        return f"{table}.kind"
    return next((cause for keys, applies, cause in _RULES if key in keys and applies(settings)), None)


def effect_of(settings: Settings) -> str:
    """A hash that is equal for settings that differ only in what they ignore."""
    values = flatten(identifying_settings(settings))
    return digest({key: value for key, value in values.items() if not why_ignored(settings, key)})
