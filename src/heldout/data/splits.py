"""Cuts one text into training, validation and test files, losing and sharing nothing."""

import random
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO

from heldout.data.documents import DocumentRecorder, document_unit
from heldout.data.files.text import CHUNK_SIZE
from heldout.data.reading import sources
from heldout.data.shuffling import shuffled
from heldout.support.errors import require
from heldout.support.terminal import metered

SPLIT_NAMES: tuple[str, ...] = ("train", "validation", "test")


def write_splits(
    source: sources.Source,
    outputs: Sequence[Path],
    ratios: Sequence[float],
    split_by: str,
    separator: str | None = None,
    shuffle: bool = False,
) -> list[Sequence[int]]:
    """Write one split to each output, and return the offsets at which its documents end."""
    unit = document_unit(split_by, shuffle)
    source = recorder = DocumentRecorder(source)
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
        if split_by == "contiguous":
            size = sum(map(whole.write, metered(sources.chunks_of(source), "Reading", None)))
            plan = enumerate(_contiguous_lengths(whole, size, ratios))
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
            lengths.seek(0)
            plan = zip(_assign_splits(count, ratios), map(int, lengths), strict=True)
        whole.seek(0)
        files = [stack.enter_context(p.open("w", encoding="utf-8", newline="")) for p in outputs]
        ends, sizes = [array("q") for _ in outputs], [0] * len(outputs)
        position = done = 0  # the characters, and the ends of documents, that have been written
        for split, length in plan:
            files[split].writelines(read_characters(whole, length))
            if unit:
                ends[split].append(sizes[split] + length)
            else:
                first, done = done, bisect_right(recorder.ends, position + length, done)
                ends[split].extend(e - position + sizes[split] for e in recorder.ends[first:done])
            position += length
            sizes[split] += length
    return list(ends)


def read_characters(file: IO[str], characters: int) -> Iterator[str]:
    for start in range(0, characters, CHUNK_SIZE):
        yield file.read(min(CHUNK_SIZE, characters - start))


def _contiguous_lengths(whole: IO[str], size: int, ratios: Sequence[float]) -> list[int]:
    """Return the characters in each split.

    Each cut moves on to a newline, or else a space, if one lies within a tenth of a split.
    """
    reach = min(10_000, int(size * min(ratios) / 10))
    cuts = [0]
    whole.seek(0)
    position = 0
    for share in accumulate(ratios[:-1]):
        last = max(position, int(size * share + 1e-6) - 1)  # the last character before the cut
        position += sum(map(len, read_characters(whole, last - position)))
        ahead = whole.read(reach)
        position += len(ahead)
        shift = ahead.find("\n") if "\n" in ahead else max(0, ahead.find(" "))
        cuts.append(min(size, last + shift + 1))
    return [end - start for start, end in pairwise([*cuts, size])]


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
