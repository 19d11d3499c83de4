"""Training a user's own code in a process of its own, and checking the model that comes of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from tinygpt.checkpoints.formats import read_checkpoint
from tinygpt.data.datasets import open_dataset
from tinygpt.data.reading.corpora import Corpus
from tinygpt.data.windows import every_start, some_starts, windows_at
from tinygpt.engines.interface import Engine, Floats, Tokens
from tinygpt.outcomes import Outcome, RunStatus
from tinygpt.own_code.inputs import check_inputs
from tinygpt.own_code.isolation import isolated
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, Rejected
from tinygpt.training.loop import run
from tinygpt.training.own_code import is_on_kernel, snapshots_and_options

_CHECKED_WINDOWS = 4


def run_isolated(settings: Settings, corpus: Corpus, tokens: Path | None, **options: Any) -> Outcome:
    """Like `run`, on the dataset in these files, and with a user's own code in a process of its own.

    Raises Rejected if their model, loaded afresh from its checkpoint, is not what was scored or can see the future.
    """
    outcome, scored = isolated(settings.code_by_kind(), _train, settings, corpus, tokens, **options)
    if scored and outcome.status == RunStatus.COMPLETED:
        isolated(settings.code_by_kind(), _check_checkpoint, outcome.files["checkpoint.safetensors"], scored)
    return cast(Outcome, outcome)


# The rest runs where the user's code does.


class _Scored(NamedTuple):
    """What a model gave for some validation windows as training left it, and which attributes training changed."""

    windows: Tokens
    logits: Floats
    changed: Sequence[str]


def _train(settings: Settings, corpus: Corpus, tokens: Path | None, **options: Any) -> tuple[Outcome, _Scored | None]:
    _check_inputs(settings)
    dataset, scored = open_dataset(corpus, settings, tokens), None

    def note_logits(engine: Engine) -> None:
        from tinygpt.own_code.attributes import saved_names

        nonlocal scored
        values = _CHECKED_WINDOWS * settings.context * dataset.tokenizer.vocabulary
        count = _CHECKED_WINDOWS if values < 2**24 else 2
        starts = some_starts(every_start(dataset.validation, settings.context), count)
        windows = windows_at(dataset.validation, np.resize(starts, count), settings.context)[:, 0]
        changed = [name for name in saved_names(engine.state()) if not name.startswith("optimizer")]
        scored = _Scored(windows, engine.logits(windows), changed)

    if settings.model.is_own or is_on_kernel(settings):
        options["on_trained"] = note_logits
    outcome = run(settings, dataset, **options)
    _check_inputs(settings, needs_all_files=True)
    return outcome, scored


def _check_inputs(settings: Settings, *, needs_all_files: bool = False) -> None:
    if code := settings.code_by_kind():
        snapshots, options = snapshots_and_options(settings)
        check_inputs(" with ".join(code), snapshots, options=options, needs_all_files=needs_all_files)


def _check_checkpoint(content: bytes, scored: _Scored) -> None:
    import torch

    from tinygpt.engines.fused.tracing.checks import gives_same_logits
    from tinygpt.models.build import restore_model
    from tinygpt.models.own.module import OwnModel
    from tinygpt.own_code.checks import check_trained

    checkpoint = read_checkpoint(content, "that was just trained")
    settings = checkpoint.settings
    try:
        model = restore_model(settings.model, checkpoint.tokenizer.vocabulary, settings.context, checkpoint.weights)
        windows = torch.tensor(scored.windows.astype(np.int64), device=settings.device)
        logits = torch.tensor(scored.logits)
        if is_on_kernel(settings):
            if not gives_same_logits(model, windows, logits):
                raise InputError(
                    f"{settings.model.kind}: on its trained weights, PyTorch gives other logits than the kernel that "
                    "trained and scored it. Set engine=torch."
                )
            logits = model(windows).detach()
        if isinstance(model, OwnModel):
            check_trained(model.wrapped.to(settings.device), windows, logits, scored.changed)
    except InputError as error:
        raise Rejected(str(error)) from None
