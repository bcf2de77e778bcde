"""Measures how much of a held-out text also occurs in a training text.

`overlap_fraction` reads the training text. A `Sketch` is a bounded sample of its hashes, from which
the same fraction is estimated once the text is gone. Both look for shared 64-byte spans, and for
shared whole lines, since shuffling lines or records breaks up the longer passages.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

WARNING_FRACTION = 0.10  # warn if at least this much of a held-out text is in a training text
SKETCH_SIZE = 1 << 15  # hashes of spans, and as many of lines
_SPAN_BYTES, _MIN_LINE_BYTES = 64, 30
# With training spans this far apart, any shared passage of 64 + 15 bytes is found.
_TRAIN_STRIDE_BYTES = 16
_SAMPLE_BYTES, _SKETCH_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 2_000_000, 20_000_000, 20_000
_MIN_SAMPLE_BYTES = 100_000  # of each of several held-out texts
_BLOCK_BYTES = 1 << 16  # small enough for its hashes to stay in the CPU's cache
_MIN_SAMPLED_HASHES, _MIN_MATCHES = 30, 4
_FILTER_BITS = 24
_MULTIPLIER, _MAX_HASH = np.uint64(0x9E3779B97F4A7C15), np.uint64(2**64 - 1)


def overlap_fraction(train: Path, held_out: Path | bytes) -> float:
    """Return the fraction of the held-out text's bytes that also occur in the training text."""
    return overlap_fractions(train, [held_out])[0]


