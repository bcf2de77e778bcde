"""Measures how much of a held-out text also stands in the training text.

The training text is hashed in 64-byte spans that start every 16 bytes, and the held-out text in
spans that start at every byte. So any shared passage of 79 bytes or more is found. Whole lines
are looked up too, since shuffling lines or records breaks up the longer passages.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPAN_BYTES, _STEP_BYTES = 64, 16
_SHORTEST_LINE_BYTES = 30
HIGH_SHARE = 0.10
_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 2_000_000, 20_000
_FILTER_BITS = 24


class _HashSet:
    """A table of the hashes' top bits turns away most strangers before the slower search."""

    _SHIFT = np.uint64(64 - _FILTER_BITS)

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self.sorted, self.maybe = np.sort(hashes), np.zeros(1 << _FILTER_BITS, bool)
        self.maybe[self.sorted >> self._SHIFT] = True

    def find(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        """The indices of those `hashes` that are in the set."""
        candidates = np.flatnonzero(self.maybe[hashes >> self._SHIFT])
        places = np.minimum(np.searchsorted(self.sorted, hashes[candidates]), len(self.sorted) - 1)
        return np.asarray(candidates[self.sorted[places] == hashes[candidates]])


def shared_share(train: Path, held_out: Path) -> float:
    sample = b"".join(_sample(held_out))
    return max(_share_in_spans(train, sample), _share_in_lines(train, sample))


def _share_in_lines(train: Path, sample: bytes) -> float:
    lines = [line for line in sample.split(b"\n") if len(line.strip()) >= _SHORTEST_LINE_BYTES]
    unseen = set(lines)
    with train.open("rb") as file:
        while unseen and (block := file.read(1 << 20) + file.readline(1 << 20)):
            unseen.difference_update(block.split(b"\n"))
    return sum(len(line) + 1 for line in lines if line not in unseen) / max(1, len(sample))


def _share_in_spans(train: Path, sample: bytes) -> float:
    held_out = _span_hashes(sample, 1)
    wanted, shared = _HashSet(held_out), [held_out[:0]]
    with train.open("rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            hashes = _span_hashes(tail + block, _STEP_BYTES)
            shared.append(np.unique(hashes[wanted.find(hashes)]))
            tail = block[_STEP_BYTES - SPAN_BYTES :]
    starts = _HashSet(np.concatenate(shared)).find(held_out)
    covered = np.minimum(np.diff(starts, append=len(sample)), SPAN_BYTES).sum()
    return float(covered / max(1, len(sample)))


def _sample(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    step = max(_SAMPLE_BLOCK_BYTES, size * _SAMPLE_BLOCK_BYTES // _SAMPLE_BYTES)
    with path.open("rb") as file:
        for start in range(0, size, step):
            file.seek(start)
            yield file.read(_SAMPLE_BLOCK_BYTES)


def _span_hashes(content: bytes, step: int) -> NDArray[np.uint64]:
    count = max(0, (len(content) - SPAN_BYTES) // step + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(0, SPAN_BYTES if count else 0, 8):
        hashes ^= np.ndarray(count, "<u8", content, offset, (step,))
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
