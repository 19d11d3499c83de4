"""The fused CPU kernel: the `leanexe` model's training, evaluation and audit, with the same bits on every CPU."""

# Part of a run's identity. Raise it with any change that moves a bit of any result.
NUMERICS_VERSION = 1
