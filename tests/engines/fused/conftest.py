"""A text for the kernel's tests that needs no reference data."""

import numpy as np
import pytest

from tinygpt.engines.fused.twister import randint


@pytest.fixture(scope="session")
def text():
    """Random words from a short list, so that windows often begin alike, and then every byte. Read-only."""
    words = b"the then there a an and kernel keeps key lanes large last".split()
    return np.frombuffer(b" ".join(words[i] for i in randint(1, len(words), 1500)) + bytes(range(256)), np.uint8)
