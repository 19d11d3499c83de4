"""The GPT. Its variants are all settings."""
