"""The files that runs are made from, besides their settings. `verify` checks them, and `prune` keeps those in use."""

from tinygpt.store.records import Configuration, RunRecord

INPUT_FOLDERS = ("corpora", "tokens", "parents")
"""Every file in these is named by its hash."""


def inputs_of(user: Configuration | RunRecord) -> set[str]:
    """What a run needs in the store, each as the first two parts of a key."""
    keys = {f"corpora/{user.corpus_sha256}"}
    keys |= {f"tokens/{user.tokens}"} if user.tokens else set()
    keys |= {f"parents/{user.parent.sha256}"} if user.parent else set()
    return keys
