"""Shortening a run for an early rung. It keeps its whole schedule, since a run that is cut off midway misleads."""

from tinygpt.settings.run import Settings
from tinygpt.training.schedules import run_length


def shortened(settings: Settings, share: float, training_tokens: int) -> Settings:
    """The settings of a run that is `share` as long, with the same shape of learning-rate curve."""
    if share == 1:
        return settings

    def scaled(steps: int | None) -> int | None:
        return steps and max(1, round(share * steps))

    steps, old = scaled(run_length(settings, training_tokens).schedule), settings.optimizer
    training = {"steps": steps, "epochs": None, "tokens": None, "max_steps": scaled(settings.training.max_steps)}
    warmup, decay = scaled(old.warmup_steps) or 0, scaled(old.decay_steps)
    optimizer = {
        "warmup_steps": warmup,
        "decay_steps": decay and max(decay, warmup + 1) if old.schedule != "step" else decay,
        # Rounded, since the last digit of a power differs between systems.
        "gamma": float(f"{old.gamma ** (1 / share):.10g}")
        if old.gamma and old.schedule == "exponential"
        else old.gamma,
    }
    return settings.model_copy(
        update={
            "training": settings.training.model_copy(update=training),
            "optimizer": old.model_copy(update=optimizer),
        }
    )
