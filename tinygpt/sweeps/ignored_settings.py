"""Which settings have no effect on a run, given its other settings. Varying one of them would train duplicates."""

from collections.abc import Callable, Sequence

from tinygpt.settings.identity import digest, identifying_settings
from tinygpt.settings.layers import flatten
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


def ignored_settings(settings: Settings) -> dict[str, str]:
    """By the key of each setting that these ignore, the key of the setting that makes them do so."""
    return {key: cause for keys, applies, cause in _RULES if applies(settings) for key in keys}


def effect_of(settings: Settings) -> str:
    """A hash that is equal for settings that differ only in what they ignore."""
    ignored = ignored_settings(settings)
    values = flatten(identifying_settings(settings))
    return digest({key: value for key, value in values.items() if key not in ignored})
