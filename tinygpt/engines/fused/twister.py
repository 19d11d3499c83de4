"""The random stream of PyTorch's CPU generator, drawn from NumPy's MT19937."""

import numpy as np
from numpy.typing import NDArray

WORDS = 624
TWO_OUTPUTS_FROM = 2**28


class Twister:
    """Gives the numbers that `torch.Generator().manual_seed(seed)` gives."""

    def __init__(self, seed: int) -> None:
        # RandomState has the classic seeding that PyTorch uses; MT19937(seed) hashes its seed instead.
        self._bits = np.random.MT19937(0)
        np.random.RandomState(self._bits).seed(seed & 0xFFFF_FFFF)

    def unit(self, size: int) -> NDArray[np.float64]:
        """As `Tensor.uniform_(0, 1)` in float64."""
        return (self._pairs(size).view(np.int64) & (2**53 - 1)) * 2.0**-53

    def uniform(self, bound: float, size: int) -> NDArray[np.float64]:
        """As `Tensor.uniform_(-bound, bound)` in float64."""
        # 2u − 1 is exact, so this rounds once, as PyTorch's fma(u, 2b, −b) does.
        return (2 * self.unit(size) - 1) * bound

    def randint(self, count: int, size: int) -> NDArray[np.int64]:
        """As `torch.randint(count, (size,))`."""
        drawn = self._pairs(size) if count >= TWO_OUTPUTS_FROM else self._bits.random_raw(size)
        drawn %= np.uint64(count)
        return drawn.view(np.int64)

    def state(self) -> NDArray[np.int64]:
        """The generator's 624 words, then the index of the next one."""
        state = self._bits.state["state"]
        return np.append(state["key"], state["pos"]).astype(np.int64)

    def restore(self, state: NDArray[np.int64]) -> None:
        if state.shape != (WORDS + 1,) or not 0 <= state[WORDS] <= WORDS:
            raise ValueError("not the state of an MT19937 generator")
        key = state[:WORDS].astype(np.uint32)
        self._bits.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": int(state[WORDS])}}

    def _pairs(self, size: int) -> NDArray[np.uint64]:
        outputs = self._bits.random_raw(2 * size)
        return outputs[0::2] << np.uint64(32) | outputs[1::2]


def randint(seed: int, count: int, size: int) -> NDArray[np.int64]:
    """As `torch.randint(count, (size,))` from a fresh generator."""
    return Twister(seed).randint(count, size)
