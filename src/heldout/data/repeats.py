"""Finds the repeats in a held-out text: what a training text also has, whatever its white space.

A repeat is a shared span of 48 bytes, which is about ten words. Shorter ones recur in new text too.
But whole lines of the training text are repeats too, as short records are, unless they are as
trivial as a speaker's name or `else:`.

The search is exact where the training text is at hand. Otherwise it uses the text's `Sketch`.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from heldout.data import named
from heldout.data.cache import cached_bytes
from heldout.data.settings import DataSettings
from heldout.data.texts import Tables, cached_training_text, split_texts
from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.support.files import sha256
from heldout.support.hash_index import HashIndex, Keys
from heldout.support.terminal import silenced

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

SPAN_BYTES = 48
SKETCH_SIZE = 1 << 15  # hashes of spans, and as many of lines
# Every span holds one of the training text's seeds, so only the text around a match is searched.
_SEED_BYTES, _SEED_STRIDE = 32, 16
# Consecutive lines need this many bytes, or in a list of short ones half of the median line's.
_LINE_BYTES, _MIN_LIST_LINES = 16, 10
_MIN_SAMPLED_SPANS = 4
_TRAINING_BLOCK_BYTES = 1 << 17  # small enough for its hashes to stay in the CPU's cache
_HELD_OUT_BLOCK_BYTES = 1 << 22  # each takes a pass over the training text
_SPACES = b" \t\r\f\v"
# Unicode's other spaces. A pattern that begins with a fixed byte is found much sooner.
_WIDE_SPACES = (
    rb"\xc2[\x85\xa0]",
    rb"\xe2(?:\x80[\x80-\x8a\xa8\xa9\xaf]|\x81\x9f)",
    rb"\xe3\x80\x80",
)
_MULTIPLIER, _MAX_HASH = np.uint64(0x9E3779B97F4A7C15), np.uint64(2**64 - 1)


@dataclass(frozen=True)
class TrainingText:
    """One text that a model's weights were trained on, which may be gone by now."""

    origin: str | None  # the ancestor or member that trained on it; None for the run itself
    sha256: str | None = None  # None if nothing is known of the text, as for a pretrained model
    data: Mapping[str, Any] | None = None  # the data settings that it was read with
    sketch: "Sketch | None" = None
    tables: Tables | None = None  # how its tables were read

    def inherited_from(self, run: str) -> "TrainingText":
        """Return one of that run's texts as its descendants know it."""
        return replace(self, origin=self.origin or run)

    def path(self) -> Path | None:
        """Return the text from the cache, or from its source if that is local and unchanged."""
        if self.sha256 and (path := cached_training_text(self.sha256)):
            return path
        with silenced(), suppress(HeldoutError, OSError):  # notices were for the run that trained
            train = split_texts(_local_settings(self.data or {}), self.tables)["train"]
            if train.sha256 == self.sha256:
                return train.path
        return None

    def with_sketch(self) -> "TrainingText":
        if self.sketch or not (path := self.path()):
            return self

        def compute() -> bytes:
            return safetensors.numpy.save(Sketch.of(path).arrays())

        arrays = safetensors.numpy.load(
            cached_bytes("samples", [self.sha256, SKETCH_SIZE], compute)
        )
        return replace(self, sketch=Sketch(arrays["spans"], arrays["lines"]))

    def repeats_in(self, held_out: bytes) -> Mask | None:
        """Mark the bytes of `held_out` that repeat this text. Return None if that is unknown."""
        if path := self.path():
            if len(held_out) < _TRAINING_BLOCK_BYTES // 32:  # Python's callers may have thousands
                return search(path, held_out)
            key = [self.sha256, sha256(held_out)]
            bits = cached_bytes("repeats", key, lambda: bytes(np.packbits(search(path, held_out))))
            return np.unpackbits(np.frombuffer(bits, np.uint8), count=len(held_out)).view(bool)
        return self.sketch.repeats_in(held_out) if self.sketch else None


def _local_settings(keys: Mapping[str, Any]) -> DataSettings:
    data = schema.build(DataSettings, keys, "data.")
    for each in data.named_sources().values() or [data]:
        is_local = (
            named.is_downloaded(each.name) if each.name in named.CORPORA else each.path != "-"
        )
        require(is_local and Path(each.dataset or ".").exists(), "The source is not local.")
    return data


