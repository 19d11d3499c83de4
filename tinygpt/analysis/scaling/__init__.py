"""Scaling studies: how the loss falls as models and their training grow."""
