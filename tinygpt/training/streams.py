"""Independent random streams from one seed."""

import hashlib


def stream_seed(seed: int, purpose: str) -> int:
    """Every bit of the seed counts, although PyTorch's CPU generator takes only 32."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little") >> 1
