"""Finds held-out text that also occurs in a training text, and warns of it.

The check looks for shared 64-byte spans, and for shared whole lines, since shuffling lines or
records breaks up the longer passages. It reads the training text where that is at hand. Otherwise
it estimates the same fraction from a `Sketch`, a bounded sample of the same hashes.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from heldout.data import named
from heldout.data.cache import cached_bytes, sample_blocks
from heldout.data.settings import DataSettings
from heldout.data.texts import Split, Tables, split_texts
from heldout.support import schema
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256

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


def overlaps_with(train: Split, held_out: Mapping[str, Split]) -> dict[str, float]:
    """Return the fraction of each held-out text's bytes that also occur in `train`."""
    paths = [each.path for each in held_out.values()]
    found = _cached_fractions(train.sha256, lambda: train.path, paths)
    return dict(zip(held_out, found, strict=True))


def warn_of_leaks(splits: Mapping[str, Split]) -> None:
    """Warn of each held-out split that has leaked into the training split.

    Named sources are checked one by one, because a small one's leak would be lost in the whole.
    """
    for name in (each for each in splits if each != "train"):
        held_out = {f"{name} text of {k}": v for k, v in splits[name].by_source.items()}
        held_out = held_out or {f"{name} text": splits[name]}
        for part, fraction in overlaps_with(splits["train"], held_out).items():
            if fraction >= WARNING_FRACTION:
                log.warning(
                    f"{fraction:.0%} of the {part} also occurs in the training text, so its "
                    "perplexity rewards memorising. Remove the duplicates."
                )


@dataclass(frozen=True)
class TrainingText:
    """One text that a run's weights were trained on, which may be gone by now."""

    origin: str | None  # the ancestor or member that trained on it; None for the run itself
    sha256: str | None = None  # None if nothing is known of the text, as for a pretrained model
    data: Mapping[str, Any] | None = None  # the data settings that it was read with
    sketch: "Sketch | None" = None
    tables: Tables | None = None  # how its tables were read

    def inherited_from(self, run: str) -> "TrainingText":
        """Return one of that run's texts as its descendants know it."""
        return replace(self, origin=self.origin or run)

    def overlap(self, held_out: bytes) -> float | None:
        """Return the fraction of `held_out` that also occurs in this text, or None if unknown."""
        if self.sketch and (fraction := self.sketch.overlap(held_out)) is not None:
            return fraction
        if self.sha256 and self.data:
            with suppress(HeldoutError, OSError):
                return _cached_fractions(self.sha256, self.read_again, [held_out])[0]
        return None

    def read_again(self) -> Path:
        """Return the text from its source, without a download, or raise HeldoutError."""
        data = schema.build(DataSettings, self.data or {}, "data.")
        for each in data.named_sources().values() or [data]:
            is_named = each.name in named.CORPORA
            is_local = named.is_downloaded(each.name) if is_named else each.path != "-"
            require(is_local and Path(each.dataset or ".").exists(), "The source is not local.")
        was_disabled, log.disabled = log.disabled, True  # its notices were for the run that trained
        try:
            train = split_texts(data, self.tables)["train"]
        finally:
            log.disabled = was_disabled
        require(train.sha256 == self.sha256, "The source has changed.")
        return train.path


@dataclass(frozen=True)
class Leak:
    """A training text that holds much of a held-out text, or that could not be checked."""

    origin: str | None  # as in TrainingText
    fraction: float | None  # of the held-out text; None if unknown
    part: str | None = None  # the held-out text's named source, if the fraction is of that alone

    def share_of(self, text: str) -> str:
        """Return a phrase such as "40% of the source code in this text"."""
        return f"{self.fraction:.0%} of {f'the source {self.part} in ' if self.part else ''}{text}"

    @property
    def source(self) -> str:
        return f"the training text of {self.origin}" if self.origin else "the training text"