def overlap_fractions(train: Path, held_out: Sequence[Path | bytes]) -> list[float]:
    """Return the `overlap_fraction` of each held-out text, at the cost of about one."""
    size = max(_MIN_SAMPLE_BYTES, _SAMPLE_BYTES // len(held_out))
    samples = [b"".join(_sample_blocks(each, size)) for each in held_out]
    shared = map(max, _bytes_in_spans(train, samples), _bytes_in_lines(train, samples))
    return [count / max(1, len(sample)) for count, sample in zip(shared, samples, strict=True)]


@dataclass(frozen=True)
class Sketch:
    """The smallest hashes of a text's spans and lines (a bottom-k MinHash sketch).

    Each array is sorted, and holds every hash of the text up to its last element. Run folders
    store these arrays, so the hash functions must never change.
    """

    spans: Hashes
    lines: Hashes

    @staticmethod
    def of(path: Path, size: int = SKETCH_SIZE) -> "Sketch":
        spans, lines, tail = _BottomK(size), _BottomK(size), b""
        for block in _line_blocks(path):
            spans.add(_span_hashes(tail + block))
            lines.add(_line_hashes(_long_lines(block)))
            tail = (tail + block)[1 - _SPAN_BYTES :]
        return Sketch(spans.smallest(), lines.smallest())

    def truncated(self, size: int) -> "Sketch":
        return Sketch(self.spans[:size], self.lines[:size])

    def overlap(self, held_out: bytes) -> float | None:
        """Estimate the fraction of `held_out` that also occurs in the sketched text.

        Returns None if the sketch is too sparse for a text this short.
        """
        blocks = list(_sample_blocks(held_out, _SKETCH_SAMPLE_BYTES))
        spans = np.concatenate([h[h <= self.spans[-1]] for h in map(_span_hashes, blocks)])
        matches = int(_is_in(spans, self.spans).sum())
        fraction = matches / max(1, len(spans))
        if len(spans) < _MIN_SAMPLED_HASHES and self.spans[-1] < _MAX_HASH:
            # A few spans cannot rule a leak out, but they show one if they all match.
            return fraction if matches == len(spans) >= _MIN_MATCHES else None
        lines = _long_lines(b"".join(blocks))
        hashes, sizes = _line_hashes(lines), np.array([len(line) + 1 for line in lines])
        sampled = hashes <= self.lines[-1]
        if sampled.sum() >= (_MIN_SAMPLED_HASHES if self.lines[-1] < _MAX_HASH else 1):
            shared = np.average(_is_in(hashes[sampled], self.lines), weights=sizes[sampled])
            fraction = max(fraction, float(shared * sizes.sum() / sum(map(len, blocks))))
        return min(1.0, fraction)


class _BottomK:
    """Collects the `size` smallest distinct hashes of a stream."""

    def __init__(self, size: int) -> None:
        # While this largest value is kept, the result is known to hold all of the stream's hashes.
        self._kept: Hashes = np.array([_MAX_HASH])
        self._size = size
        self._pending: list[Hashes] = []
        self._pending_count = 0

    def add(self, hashes: Hashes) -> None:
        self._pending.append(hashes[hashes < self._kept[-1]])
        self._pending_count += len(self._pending[-1])
        if self._pending_count > self._size:
            self.smallest()

    def smallest(self) -> Hashes:
        merged: Hashes = np.sort(np.concatenate([self._kept, *self._pending]))
        is_first = np.append(True, merged[1:] != merged[:-1])
        self._kept = np.asarray(merged[is_first][: self._size], np.uint64)
        self._pending, self._pending_count = [], 0
        return self._kept


class _HashSet:
    """A set of hashes, with a table of their top bits that rejects most others before a search."""

    _SHIFT = np.uint64(64 - _FILTER_BITS)

    def __init__(self, hashes: Hashes) -> None:
        self._sorted, self._filter = np.sort(hashes), np.zeros(1 << _FILTER_BITS, bool)
        self._filter[self._sorted >> self._SHIFT] = True

    def find(self, hashes: Hashes) -> NDArray[np.intp]:
        """Return the indices of those `hashes` that are in the set."""
        candidates = np.flatnonzero(self._filter[hashes >> self._SHIFT])
        return np.asarray(candidates[_is_in(hashes[candidates], self._sorted)])


def _is_in(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    indices = np.minimum(np.searchsorted(sorted_hashes, hashes), len(sorted_hashes) - 1)
    return np.asarray(sorted_hashes[indices] == hashes)


def _bytes_in_lines(train: Path, samples: list[bytes]) -> list[int]:
    lines = [_long_lines(sample) for sample in samples]
    unseen = set(chain.from_iterable(lines))
    for block in _line_blocks(train):
        if not unseen:
            break
        unseen.difference_update(block.split(b"\n"))
    return [sum(len(line) + 1 for line in each if line not in unseen) for each in lines]


def _bytes_in_spans(train: Path, samples: list[bytes]) -> list[int]:
    held_out = [_strided_span_hashes(sample, 1) for sample in samples]
    wanted, shared = _HashSet(np.concatenate(held_out)), [held_out[0][:0]]
    with train.open("rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            hashes = _strided_span_hashes(tail + block, _TRAIN_STRIDE_BYTES)
            shared.append(np.unique(hashes[wanted.find(hashes)]))
            tail = block[_TRAIN_STRIDE_BYTES - _SPAN_BYTES :]
    found = _HashSet(np.concatenate(shared))
    return [
        int(np.minimum(np.diff(found.find(hashes), append=len(sample)), _SPAN_BYTES).sum())
        for hashes, sample in zip(held_out, samples, strict=True)
    ]


def _line_blocks(path: Path) -> Iterator[bytes]:
    """Yield the file in blocks that end with a whole line, unless that line is over 1 MiB."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(1 << 20):
            yield block


def _sample_blocks(text: Path | bytes, sample_bytes: int) -> Iterator[bytes]:
    """Yield evenly spaced blocks of about `sample_bytes` in all, or the whole of a shorter text."""
    with io.BytesIO(text) if isinstance(text, bytes) else text.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        step = max(_SAMPLE_BLOCK_BYTES, size * _SAMPLE_BLOCK_BYTES // sample_bytes)
        for start in range(0, max(1, size), step):
            file.seek(start)
            yield file.read(_SAMPLE_BLOCK_BYTES)


def _long_lines(content: bytes) -> list[bytes]:
    return [line for line in content.split(b"\n") if len(line.strip()) >= _MIN_LINE_BYTES]


def _line_hashes(lines: list[bytes]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))


def _span_hashes(content: bytes) -> Hashes:
    """Hash the span that starts at each byte, by joining the hashes of 8, 16 and 32 bytes."""
    if len(content) < _SPAN_BYTES:
        return np.zeros(0, np.uint64)
    hashes: Hashes = np.ndarray(len(content) - 7, "<u8", content, 0, (1,)) * _MULTIPLIER
    hashes ^= hashes >> np.uint64(29)
    for width, multiplier in (8, 0xBF58476D1CE4E5B9), (16, 0x94D049BB133111EB), (32, _MULTIPLIER):
        joined = hashes[:-width] * np.uint64(multiplier)
        joined += hashes[width:]
        hashes = joined
    return hashes


def _strided_span_hashes(content: bytes, stride: int) -> Hashes:
    """Hash the span that starts every `stride` bytes, without work on the spans in between."""
    count = max(0, (len(content) - _SPAN_BYTES) // stride + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(0, _SPAN_BYTES if count else 0, 8):
        hashes ^= np.ndarray(count, "<u8", content, offset, (stride,))
        hashes *= _MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes
