"""The float64 kernel that trains, evaluates and audits the `leanexe` model."""

NUMERICS_VERSION = 1
"""Part of a run's id. Raise it with any change that moves a bit of any result of this kernel."""
