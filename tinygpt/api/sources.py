"""Moved to `tinygpt.training.sources`."""

from tinygpt.training.sources import fetch as fetch
