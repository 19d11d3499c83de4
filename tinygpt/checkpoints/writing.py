"""Choosing a checkpoint's format, and serializing it."""

from tinygpt.checkpoints import leanexe_json, self_contained
from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.settings.run import Settings


def checkpoint_suffix(settings: Settings) -> str:
    return ".json" if leanexe_json.applies(settings) else ".safetensors"


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    """Serialize a checkpoint in the format that its settings call for.

    The same checkpoint always gives the same bytes.
    """
    return (leanexe_json.encode if leanexe_json.applies(checkpoint.settings) else self_contained.encode)(checkpoint)
