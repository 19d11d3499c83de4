"""What a plan records of each configuration so that it can be compared: its group, and the text that it is scored on.

Plans of different releases are pooled, and these are compared by equality. So the id's recipe and the wording are part
of the stored format.
"""

from tinygpt.data.datasets import BYTE_TOKENIZERS, Dataset
from tinygpt.data.reading.corpora import default_name
from tinygpt.data.splits import held_out_by
from tinygpt.data.windows import evaluated_starts
from tinygpt.settings.identity import digest, experiment_id
from tinygpt.settings.run import Settings
from tinygpt.store.records import ScoredText


def group_id_of(settings: Settings, corpus_sha256: str, numerics_version: int, origin: str | None) -> str:
    """`origin` is the fingerprint of the weights that the group starts from, or of the first run that it continues."""
    return digest([experiment_id(settings, corpus_sha256), numerics_version if settings.own_code() else None, origin])


def scored_text_of(settings: Settings, dataset: Dataset | None) -> ScoredText:
    data, evaluation = settings.data, settings.evaluation
    if dataset and data.tokenizer == "bpe":  # Settings do not name it: it may be a parent's, from another corpus.
        unit = f"per token of BPE {digest(dataset.tokenizer.to_json(), 8)}, which has {dataset.tokenizer.vocabulary}"
    elif data.tokenizer == "wordpiece":
        sample = f" in {data.fit_bytes:,} bytes" if data.fit_bytes else ""
        unit = f"per piece of the {data.vocabulary} fitted to its corpus{sample}"
    else:
        units = {"file": f"per token of {str(data.tokenizer_sha256)[:8]}", "characters": "per character"}
        unit = "per byte" if data.tokenizer in BYTE_TOKENIZERS else units.get(data.tokenizer, "per token")
    is_whole = dataset and evaluation.windows >= len(evaluated_starts(dataset.validation, settings))
    windows = f"up to {evaluation.windows:,} {'overlapping ' * evaluation.overlap}windows of {settings.context}"
    part = "" if data.validation_sha256 else held_out_by(data)
    return ScoredText(
        validation=default_name(data.validation or "validation") if data.validation_sha256 else None,
        part=dataset.examples.part if dataset and dataset.examples else part,
        unit=unit,
        windows="" if is_whole else windows,
    )
