"""Cuts one text into training, validation and test files, losing and sharing nothing."""

import random
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from heldout.data.documents import DocumentRecorder, document_unit
from heldout.data.files.text import read_characters
from heldout.data.reading import sources
from heldout.data.shuffling import shuffled
from heldout.data.tails import plan_tails
from heldout.support.errors import require
from heldout.support.terminal import metered

SPLIT_NAMES: tuple[str, ...] = ("train", "validation", "test")


class Layout(NamedTuple):
    """What is known of a split's text, in characters."""

    document_ends: Sequence[int]
    file_lengths: Sequence[int]  # how much came from each file; empty if the text was shuffled


def write_splits(
    source: sources.Source,
    outputs: Sequence[Path],
    ratios: Sequence[float],
    split_by: str,
    separator: str | None = None,
    shuffle: bool = False,
    max_bytes: int | None = None,
) -> list[Layout]:
    """Write one split to each output. `max_bytes` caps the second of two splits, roughly."""
    unit = document_unit(split_by, shuffle)
    by_file = _FileRecorder(source)
    source = recorder = DocumentRecorder(by_file)
    split_by = unit or split_by
    with ExitStack() as stack:
        # The sizes of the splits depend on the size of the whole, so the text is read twice.
        whole, lengths = (
            stack.enter_context(
                tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=outputs[0].parent)
            )
            for _ in range(2)
        )
        plan: Iterable[tuple[int, int]]  # (split, characters), in the order of the text
        if split_by in ("auto", "contiguous"):
            whole.writelines(metered(sources.chunks_of(source), "Reading", None))
            whole.seek(0)
            characters, sizes, draws = by_file.arrays(as_one=split_by == "contiguous")
            plan = list(plan_tails(whole, characters, sizes, draws, ratios, max_bytes))
        else:
            pieces = sources.units(source, split_by, separator)
            if shuffle:
                pieces = (
                    (e, True) for e in shuffled(sources.join_units(pieces), outputs[0].parent)
                )
            count = _copy_units(pieces, whole, lengths)
            require(
                count == 0 or count >= len(ratios),
                f"The text has {count} {split_by}(s), too few for {len(ratios)} splits. Use "
                "data.split_by=contiguous, or say where documents end with data.separator=REGEX.",
            )
            if max_bytes and sum(by_file.sizes) * ratios[1] > max_bytes:
                share = max_bytes / sum(by_file.sizes)
                ratios = (1 - share, share)
            lengths.seek(0)
            plan = zip(_assign_splits(count, ratios), map(int, lengths), strict=True)
        whole.seek(0)
        files = [stack.enter_context(p.open("w", encoding="utf-8", newline="")) for p in outputs]
        ends, written = [array("q") for _ in outputs], [0] * len(outputs)
        file_ends = array("q", [] if shuffle else accumulate(by_file.characters))
        file_lengths = [array("q", [0]) * len(file_ends) for _ in outputs]
        # A file that is cut short must not run on into the next as one document.
        ends_at_cuts = split_by == "auto" and len(file_ends) > 1
        position = done = 0  # the characters, and the ends of documents, that have been written
        for split, length in plan:
            files[split].writelines(read_characters(whole, length))
            if unit:
                ends[split].append(written[split] + length)
            else:
                first, done = done, bisect_right(recorder.ends, position + length, done)
                ends[split].extend(e - position + written[split] for e in recorder.ends[first:done])
                if ends_at_cuts and length and written[split] + length not in ends[split][-1:]:
                    ends[split].append(written[split] + length)
            _attribute_to_files(position, position + length, file_ends, file_lengths[split])
            position += length
            written[split] += length
    return list(map(Layout, ends, file_lengths))


def _attribute_to_files(
    start: int, end: int, file_ends: Sequence[int], lengths: MutableSequence[int]
) -> None:
    """Add to each file's entry in `lengths` how much of it lies between `start` and `end`."""
    while start < end and file_ends:
        index = bisect_right(file_ends, start)
        lengths[index] += min(end, file_ends[index]) - start
        start = file_ends[index]


class _FileRecorder:
    """A `Source` that passes on another's text, and records each file's length and hash."""

    def __init__(self, source: sources.Source) -> None:
        self._source = source
        self.characters, self.sizes, self.draws = array("q"), array("q"), array("d")

    @property
    def files(self) -> tuple[Path, ...]:
        return self._source.files

    @property
    def is_one_text(self) -> bool:
        return self._source.is_one_text

    def parts(self) -> Iterator[Iterable[str]]:
        source = self._source  # a Hub data set counts as one file, however it is stored
        for parts in source.by_file() if isinstance(source, sources.Files) else [source.parts()]:
            self.characters.append(0)
            self.sizes.append(0)
            digest = xxhash.xxh3_64()
            yield from (self._record(chunks, digest) for chunks in parts)
            self.draws.append((digest.intdigest() >> 11) / 2**53)

    def _record(self, chunks: Iterable[str], digest: xxhash.xxh3_64) -> Iterator[str]:
        for chunk in chunks:
            content = chunk.encode()
            digest.update(content)
            self.characters[-1] += len(chunk)
            self.sizes[-1] += len(content)
            yield chunk

    def arrays(self, as_one: bool) -> list[Any]:
        """Return the lengths in characters and bytes and the hashes, as `plan_tails` takes them."""
        columns = [np.asarray(each) for each in (self.characters, self.sizes, self.draws)]
        return [each.sum(keepdims=True) for each in columns] if as_one else columns


def _copy_units(pieces: Iterable[sources.MarkedChunk], whole: IO[str], lengths: IO[str]) -> int:
    """Write the text to `whole` and each unit's length to `lengths`. Return the number of units."""
    count = length = 0
    for piece, ends in pieces:
        length += whole.write(piece)
        if ends:
            lengths.write(f"{length}\n")
            count, length = count + 1, 0
    return count


def _assign_splits(count: int, ratios: Sequence[float]) -> Iterator[int]:
    """Yield a split for each unit, drawn uniformly among the assignments with the exact counts."""
    remaining = [0] + [max(1, round(count * ratio)) for ratio in ratios[1:]]
    while count and sum(remaining) >= count:  # training keeps at least one unit
        remaining[remaining.index(max(remaining))] -= 1
    remaining[0] = count - sum(remaining)
    # Python promises the same random() sequence in every version; NumPy and shuffle() do not.
    draw = random.Random(0).random
    for left in range(count, 0, -1):
        rank, split = int(draw() * left), 0
        while rank >= remaining[split]:
            rank -= remaining[split]
            split += 1
        remaining[split] -= 1
        yield split
