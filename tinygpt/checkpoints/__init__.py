"""The checkpoint formats."""
