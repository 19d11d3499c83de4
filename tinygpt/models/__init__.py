"""The configurable GPT, and BDH."""
