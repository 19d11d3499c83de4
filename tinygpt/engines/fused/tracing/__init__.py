"""Tracing a PyTorch module into a program for the kernel, and the engine that trains it. Start at `recorder.py`.

This is the one part of the fused engine that imports PyTorch.
"""
