"""One run: its checks, the training loop, evaluation, resuming, and the audit of activation ranges."""
