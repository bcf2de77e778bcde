"""Looks up many integer keys at once: by a binary search, or by a hash index without probing."""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.integer]  # 64-bit integers

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_KEYS_AT_ONCE = 1 << 15  # so few that their slots stay in the CPU's cache


class HashIndex:
    """Maps keys to their indices. A slot holds one key's index, complemented after a collision."""

    def __init__(self, keys: Keys, slots_per_key: int) -> None:
        self._keys, self._bits = keys, (slots_per_key * len(keys)).bit_length()
        self._slots, displaced = np.full(1 << self._bits, len(keys) - 1, np.int32), []
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            own = self._slot_of(keys[start : start + _KEYS_AT_ONCE])
            indices = np.arange(start, start + len(own), dtype=np.int32)
            np.minimum.at(self._slots, own, indices)  # the first key keeps its slot
            losers = np.flatnonzero(self._slots.take(own) != indices) + start
            winners, _ = self.candidates(lost := keys.take(losers))
            self._slots[self._slot_of(lost)] = ~winners
            displaced.append(losers[lost != keys.take(winners)])  # not mere copies
        self._displaced = np.concatenate(displaced)
        if len(self._displaced):  # the keys whose slot another one has get a smaller index
            self._of_displaced: HashIndex = HashIndex(keys[self._displaced], slots_per_key=4)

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

    def find(self, wanted: Keys) -> tuple[Keys, Keys]:
        """Return what the function `find` does, in another order."""
        indices, has_collision = self.candidates(wanted)
        is_found = self._keys.take(indices) == wanted
        collided = np.flatnonzero(has_collision & ~is_found)
        if len(collided) and len(self._displaced):
            found, places = self._of_displaced.find(wanted[collided])
            is_found[collided[found]], indices[collided[found]] = True, self._displaced[places]
        hits = np.flatnonzero(is_found)
        return hits, indices.take(hits)


def find(keys: Keys, wanted: Keys) -> tuple[Keys, Keys]:
    """Return the positions in `wanted` of the keys that exist, and each one's index in `keys`."""
    if not len(keys):
        return wanted[:0], wanted[:0]
    # Searches in rising order stay in the processor's cache, and are several times faster.
    # A rough order will do, so a key's low bits give way to its position, which spares an argsort.
    bits = len(wanted).bit_length()
    rough = wanted >> max(0, int(keys[-1]).bit_length() + bits - 63)
    positions = np.sort(rough << bits | np.arange(len(wanted))) & ((1 << bits) - 1)
    wanted = wanted.take(positions)
    indices = np.searchsorted(keys, wanted)
    exists = keys.take(indices, mode="clip") == wanted
    return positions[exists], indices[exists]
