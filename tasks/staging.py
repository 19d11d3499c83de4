"""Putting what runs train on into the store."""

from pathlib import Path

from prefect import get_run_logger

from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_corpus, put_corpus, put_tokens
from tinygpt.sweeps.state import SweepState
from tinygpt.tasks.decorator import flow_task


@flow_task("stage {name}")
def stage_corpus(name: str, sha256: str, tokens: list[str], scratch: str, store: str) -> None:
    """Upload a corpus and its tokenized forms, unless the store has them."""
    opened, folder = Store(store), Path(scratch)
    corpus = fetch_corpus(opened, sha256, folder, name)
    put_corpus(opened, corpus)
    for tokenized in tokens:
        put_tokens(opened, tokenized, folder)
    get_run_logger().info("%s bytes, at %s/corpora/%s", f"{corpus.size:,}", store, sha256)


def stage_corpora(state: SweepState) -> None:
    """One task for each corpus that has not been staged yet, or that has a new tokenized form."""
    tokens: dict[tuple[str, str], set[str]] = {}
    for each in state.plan.configurations:
        if (each.corpus_sha256, each.tokens) not in state.staged:
            tokens.setdefault((each.corpus, each.corpus_sha256), set()).update([each.tokens] if each.tokens else [])
    for (name, sha256), names in tokens.items():
        stage_corpus(name, sha256, sorted(names), str(state.submission.corpora.scratch), state.store.url)
    state.staged |= {(each.corpus_sha256, each.tokens) for each in state.plan.configurations}
