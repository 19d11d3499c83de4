"""The `fused` engine: CPU kernels that run whole training steps in one call, with the same bits on every CPU.

`leanexe/` is the float64 kernel of the `leanexe` model, and `gpt/` the float32 kernel of every GPT. The files beside
them are what both use: the vector types, the compiler and the cache. docs/kernel.md explains the design.
"""
