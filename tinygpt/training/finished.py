"""`--resume` on a run that has already finished: nothing is trained, and nothing is overwritten."""

import logging

from tinygpt.checkpoints.checkpoint import Checkpoint, weights_sha256
from tinygpt.checkpoints.reading import read_checkpoint
from tinygpt.checkpoints.writing import checkpoint_suffix
from tinygpt.data.datasets import Dataset
from tinygpt.models.registry import parameter_count
from tinygpt.outcomes import Metrics, Outcome, RunStatus
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError
from tinygpt.training.history import differences
from tinygpt.training.naming import describe_run
from tinygpt.training.output import Output
from tinygpt.training.parents import name_of

_log = logging.getLogger(__name__)


def finished_outcome(files: Output, settings: Settings, dataset: Dataset, parent: Checkpoint | None) -> Outcome | None:
    """Rebuild a finished run's outcome from its checkpoint, or return None if there is training left to do.

    Raises InputError if the checkpoint is another run's.
    """
    if files.saved_states() or not files.path.is_file():
        return None
    advice = "To give it more steps, use --from; to replace it, leave out --resume."
    found = read_checkpoint(files.path, files.name)
    recorded = found.settings
    if recorded.engine == "auto":  # the original's format does not say
        recorded = recorded.model_copy(update={"engine": settings.engine})
    then = describe_run(recorded, found.corpus_sha256, None) | {"parent": found.parent and found.parent.weights_sha256}
    now = describe_run(settings, dataset.corpus.sha256, None) | {"parent": parent and name_of(parent).weights_sha256}
    changes = differences(then, now)
    if changes or not found.loss_before or not found.loss_after:
        raise InputError(f"cannot resume {files.name}, which is another run and is finished: {changes}. {advice}")
    _log.warning("%s is already finished", files.name)
    metrics = Metrics(
        steps=found.steps,
        parameters=parameter_count(settings.model, dataset.tokenizer.vocabulary, settings.context),
        tokens_seen=found.tokens_seen,
        training_loss_before=found.loss_before.training,
        validation_loss_before=found.loss_before.validation,
        training_loss=found.loss_after.training,
        validation_loss=found.loss_after.validation,
        best_validation_loss=None,
        bits_per_byte=None,
        seconds=0.0,
    )
    content = {f"checkpoint{checkpoint_suffix(settings)}": files.path.read_bytes()}
    extra = {"already_finished": True, "weights_sha256": weights_sha256(found.weights)}
    return Outcome(RunStatus.COMPLETED, metrics, [], found.ranges, content, extra)
