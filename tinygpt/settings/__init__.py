"""Frozen, typed settings, layered from recipes, files and flags."""
