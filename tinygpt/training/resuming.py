"""Continuing a run from the newest of its saved states that can be used."""

from collections.abc import Callable, Iterable

from tinygpt.outcomes import Outcome
from tinygpt.system.errors import InputError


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
