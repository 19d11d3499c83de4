"""Corpora, tokenizers, splits and batches."""
