"""The errors that a program may want to catch. They are defined in `system/errors.py`."""

from tinygpt.system.errors import DamageError, InputError, StoreError, TinyGPTError

__all__ = ["DamageError", "InputError", "StoreError", "TinyGPTError"]
