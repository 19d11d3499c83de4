"""What `make run` trains beats a table of byte pairs, and ends with a verdict on every group."""

from pathlib import Path

import numpy as np
import pytest

import tinygpt as package
from tests.conftest import ROOT
from tests.rigs.stores import table


def byte_pair_bits(corpus: Path):
    """Bits per byte of the last tenth, when each byte is predicted from the one before by the rest's counts."""
    text = np.frombuffer(corpus.read_bytes(), np.uint8)
    training, validation = np.split(text, [len(text) * 9 // 10])
    counts = np.full((256, 256), 0.01)
    np.add.at(counts, (training[:-1], training[1:]), 1)
    return -np.log2(counts / counts.sum(1, keepdims=True))[validation[:-1], validation[1:]].mean()


@pytest.mark.slow
def test_every_run_beats_the_table_and_every_verdict_is_decided(tinygpt, tmp_path):
    store = tmp_path / "tinygpt-store"
    tinygpt("sweep", ROOT / "deployments" / "sweeps" / "first.toml")
    for (sha256,), runs in table(store).group_by("corpus_sha256"):
        assert runs["bits_per_byte"].max() < byte_pair_bits(store / "corpora" / sha256) - 0.5
    assert package.results(store).compare()["verdict"].to_list().count("better") == 4
