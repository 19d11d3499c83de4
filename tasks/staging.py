"""Putting what runs train on into the store."""

from pathlib import Path

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from tinygpt.store.store import Store
from tinygpt.store.texts import fetch_corpus, put_corpus, put_tokens
from tinygpt.sweeps.planning import Submission


@task(task_run_name="stage {name}", cache_policy=NO_CACHE, persist_result=False)
def stage_corpus(name: str, sha256: str, tokens: list[str], scratch: str, store: str) -> None:
    """Upload a corpus and its tokenized forms, unless the store has them."""
    opened, folder = Store(store), Path(scratch)
    corpus = fetch_corpus(opened, sha256, folder, name)
    put_corpus(opened, corpus)
    for tokenized in tokens:
        put_tokens(opened, tokenized, folder)
    get_run_logger().info("%s bytes, at %s/corpora/%s", f"{corpus.size:,}", store, sha256)


def stage_corpora(submission: Submission) -> None:
    tokens: dict[tuple[str, str], set[str]] = {}
    for group in submission.plan.configurations:
        tokens.setdefault((group.corpus, group.corpus_sha256), set()).update([group.tokens] if group.tokens else [])
    for (name, sha256), names in tokens.items():
        stage_corpus(name, sha256, sorted(names), str(submission.scratch), submission.store.url)