def find_repeats(held_out: bytes, texts: Iterable[TrainingText]) -> Mask | None:
    """Mark the bytes that repeat any of the texts. Return None if none of them can be checked."""
    return union(text.repeats_in(held_out) for text in texts)


def union(masks: Iterable[Mask | None]) -> Mask | None:
    known = [each for each in masks if each is not None]
    return np.logical_or.reduce(known) if known else None


def search(train: Path, held_out: bytes) -> Mask:
    """Mark the bytes of `held_out` that repeat the text in the file `train`."""
    blocks = _blocks(io.BytesIO(held_out), _HELD_OUT_BLOCK_BYTES)
    return np.concatenate([np.zeros(0, bool), *(_search(train, _Text(each)) for each in blocks)])


def _search(train: Path, text: "_Text") -> Mask:
    wanted = _span_hashes(text.dense, SPAN_BYTES)
    seeds, spans = _index(_span_hashes(text.dense, _SEED_BYTES)), _index(wanted)
    is_found = np.zeros(len(wanted) + 1, bool)  # for each key of `spans`
    new_lines, width = set(text.lines), SPAN_BYTES + _SEED_STRIDE
    for lines, dense in _dense_blocks(train):
        new_lines.difference_update(lines)
        matches, _ = seeds(_span_hashes(dense, _SEED_BYTES, stride=8)[:: _SEED_STRIDE // 8])
        # Hash the spans that hold a matching seed. None that reaches into the padding can match.
        padded = np.frombuffer(b"\n" * _SEED_STRIDE + dense + b"\n" * width, np.uint8)
        around = padded[matches[:, None] * _SEED_STRIDE + np.arange(width)]  # [matches, width]
        hashes = _span_hashes(around.tobytes() + bytes(SPAN_BYTES - 1), SPAN_BYTES)
        is_found[spans(hashes.reshape(-1, width)[:, : _SEED_STRIDE + 1].ravel())[1]] = True
    is_seen = np.array([line not in new_lines for line in text.lines], bool)
    return text.marked(is_found[spans(wanted)[1]], SPAN_BYTES, is_seen)


def _index(keys: Hashes) -> Callable[[Hashes], tuple[Keys, Keys]]:
    """Return `HashIndex.find` for these hashes. It takes signed keys, and needs at least one."""
    index = HashIndex(np.sort(np.append(keys, _MAX_HASH).view(np.int64)), slots_per_key=4)
    return lambda hashes: index.find(hashes.view(np.int64))


class _Text:
    """A held-out text's lines, without spaces or blank ones, and all of them joined as `dense`."""

    def __init__(self, content: bytes, ignores_space: bool = True) -> None:
        self._is_kept = np.ones(len(content), bool)
        self.lines, self.dense = content.split(b"\n"), content
        if ignores_space:
            content = _with_plain_spaces(content)
            self._is_kept = ~np.isin(np.frombuffer(content, np.uint8), list(_SPACES + b"\n"))
            self.lines = content.translate(None, _SPACES).split()
            self.dense = b"".join(self.lines)
        self.sizes = np.array(list(map(len, self.lines)), np.int64) + (not ignores_space)
        is_list = len(self.lines) >= _MIN_LIST_LINES
        self.least_bytes = min(_LINE_BYTES, np.median(self.sizes) / 2) if is_list else _LINE_BYTES

    def marked(self, spans: Mask, span_bytes: int, lines: Mask) -> Mask:
        """Return the repeated bytes, given which spans and which lines the training text has."""
        run = np.cumsum(~lines)  # consecutive seen lines share a number
        is_long = np.bincount(run, self.sizes * lines) >= self.least_bytes
        marks = np.repeat(lines & is_long[run], self.sizes)[: len(self.dense)]
        if len(spans):
            # A byte is in a span if one began within the last `span_bytes` bytes.
            begun = np.cumsum(np.pad(spans, (span_bytes, span_bytes - 1)), dtype=np.int32)
            marks |= begun[span_bytes:] > begun[:-span_bytes]
        # White space goes with the byte before it, so a record's newline is part of the record.
        return np.asarray(np.append(False, marks)[np.cumsum(self._is_kept, dtype=np.int32)])


@dataclass(frozen=True)
class Sketch:
    """The smallest hashes of a text's spans and lines (a bottom-k MinHash sketch).

    Each array is sorted, and holds every hash of the text up to its last element. Run folders
    store these arrays, so the hash functions must never change.
    """

    spans: Hashes
    lines: Hashes
    span_bytes: int = SPAN_BYTES
    ignores_space: bool = True

    @staticmethod
    def of(path: Path, size: int = SKETCH_SIZE) -> "Sketch":
        # While this largest value is kept, an array is known to hold all of the text's hashes.
        spans = lines = np.array([_MAX_HASH])
        for block, dense in _dense_blocks(path):
            spans = _with_smaller(spans, _span_hashes(dense, SPAN_BYTES))[:size]
            lines = _with_smaller(lines, _line_hashes(block))[:size]
        return Sketch(spans, lines)

    @property
    def is_whole(self) -> bool:
        return bool(self.spans[-1] == _MAX_HASH)

    def arrays(self, size: int = SKETCH_SIZE) -> dict[str, Hashes]:
        return {"spans": self.spans[:size], "lines": self.lines[:size]}

    def repeats_in(self, held_out: bytes) -> Mask | None:
        """Estimate the repeats. A span or a line outside the sample is like the nearest one.

        Returns None if the sketch is too sparse for a text this short.
        """
        text = _Text(held_out, self.ignores_space)
        spans, lines = _span_hashes(text.dense, self.span_bytes), _line_hashes(text.lines)
        if not self.is_whole and np.sum(spans <= self.spans[-1]) < _MIN_SAMPLED_SPANS:
            return None
        if self.lines[-1] < _MAX_HASH:  # a trivial line says nothing of its neighbours
            lines[text.sizes < text.least_bytes] = _MAX_HASH
        is_seen = _nearest_is_in(lines, self.lines)
        return text.marked(_nearest_is_in(spans, self.spans), self.span_bytes, is_seen)


def _nearest_is_in(hashes: Hashes, sample: Hashes) -> Mask:
    """Tell for each hash whether the nearest one that is small enough to be sampled is there."""
    sampled = np.flatnonzero(hashes <= sample[-1])
    if not len(sampled):
        return np.zeros(len(hashes), bool)
    ends = np.append((sampled[1:] + sampled[:-1] + 1) // 2, len(hashes))
    return np.repeat(_is_in(hashes[sampled], sample), np.diff(ends, prepend=0))


def _with_smaller(kept: Hashes, hashes: Hashes) -> Hashes:
    """Insert into the sorted `kept` those hashes that are new and below its largest."""
    new = np.unique(hashes[hashes < kept[-1]])
    new = new[~_is_in(new, kept)]
    return np.insert(kept, np.searchsorted(kept, new), new)


def _is_in(hashes: Hashes, sorted_hashes: Hashes) -> Mask:
    indices = np.minimum(np.searchsorted(sorted_hashes, hashes), len(sorted_hashes) - 1)
    return np.asarray(sorted_hashes[indices] == hashes)


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the file in blocks that end with a whole line, unless that line is over 1 MiB."""
    while block := file.read(size) + file.readline(1 << 20):
        yield block


def _dense_blocks(path: Path) -> Iterator[tuple[list[bytes], bytes]]:
    """Yield each block's lines without spaces, and those joined to the end of the block before."""
    dense = b""
    with path.open("rb") as file:
        for block in _blocks(file, _TRAINING_BLOCK_BYTES):
            lines = _with_plain_spaces(block).translate(None, _SPACES).split(b"\n")
            dense = dense[1 - SPAN_BYTES :] + b"".join(lines)
            yield lines, dense


def _with_plain_spaces(content: bytes) -> bytes:
    """Replace each byte of a wide space, such as the no-break space, with a space."""
    for pattern in () if content.isascii() else _WIDE_SPACES:
        content = re.sub(pattern, lambda match: b" " * len(match[0]), content)
    return content


def _line_hashes(lines: list[bytes]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))


def _span_hashes(content: bytes, size: int, stride: int = 1) -> Hashes:
    """Hash the span of 32 to 64 bytes that starts every `stride` bytes, by joining shorter ones.

    `stride` must divide 8.
    """
    if len(content) < size:
        return np.zeros(0, np.uint64)
    words = (len(content) - 8) // stride + 1
    hashes: Hashes = np.ndarray(words, "<u8", content, 0, (stride,)) * _MULTIPLIER
    hashes ^= hashes >> np.uint64(29)
    for shift, factor in (
        (8, 0xBF58476D1CE4E5B9),
        (16, 0x94D049BB133111EB),
        (size - 32, _MULTIPLIER),
    ):
        if shift:
            joined = hashes[: -shift // stride] * np.uint64(factor)
            joined += hashes[shift // stride :]
            hashes = joined
    return hashes
