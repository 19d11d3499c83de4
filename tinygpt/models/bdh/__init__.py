"""BDH, the Dragon Hatchling."""
