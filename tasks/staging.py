"""Putting what runs train on into the store."""

from prefect import get_run_logger

from tinygpt.sweeps import staging
from tinygpt.sweeps.state import SweepState
from tinygpt.tasks.decorator import flow_task


@flow_task("stage {name}")
def stage_corpus(name: str, sha256: str, tokens: list[str], scratch: str, store: str) -> None:
    """Upload a corpus and its tokenized forms, unless the store has them."""
    size = staging.stage_corpus(name, sha256, tokens, scratch, store)
    get_run_logger().info("%s bytes, at %s/corpora/%s", f"{size:,}", store, sha256)


def stage_corpora(state: SweepState) -> None:
    """One task for each corpus and each validation text."""
    staging.stage_corpora(state, stage_corpus)
