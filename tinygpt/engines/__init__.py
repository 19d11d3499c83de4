"""The engines, which do the arithmetic of training. `registry.py` lists them."""
