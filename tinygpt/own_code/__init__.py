"""Users' own code. All here works on plain PyTorch objects and plain values, and knows nothing of settings.

- What identifies it: `snapshots` of its source, and the `inputs` that it reads.
- Running it: `loading` a snapshot, in `isolation`, and `building` its `model` or `optimizer` with their `attributes`.
- Finding out what it does: `checks`, which may suggest `adapters`, and its `sizes`, which come from
  `measuring` and `tracing` it.
"""