def leaks_into(
    held_out: bytes, source_ends: Mapping[str, int], texts: Iterable[TrainingText]
) -> list[Leak]:
    """Return the leaks into `held_out`, whose named sources end at these byte offsets."""
    leaks, spans = [], list(pairwise([0, *source_ends.values()]))
    for text in texts:
        fraction = text.overlap(held_out)
        if fraction is None or fraction >= WARNING_FRACTION:
            leaks.append(Leak(text.origin, fraction))
        elif text.sketch:  # a small source's leak is lost in the whole, yet spoils its own result
            for part, (start, end) in zip(source_ends, spans, strict=True):
                if (fraction := text.sketch.overlap(held_out[start:end]) or 0) >= WARNING_FRACTION:
                    leaks.append(Leak(text.origin, fraction, part))
    return leaks


def fractions(train: Path, held_out: Sequence[Path | bytes]) -> list[float]:
    """Return the fraction of each held-out text that `train` has too, at the cost of about one."""
    size = max(_MIN_SAMPLE_BYTES, _SAMPLE_BYTES // len(held_out))
    samples = [b"".join(sample_blocks(each, size, _SAMPLE_BLOCK_BYTES)) for each in held_out]
    shared = map(max, _bytes_in_spans(train, samples), _bytes_in_lines(train, samples))
    return [count / max(1, len(sample)) for count, sample in zip(shared, samples, strict=True)]


def _cached_fractions(
    train_sha256: str, find_train: Callable[[], Path], held_out: Sequence[Path | bytes]
) -> list[float]:
    def compute() -> bytes:
        return json.dumps(fractions(find_train(), held_out)).encode()

    key = [train_sha256, *map(sha256, held_out)]
    return list(json.loads(cached_bytes("overlap", key, compute)))


def cached_sketch(text_sha256: str, find_text: Callable[[], Path]) -> "Sketch":
    def compute() -> bytes:
        return safetensors.numpy.save(vars(Sketch.of(find_text())))

    content = cached_bytes("sketches", [text_sha256, SKETCH_SIZE], compute)
    return Sketch(**safetensors.numpy.load(content))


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
        # While this largest value is kept, an array is known to hold all of the text's hashes.
        spans = lines = np.array([_MAX_HASH])
        tail = b""
        for block in _line_blocks(path):
            spans = _with_smaller(spans, _span_hashes(tail + block))[:size]
            lines = _with_smaller(lines, _line_hashes(_long_lines(block)))[:size]
            tail = (tail + block)[1 - _SPAN_BYTES :]
        return Sketch(spans, lines)

    def truncated(self, size: int) -> "Sketch":
        return Sketch(self.spans[:size], self.lines[:size])

    def overlap(self, held_out: bytes) -> float | None:
        """Estimate the fraction of `held_out` that also occurs in the sketched text.

        Returns None if the sketch is too sparse for a text this short.
        """
        blocks = list(sample_blocks(held_out, _SKETCH_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES))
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


def _with_smaller(kept: Hashes, hashes: Hashes) -> Hashes:
    """Insert into the sorted `kept` those hashes that are new and below its largest."""
    new = np.unique(hashes[hashes < kept[-1]])
    new = new[~_is_in(new, kept)]
    return np.insert(kept, np.searchsorted(kept, new), new)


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
    held_out = [_span_hashes(sample) for sample in samples]
    wanted, shared = _HashSet(np.concatenate(held_out)), [held_out[0][:0]]
    with train.open("rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            hashes = _span_hashes(tail + block, stride=8)[:: _TRAIN_STRIDE_BYTES // 8]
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


def _long_lines(content: bytes) -> list[bytes]:
    return [line for line in content.split(b"\n") if len(line.strip()) >= _MIN_LINE_BYTES]


def _line_hashes(lines: list[bytes]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))


def _span_hashes(content: bytes, stride: int = 1) -> Hashes:
    """Hash the span that starts every `stride` bytes, by joining the hashes of 8, 16 and 32 bytes.

    `stride` must divide 8.
    """
    if len(content) < _SPAN_BYTES:
        return np.zeros(0, np.uint64)
    words = (len(content) - 8) // stride + 1
    hashes: Hashes = np.ndarray(words, "<u8", content, 0, (stride,)) * _MULTIPLIER
    hashes ^= hashes >> np.uint64(29)
    for width, multiplier in (8, 0xBF58476D1CE4E5B9), (16, 0x94D049BB133111EB), (32, _MULTIPLIER):
        joined = hashes[: -width // stride] * np.uint64(multiplier)
        joined += hashes[width // stride :]
        hashes = joined
    return hashes
