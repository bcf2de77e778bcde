"""A vectorised hash index without probing: the caller resolves the look-ups that collide."""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.integer]  # 64-bit integers

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class HashIndex:
    """Maps keys to their indices. A slot holds one key's index, complemented after a collision."""

    def __init__(self, keys: Keys, slots_per_key: int) -> None:
        self._bits = (slots_per_key * len(keys)).bit_length()
        self._slots, own = np.zeros(1 << self._bits, np.int32), self._slot_of(keys)
        indices = np.arange(len(keys), dtype=np.int32)
        self._slots[own[::-1].copy()] = indices[::-1].copy()  # the first key keeps its slot
        shared = own[self._slots.take(own) != indices]
        self._slots[shared] = ~self._slots[shared]

    def _slot_of(self, keys: Keys) -> Keys:
        hashes = keys.view(np.uint64) * _GOLDEN_RATIO
        hashes >>= np.uint64(64 - self._bits)
        return hashes.view(np.int64)

    def candidates(self, wanted: Keys) -> tuple[Keys, NDArray[np.bool_]]:
        """Return a candidate index for each wanted key, and whether its slot had a collision.

        The caller compares the key at that index. A mismatch without a collision means absence.
        """
        found = self._slots.take(self._slot_of(wanted))
        return (found ^ (found >> 31)).astype(np.int64), found < 0
